//! The flags that limit module files and runs.

use crate::domain::quantity::parse_size;
use crate::{executor, modules};

#[derive(clap::Args)]
#[command(next_help_heading = "Limits")]
pub struct FileLimitArgs {
    /// The maximum size of a job's text
    #[arg(long, env = "PGJOBD_MAX_TEXT", default_value = "4MB", value_parser = parse_size, value_name = "SIZE")]
    max_text: u64,
    /// The maximum size of a module file
    #[arg(long, env = "PGJOBD_MAX_MODULE", default_value = "16MB", value_parser = parse_size, value_name = "SIZE")]
    max_module: u64,
}

impl FileLimitArgs {
    pub fn to_limits(&self) -> modules::loader::FileLimits {
        modules::loader::FileLimits { module_bytes: self.max_module, text_bytes: self.max_text }
    }
}

#[derive(clap::Args)]
pub struct RunLimitArgs {
    /// The maximum size of a run's result or checkpoint
    #[arg(long, env = "PGJOBD_MAX_RESULT", default_value = "1MB", value_parser = parse_size, value_name = "SIZE")]
    max_result: u64,
    /// The maximum number of lines that a run may log
    #[arg(long, env = "PGJOBD_MAX_LOG_LINES", default_value_t = 10_000, value_name = "N")]
    max_log_lines: u64,
    /// The maximum total size of the lines that a run may log
    #[arg(long, env = "PGJOBD_MAX_LOG_BYTES", default_value = "10MB", value_parser = parse_size, value_name = "SIZE")]
    max_log_bytes: u64,
    /// The maximum memory that a script may use
    #[arg(long, env = "PGJOBD_SCRIPT_MEMORY", default_value = "256MB", value_parser = parse_size, value_name = "SIZE")]
    script_memory: u64,
}

impl RunLimitArgs {
    pub fn to_limits(&self) -> executor::ExecutorLimits {
        let process = crate::script_runtime::limits::Limits {
            memory_bytes: self.script_memory,
            result_bytes: self.max_result,
            log_lines: self.max_log_lines,
        };
        executor::ExecutorLimits { process, log_bytes: self.max_log_bytes }
    }
}
