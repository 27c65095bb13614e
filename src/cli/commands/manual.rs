//! `pgjobd completions` and `pgjobd man`, both generated from the clap definition.

use std::io::Write;
use std::path::PathBuf;

use anyhow::Context;

use crate::cli::exit::ExitStatus;

#[derive(clap::Args)]
pub struct CompletionsArgs {
    #[arg(ignore_case = true)]
    shell: clap_complete::Shell,
}

pub fn print_completions(args: CompletionsArgs, mut command: clap::Command) -> anyhow::Result<ExitStatus> {
    // Generate into a buffer, because `clap_complete::generate` panics on a write error.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut command, "pgjobd", &mut script);
    std::io::stdout().write_all(&script)?;
    Ok(ExitStatus::Success)
}

#[derive(clap::Args)]
pub struct ManArgs {
    /// Write pgjobd.1 and a page for each command into this directory [default: print pgjobd.1]
    #[arg(long, value_hint = clap::ValueHint::DirPath, value_name = "DIR")]
    out: Option<PathBuf>,
}

pub fn write_man_pages(args: ManArgs, command: clap::Command) -> anyhow::Result<ExitStatus> {
    match args.out {
        Some(directory) => std::fs::create_dir_all(&directory)
            .and_then(|()| clap_mangen::generate_to(command, &directory))
            .with_context(|| format!("cannot write the pages to {}", directory.display()))?,
        None => clap_mangen::Man::new(command).render(&mut std::io::stdout().lock())?,
    }
    Ok(ExitStatus::Success)
}
