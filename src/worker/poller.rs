//! Polls the queue for every lane that has a ready run, in case a notification was missed or never sent.

use std::time::{Duration, Instant};

use tokio::sync::{Notify, mpsc};

use super::event::DispatcherEvent;
use crate::domain::time::Lease;
use crate::node::{Node, POLL_INTERVAL, PeriodicTask, Wakeups};
use crate::postgres::Error;
use crate::store::queue;

/// A poll reads every dead index entry that an old snapshot retains, so the delay after it is this multiple of its
/// duration.
const DELAY_FACTOR: u32 = 20;
const POLL_INTERVAL_WITHOUT_NOTIFY: Duration = Duration::from_millis(50);

pub(super) struct QueuePoller {
    pub event_sender: mpsc::UnboundedSender<DispatcherEvent>,
}

impl PeriodicTask for QueuePoller {
    const OPERATION: &str = "poll for ready runs";

    fn get_wakeup(wakeups: &Wakeups) -> Option<&Notify> {
        Some(&wakeups.queue_poller)
    }

    async fn run_once(&mut self, node: &Node, _: &Lease) -> Result<Duration, Error> {
        // The server measures the query's duration, because a new connection's first use is slow for unrelated reasons.
        let ready_lanes = queue::list_ready_lanes(&node.db).await?;
        let polled_at = Instant::now();
        let _ = self.event_sender.send(DispatcherEvent::QueuePolled(ready_lanes.cursors));
        tokio::time::sleep((ready_lanes.query_duration * DELAY_FACTOR).min(Duration::from_secs(5))).await;
        let interval = if ready_lanes.is_notify_enabled { POLL_INTERVAL } else { POLL_INTERVAL_WITHOUT_NOTIFY };
        Ok(interval.saturating_sub(polled_at.elapsed()))
    }
}
