//! Detects a TRUNCATE of an observed table's partition that has no TRUNCATE trigger.

use std::time::{Duration, Instant};

use crate::domain::time::Lease;
use crate::node::{Node, POLL_INTERVAL, PeriodicTask};
use crate::postgres::Error;
use crate::store::events;

/// A check reads every partition's catalog entry, so the delay after it is this multiple of its duration.
const DELAY_FACTOR: u32 = 30;

pub struct TruncationDetector;

impl PeriodicTask for TruncationDetector {
    const OPERATION: &str = "detect truncated partitions";

    async fn run_once(&mut self, node: &Node, _: &Lease) -> Result<Duration, Error> {
        let started_at = Instant::now();
        events::detect_truncations(&node.db).await?;
        Ok((started_at.elapsed() * DELAY_FACTOR).clamp(POLL_INTERVAL, 5 * POLL_INTERVAL))
    }
}
