//! SQL jobs, ticks and concurrency: docs/jobs.md.

pub mod limits;
pub mod locked_delayed_runs;
pub mod pipelining;
pub mod prewarm;
pub mod restarted_ticks;
pub mod sequential;
pub mod sql;
pub mod ticks;
