//! Cancels the runs of jobs that a module change has removed and that were not reinstalled before they expired.

use std::time::Duration;

use crate::domain::time::Lease;
use crate::node::{Node, POLL_INTERVAL, PeriodicTask};
use crate::postgres::Error;
use crate::store::modules;

pub struct RemovedJobCleaner;

impl PeriodicTask for RemovedJobCleaner {
    const OPERATION: &str = "cancel the runs of removed jobs";

    async fn run_once(&mut self, node: &Node, _: &Lease) -> Result<Duration, Error> {
        modules::expire_removed_jobs(&node.db).await?;
        Ok(5 * POLL_INTERVAL)
    }
}
