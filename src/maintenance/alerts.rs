//! Submits alerts for problems and overdue jobs. The alert for a failed run is submitted by its completion instead.

use std::time::{Duration, Instant};

use crate::domain::time::Lease;
use crate::node::{Node, POLL_INTERVAL, PeriodicTask};
use crate::postgres::Error;
use crate::store::events;

/// A check reads every job that has a handler, so the delay after it is this multiple of its duration.
const DELAY_FACTOR: u32 = 30;
const MAX_DELAY: Duration = Duration::from_secs(60);

pub struct AlertMonitor;

impl PeriodicTask for AlertMonitor {
    const OPERATION: &str = "raise alerts";

    async fn run_once(&mut self, node: &Node, _: &Lease) -> Result<Duration, Error> {
        let started_at = Instant::now();
        events::submit_problem_alerts(&node.db).await?;
        Ok((started_at.elapsed() * DELAY_FACTOR).clamp(POLL_INTERVAL, MAX_DELAY))
    }
}
