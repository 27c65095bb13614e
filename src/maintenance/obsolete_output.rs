//! Deletes the rows that caches have replaced, once no update reads them.

use std::time::{Duration, Instant};

use crate::domain::time::Lease;
use crate::node::{Node, POLL_INTERVAL, PeriodicTask};
use crate::postgres::Error;
use crate::store::pipelines;

pub struct ObsoleteOutputCleaner;

impl PeriodicTask for ObsoleteOutputCleaner {
    const OPERATION: &str = "delete replaced rows";

    async fn run_once(&mut self, node: &Node, _: &Lease) -> Result<Duration, Error> {
        let started_at = Instant::now();
        Ok(if pipelines::delete_obsolete_output(&node.db).await? { started_at.elapsed() } else { POLL_INTERVAL })
    }
}
