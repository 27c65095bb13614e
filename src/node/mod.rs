//! The state that a node's services share, the node's lease and listener, and the loop that runs periodic tasks.

mod error_log;
mod handle;
pub mod lease;
mod listener;
pub mod metrics;
mod periodic_task;
pub mod startup;
mod table_locks;
mod wakeups;

pub use error_log::ThrottledErrorLog;
pub use handle::{BlockedReason, Node, ReloadReplySender};
pub use periodic_task::{POLL_INTERVAL, PeriodicTask, run_periodically};
pub use wakeups::Wakeups;
