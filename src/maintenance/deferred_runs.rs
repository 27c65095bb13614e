//! Moves runs to the ready stage when their `run_at` or their retry is due.

use std::time::Duration;

use tokio::sync::Notify;

use crate::domain::time::Lease;
use crate::node::{Node, POLL_INTERVAL, PeriodicTask, Wakeups};
use crate::postgres::Error;
use crate::store::queue;

pub struct DeferredRunStager;

impl PeriodicTask for DeferredRunStager {
    const OPERATION: &str = "stage deferred runs";

    fn get_wakeup(wakeups: &Wakeups) -> Option<&Notify> {
        Some(&wakeups.deferred_runs)
    }

    async fn run_once(&mut self, node: &Node, _: &Lease) -> Result<Duration, Error> {
        // The minimum delay prevents a busy loop on a run that is due but locked by a user's transaction.
        Ok(queue::stage_due_runs(&node.db)
            .await?
            .map_or(POLL_INTERVAL, |delay| delay.clamp(Duration::from_millis(5), POLL_INTERVAL)))
    }
}
