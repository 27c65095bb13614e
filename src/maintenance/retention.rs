//! Deletes expired history, and the run trees whose deletion `cleanup` has deferred.

use std::time::{Duration, Instant};

use crate::domain::time::Lease;
use crate::node::{Node, POLL_INTERVAL, PeriodicTask};
use crate::postgres::Error;
use crate::store::retention;

pub struct HistoryPruner {
    run_retention: Option<Duration>,
    audit_retention: Option<Duration>,
    /// The node id under which the two retention periods have been stored.
    registered_node_id: Option<i32>,
    /// The run id that the current pass over the history has reached.
    cursor: i64,
    next_pass_at: Instant,
}

impl HistoryPruner {
    pub fn new(run_retention: Option<Duration>, audit_retention: Option<Duration>) -> HistoryPruner {
        HistoryPruner {
            run_retention,
            audit_retention,
            registered_node_id: None,
            cursor: 0,
            next_pass_at: Instant::now(),
        }
    }
}

impl PeriodicTask for HistoryPruner {
    const OPERATION: &str = "delete old runs";

    async fn run_once(&mut self, node: &Node, lease: &Lease) -> Result<Duration, Error> {
        if self.registered_node_id != Some(lease.node_id) {
            retention::set_node_retention(&node.db, lease.node_id, self.run_retention, self.audit_retention).await?;
            let effective_retention = retention::get_effective_retention(&node.db).await?;
            if self.run_retention.is_some_and(|run_retention| run_retention < effective_retention) {
                let effective_retention = humantime::format_duration(effective_retention);
                tracing::warn!(
                    "run retention stays at {effective_retention} until one hour after the last node that requests it has stopped"
                );
            }
            self.registered_node_id = Some(lease.node_id);
        }
        let started_at = Instant::now();
        if !retention::delete_pending_children(&node.db).await? {
            if started_at < self.next_pass_at {
                return Ok(POLL_INTERVAL);
            }
            let next_cursor = retention::expire_runs(&node.db, self.cursor).await?;
            self.cursor = next_cursor.unwrap_or(0);
            if next_cursor.is_none() {
                self.next_pass_at = started_at
                    + (self.run_retention.unwrap_or(Duration::MAX) / 4).clamp(POLL_INTERVAL, Duration::from_secs(60));
                retention::expire_unreferenced_rows(&node.db).await?;
            }
        }
        // A delay equal to the work's duration limits this task to half of one connection's time.
        Ok(started_at.elapsed())
    }
}
