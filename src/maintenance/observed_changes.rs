//! Submits runs for the changes to observed tables that were not submitted immediately, such as debounced ones.

use std::time::Duration;

use tokio::sync::Notify;

use crate::domain::time::Lease;
use crate::node::{Node, POLL_INTERVAL, PeriodicTask, Wakeups};
use crate::postgres::Error;
use crate::store::events;

pub struct ObservedChangeSubmitter;

impl PeriodicTask for ObservedChangeSubmitter {
    const OPERATION: &str = "submit observed changes";

    /// A debounced write does not trigger this wakeup, so its transaction sends no NOTIFY.
    fn get_wakeup(wakeups: &Wakeups) -> Option<&Notify> {
        Some(&wakeups.observed_changes)
    }

    async fn run_once(&mut self, node: &Node, _: &Lease) -> Result<Duration, Error> {
        Ok(events::submit_due_changes(&node.db)
            .await?
            .map_or(POLL_INTERVAL, |delay| delay.clamp(POLL_INTERVAL / 20, POLL_INTERVAL)))
    }
}
