//! Moves the rows of roles that have been renamed, or dropped and created again.

use std::time::{Duration, Instant};

use crate::domain::time::Lease;
use crate::node::{Node, POLL_INTERVAL, PeriodicTask};
use crate::postgres::Error;
use crate::store::nodes;

/// A check reads every role of the server, so the delay after it is this multiple of its duration.
const DELAY_FACTOR: u32 = 30;

pub struct RoleReconciler;

impl PeriodicTask for RoleReconciler {
    const OPERATION: &str = "apply changes of roles";

    async fn run_once(&mut self, node: &Node, _: &Lease) -> Result<Duration, Error> {
        let started_at = Instant::now();
        nodes::reconcile_roles(&node.db).await?;
        Ok((started_at.elapsed() * DELAY_FACTOR).clamp(POLL_INTERVAL, 4 * POLL_INTERVAL))
    }
}
