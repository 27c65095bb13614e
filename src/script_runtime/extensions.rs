//! The deno_core extensions of the script runtime. build.rs includes this file, to evaluate them into the snapshot.

use deno_core::Extension;

deno_core::extension!(
    pgjobd,
    esm_entry_point = "ext:pgjobd/main.js",
    esm = [
        dir "src/script_runtime/js",
        "arguments.js",
        "calls.js",
        "chunks.js",
        "classic/api.js",
        "classic/baseline.js",
        "classic/context_reuse.js",
        "classic/java.js",
        "classic/require.js",
        "classic/script.js",
        "crypto.js",
        "db.js",
        "errors.js",
        "fetch/body.js",
        "fetch/body_content.js",
        "fetch/fetch.js",
        "fetch/form_data.js",
        "fetch/form_encoding.js",
        "fetch/headers.js",
        "fetch/interface.js",
        "fetch/request.js",
        "fetch/response.js",
        "fetch/streams.js",
        "fetch/syntax.js",
        "format.js",
        "globals.js",
        "host.js",
        "http.js",
        "job.js",
        "json.js",
        "lifecycle.js",
        "log.js",
        "main.js",
        "map.js",
        "modules/context.js",
        "modules/script.js",
        "operations.js",
        "run.js",
        "timers.js",
        "web.js",
        "ext:deno_node/internal/crypto/constants.ts" = "node_constants.js",
    ],
);

/// The files of deno_web that `js/web.js` does not import. deno_core requires that every listed file is evaluated.
const UNUSED_WEB_FILES: [&str; 8] = [
    "01_broadcast_channel.js",
    "01_mimesniff.js",
    "01_urlpattern.js",
    "04_global_interfaces.js",
    "10_filereader.js",
    "12_location.js",
    "15_performance.js",
    "16_image_data.js",
];

pub fn list_extensions() -> Vec<Extension> {
    let mut web = deno_web::deno_web::init(Default::default(), None, Default::default());
    web.esm_files.to_mut().retain(|file| !UNUSED_WEB_FILES.iter().any(|name| file.specifier.ends_with(name)));
    web.lazy_loaded_esm_files.to_mut().clear();
    vec![deno_webidl::deno_webidl::init(), web, deno_crypto::deno_crypto::init(None), pgjobd::init()]
}
