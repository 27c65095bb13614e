//! `pgjobd script-process`: the child process in which the daemon runs scripts. This command starts no async runtime.

use std::process::ExitCode;

use crate::script_runtime;
use crate::script_runtime::limits::Limits;

#[derive(clap::Args)]
pub struct ScriptProcessArgs {
    memory_bytes: u64,
    result_bytes: u64,
    log_lines: u64,
}

pub fn run(ScriptProcessArgs { memory_bytes, result_bytes, log_lines }: ScriptProcessArgs) -> anyhow::Result<ExitCode> {
    match script_runtime::serve(Limits { memory_bytes, result_bytes, log_lines })? {}
}
