//! Propagates the panic of a spawned task, so that the daemon exits instead of running without that task.

use tokio::task::JoinError;

pub(super) fn propagate_panic(join_result: Result<(), JoinError>) {
    join_result.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()));
}
