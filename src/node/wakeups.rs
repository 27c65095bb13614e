//! The signals that wake a node's loops before their next poll.

use tokio::sync::Notify;

/// One signal for each loop that a notification or a reconnection can wake.
#[derive(Default)]
pub struct Wakeups {
    pub schedule_changes: Notify,
    pub ticks: Notify,
    pub queue_poller: Notify,
    pub deferred_runs: Notify,
    pub cancellation_watcher: Notify,
    pub closed_lanes: Notify,
    pub logins: Notify,
    pub syntax_checks: Notify,
    pub modules: Notify,
    pub reload: Notify,
    pub reconnected: Notify,
    pub pipelines: Notify,
    pub observed_changes: Notify,
}
