//! The async runtime that every subcommand runs on.

use std::time::Duration;

/// Runs `future` on a single-threaded runtime. The work is done in PostgreSQL and in the script processes, and waking a
/// second thread adds latency.
pub fn block_on<T>(future: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(future);
    runtime.shutdown_timeout(Duration::from_millis(100));
    result
}
