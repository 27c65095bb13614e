//! The limits that the daemon and a script process both enforce.

use std::time::Duration;

/// After this duration, a batch returns the runs that it has not started, so that they do not wait behind a slow run.
pub const BATCH_START_TIMEOUT: Duration = Duration::from_millis(50);

/// The maximum length of a log line, a progress message or an error.
pub const MAX_MESSAGE_BYTES: usize = 16 << 10;

/// The exit status of a process that reached its memory limit.
pub const OUT_OF_MEMORY: i32 = 86;

/// The limits of one run. The runs of an ES module share `memory_bytes`.
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    pub memory_bytes: u64,
    /// For a result, and for a checkpoint.
    pub result_bytes: u64,
    pub log_lines: u64,
}

impl Limits {
    /// The size of the largest event, which bounds what a script can make the daemon hold.
    pub fn get_max_event_bytes(self) -> u64 {
        (64 << 20).max(self.result_bytes.saturating_add(1 << 20)).min(u32::MAX.into())
    }

    pub fn format_memory_error(self) -> String {
        format!("the script used more than its {} of memory (--script-memory)", format_size(self.memory_bytes))
    }
}

/// Formats `bytes` as the value of a size flag.
pub fn format_size(bytes: u64) -> String {
    match bytes {
        1.. if bytes.is_multiple_of(1 << 20) => format!("{} MB", bytes >> 20),
        1.. if bytes.is_multiple_of(1 << 10) => format!("{} kB", bytes >> 10),
        _ => format!("{bytes} bytes"),
    }
}
