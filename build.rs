//! Makes the startup snapshot of the script runtime, so that the binary needs none of the JavaScript sources.

#[path = "src/script_runtime/extensions.rs"]
mod extensions;

use std::path::PathBuf;

use deno_core::snapshot::{CreateSnapshotOptions, create_snapshot};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let options = CreateSnapshotOptions {
        cargo_manifest_dir: env!("CARGO_MANIFEST_DIR"),
        startup_snapshot: None,
        skip_op_registration: false,
        extensions: extensions::list_extensions(),
        extension_transpiler: None,
        with_runtime_cb: None,
    };
    let snapshot = create_snapshot(options, None)?;
    for path in snapshot.files_loaded_during_snapshot {
        println!("cargo::rerun-if-changed={}", path.display());
    }
    let output_directory = PathBuf::from(std::env::var("OUT_DIR")?);
    Ok(std::fs::write(output_directory.join("snapshot.bin"), snapshot.output)?)
}
