//! Computes the next tick of each new or changed schedule, counting from the time of the change.

use std::time::Duration;

use chrono::{DateTime, Utc};
use tokio::sync::Notify;

use super::schedule_cache::ScheduleCache;
use crate::domain::tick::CLOCK_ROLLBACK_THRESHOLD;
use crate::domain::time::Lease;
use crate::node::{Node, POLL_INTERVAL, PeriodicTask, Wakeups};
use crate::postgres::Error;
use crate::store::schedules::{self, ScheduleChange, ScheduleUpdate};

/// The limit keeps the computation from delaying any tick by more than milliseconds.
const MAX_CHANGES_PER_BATCH: i64 = 2_000;

#[derive(Default)]
pub struct Rescheduler {
    schedule_cache: ScheduleCache,
    /// When a poll last found no change. A change that appears later was committed after this time, whenever it was
    /// written.
    last_empty_poll_at: Option<DateTime<Utc>>,
}

impl Rescheduler {
    fn plan_update(&mut self, change: ScheduleChange, now: DateTime<Utc>) -> ScheduleUpdate {
        let effective_at = change.changed_at.max(self.last_empty_poll_at.unwrap_or_default()).min(now);
        let missed_ticks = change.previous.as_ref().filter(|previous| previous.2 <= effective_at).and_then(
            |(interval, timezone, next_tick)| {
                let (tick_count, latest_ticks) = self
                    .schedule_cache
                    .get_or_parse(interval, timezone)
                    .ok()?
                    .list_ticks_between(*next_tick, effective_at, 1);
                Some((tick_count, latest_ticks.first().copied()))
            },
        );
        let schedule = change.interval.as_deref().zip(change.timezone.as_deref());
        let (next_tick, problem) = match schedule
            .map(|(interval, timezone)| self.schedule_cache.get_or_parse(interval, timezone))
        {
            Some(Ok(schedule)) if change.enabled == Some(true) => {
                // After a clock rollback, a job waits for the clock to pass its last tick unless that would skip
                // several ticks. So a nightly job does not run twice, and a frequent job keeps running.
                let last_tick = change.last_tick.filter(|last_tick| {
                    *last_tick < now + CLOCK_ROLLBACK_THRESHOLD || schedule.list_ticks_between(now, *last_tick, 0).0 < 2
                });
                (schedule.find_next_tick(effective_at.max(last_tick.unwrap_or_default())), None)
            }
            Some(Err(problem)) => (None, Some(problem.to_string())),
            _ => (None, None),
        };
        ScheduleUpdate { change, next_tick, problem, missed_ticks: missed_ticks.unwrap_or_default() }
    }
}

impl PeriodicTask for Rescheduler {
    const OPERATION: &str = "read changed jobs";

    fn get_wakeup(wakeups: &Wakeups) -> Option<&Notify> {
        Some(&wakeups.schedule_changes)
    }

    async fn run_once(&mut self, node: &Node, _: &Lease) -> Result<Duration, Error> {
        let (polled_at, changes) = schedules::list_changes(&node.db, MAX_CHANGES_PER_BATCH).await?;
        if changes.is_empty() {
            self.last_empty_poll_at = Some(polled_at);
            return Ok(POLL_INTERVAL);
        }
        let updates: Vec<ScheduleUpdate> =
            changes.into_iter().map(|change| self.plan_update(change, polled_at)).collect();
        match schedules::apply_updates(&node.db, &updates).await {
            // A serialization failure: another node is applying the same changes.
            Err(error) if error.code() == Some("40001") => Ok(POLL_INTERVAL / 10),
            result => result.map(|()| Duration::ZERO),
        }
    }
}
