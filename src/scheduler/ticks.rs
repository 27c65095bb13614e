//! Fires each tick when it is due, by the database's clock.

use std::time::{Duration, Instant};

use chrono::{DateTime, TimeDelta, Utc};
use tokio::sync::Notify;
use tokio::time::timeout;

use super::schedule_cache::ScheduleCache;
use crate::domain::tick::{CLOCK_ROLLBACK_THRESHOLD, plan_ticks};
use crate::domain::time::{DatabaseClock, Lease};
use crate::node::{Node, POLL_INTERVAL, PeriodicTask, Wakeups};
use crate::postgres::Error;
use crate::postgres::pool::InternalPools;
use crate::postgres::pool::internal::InternalPool;
use crate::store::schedules::{self, UpcomingTicks};

const MAX_TICKS_PER_POLL: usize = 4_000;
/// Simultaneous ticks are fired in batches, so that the first runs execute while the others are being queued.
const MAX_TICKS_PER_BATCH: usize = 100;
/// Tokio's timer has millisecond resolution, so a blocking thread sleeps for this final part of a wait.
const PRECISE_SLEEP_DURATION: Duration = Duration::from_millis(2);
/// How often to scan for overdue ticks from the start of the index, past the dead entries that an old snapshot retains.
const FULL_SCAN_INTERVAL: Duration = Duration::from_secs(10);

pub struct TickScheduler {
    db: InternalPool,
    schedule_cache: ScheduleCache,
    /// The lower bound of the next scan: no tick is known to be due before this time.
    scan_start: DateTime<Utc>,
    last_full_scan_at: Instant,
    clock: Option<DatabaseClock>,
}

impl TickScheduler {
    pub fn new(node: &Node) -> TickScheduler {
        let db = InternalPools::new(&node.server).build_scheduler_pool();
        TickScheduler {
            db,
            schedule_cache: ScheduleCache::default(),
            scan_start: DateTime::default(),
            last_full_scan_at: Instant::now(),
            clock: None,
        }
    }

    /// Fires the due ticks in `upcoming`, and returns how many this node fired.
    async fn fire_due_ticks(&mut self, upcoming: &UpcomingTicks) -> Result<usize, Error> {
        let now = upcoming.clock.now();
        let due_count = upcoming.ticks.partition_point(|tick| tick.due_at <= now);
        let mut fired_count = 0;
        for ticks in upcoming.ticks[..due_count].chunks(MAX_TICKS_PER_BATCH) {
            let mut plans = Vec::with_capacity(ticks.len());
            for tick in ticks {
                match self.schedule_cache.get_or_parse(&tick.interval, &tick.timezone) {
                    Ok(schedule) => {
                        let plan = plan_ticks(&schedule, &tick.catch_up, tick.due_at, now, upcoming.covered_since);
                        plans.push((tick, plan));
                    }
                    Err(_) => schedules::request_validation(&self.db, tick.job_id).await?,
                }
            }
            plans.sort_unstable_by_key(|(tick, _)| tick.job_id);
            let missed_reason = match (ticks[0].due_at < upcoming.covered_since, upcoming.was_resumed) {
                (true, true) => "missed during a pause",
                (true, false) => "missed while no node was running",
                (false, _) => "missed while the nodes were held up",
            };
            fired_count += schedules::fire_ticks(&self.db, &plans, missed_reason).await?;
        }
        Ok(fired_count)
    }
}

impl PeriodicTask for TickScheduler {
    const OPERATION: &str = "fire ticks";

    fn get_wakeup(wakeups: &Wakeups) -> Option<&Notify> {
        Some(&wakeups.ticks)
    }

    async fn run_once(&mut self, node: &Node, _: &Lease) -> Result<Duration, Error> {
        if self.last_full_scan_at.elapsed() > FULL_SCAN_INTERVAL {
            (self.scan_start, self.last_full_scan_at) = (DateTime::default(), Instant::now());
        }
        let upcoming =
            schedules::list_upcoming_ticks(&self.db, std::mem::take(&mut self.scan_start), MAX_TICKS_PER_POLL as i64)
                .await?;
        let previous_clock = self.clock.replace(upcoming.clock);
        if previous_clock.is_some_and(|clock| clock.now() - upcoming.clock.now() > CLOCK_ROLLBACK_THRESHOLD) {
            tracing::warn!("the database's clock has been set back");
            node.wakeups.reload.notify_one();
        }
        let first_due_at = upcoming.ticks.first().map(|tick| tick.due_at);
        let scan_start =
            first_due_at.unwrap_or(DateTime::<Utc>::MAX_UTC).min(upcoming.clock.now() - TimeDelta::seconds(5));
        let wait_duration = first_due_at.map_or(POLL_INTERVAL, |due_at| upcoming.clock.get_duration_until(due_at));

        let future_ticks = upcoming
            .ticks
            .iter()
            .skip_while(|tick| upcoming.clock.get_duration_until(tick.due_at) <= PRECISE_SLEEP_DURATION);
        node.upcoming_job_ids.send_replace(future_ticks.map(|tick| tick.job_id).collect());

        // A wakeup means that `upcoming` may be stale, but a tick that is about to fire has priority.
        if wait_duration > PRECISE_SLEEP_DURATION
            && timeout(wait_duration - PRECISE_SLEEP_DURATION, node.wakeups.ticks.notified()).await.is_ok()
        {
            return Ok(Duration::ZERO);
        }
        if !upcoming.is_paused {
            self.scan_start = scan_start;
        }
        let Some(first_due_at) = first_due_at else { return Ok(Duration::ZERO) };
        let remaining_time = upcoming.clock.get_duration_until(first_due_at);
        if !remaining_time.is_zero() {
            let _ = tokio::task::spawn_blocking(move || std::thread::sleep(remaining_time)).await;
        }
        // An immediate poll would compete for the CPU with the runs that were just queued. If this node fired no tick,
        // another node is about to commit them.
        let fired_count = self.fire_due_ticks(&upcoming).await?;
        Ok(if fired_count > 0 && wait_duration.is_zero() { Duration::ZERO } else { Duration::from_millis(20) })
    }
}
