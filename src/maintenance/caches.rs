//! Reconciles caches with subscriptions and jobs, and records the successes that a lock on an `after` dependency
//! deferred.

use std::time::Duration;

use tokio::sync::Notify;

use crate::domain::time::Lease;
use crate::node::{Node, POLL_INTERVAL, PeriodicTask, Wakeups};
use crate::postgres::Error;
use crate::store::pipelines;

pub struct CacheReconciler;

impl PeriodicTask for CacheReconciler {
    const OPERATION: &str = "reconcile caches";

    fn get_wakeup(wakeups: &Wakeups) -> Option<&Notify> {
        Some(&wakeups.pipelines)
    }

    async fn run_once(&mut self, node: &Node, _: &Lease) -> Result<Duration, Error> {
        let (mut has_progress, mut last_error) = (false, pipelines::record_pending_successes(&node.db).await.err());
        // Each owner has its own transaction, so that a lock on one owner's rows does not block the others.
        for owner in pipelines::list_owners_to_reconcile(&node.db).await? {
            match pipelines::reconcile_caches(&node.db, &owner).await {
                Ok(has_changed) => has_progress |= has_changed,
                Err(error) => last_error = Some(error),
            }
        }
        match last_error {
            _ if has_progress => Ok(Duration::ZERO),
            Some(error) => Err(error),
            None => Ok(POLL_INTERVAL),
        }
    }
}
