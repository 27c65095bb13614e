//! Aborts running attempts whose runs have been canceled or taken over.

use std::time::Duration;

use tokio::sync::Notify;

use super::running_batches::RunningBatches;
use crate::domain::time::Lease;
use crate::executor::StopSignal;
use crate::node::{Node, POLL_INTERVAL, PeriodicTask, Wakeups};
use crate::postgres::Error;
use crate::store::queue;

pub(super) struct CancellationWatcher {
    running_batches: RunningBatches,
}

impl CancellationWatcher {
    pub fn new(running_batches: RunningBatches) -> CancellationWatcher {
        CancellationWatcher { running_batches }
    }
}

impl PeriodicTask for CancellationWatcher {
    const OPERATION: &str = "check running attempts";

    fn get_wakeup(wakeups: &Wakeups) -> Option<&Notify> {
        Some(&wakeups.cancellation_watcher)
    }

    async fn run_once(&mut self, node: &Node, _: &Lease) -> Result<Duration, Error> {
        let attempts: Vec<_> = self
            .running_batches
            .lock()
            .values()
            .flat_map(|batch| batch.list_active_run_ids().into_iter().map(|run_id| (run_id, batch.claim.fence)))
            .collect();
        if !attempts.is_empty() {
            let superseded = queue::find_superseded_attempts(&node.db, &attempts).await?;
            for batch in self.running_batches.lock().values() {
                let mut run_ids = batch.list_active_run_ids();
                run_ids.retain(|run_id| superseded.contains(&(*run_id, batch.claim.fence)));
                run_ids.into_iter().for_each(|run_id| batch.send_stop_signal(StopSignal::Run(run_id)));
            }
        }
        // A run may be canceled after its claim and start after the notification, so poll twice per `POLL_INTERVAL`.
        Ok(POLL_INTERVAL / 2)
    }
}
