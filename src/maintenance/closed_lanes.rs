//! Cancels, in batches, the remaining children of a map that has failed or been canceled.

use std::time::Duration;

use tokio::sync::Notify;

use crate::domain::time::Lease;
use crate::node::{Node, POLL_INTERVAL, PeriodicTask, Wakeups};
use crate::postgres::Error;
use crate::store::queue;

pub struct ClosedLaneCanceler;

impl PeriodicTask for ClosedLaneCanceler {
    const OPERATION: &str = "cancel children";

    fn get_wakeup(wakeups: &Wakeups) -> Option<&Notify> {
        Some(&wakeups.closed_lanes)
    }

    async fn run_once(&mut self, node: &Node, _: &Lease) -> Result<Duration, Error> {
        Ok(if queue::cancel_closed_lane_children(&node.db).await? { Duration::ZERO } else { POLL_INTERVAL })
    }
}
