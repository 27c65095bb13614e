//! Decides which of a schedule's due ticks run and which are missed.

use chrono::{DateTime, TimeDelta, Utc};

use super::schedule::Schedule;

/// The maximum number of overdue ticks that `catch_up = 'all'` runs.
const MAX_CATCH_UP_TICKS: usize = 1_000;

/// If the database's clock is set back by less than this, the scheduler waits for it to catch up.
/// `sql/internal/scheduling/ticks.sql` has the same value.
pub const CLOCK_ROLLBACK_THRESHOLD: TimeDelta = TimeDelta::minutes(1);

/// Every tick from the schedule's previous next tick up to `next_tick` is either missed or is `tick`.
#[derive(Debug, PartialEq, Eq)]
pub struct TickPlan {
    pub missed_count: u64,
    pub last_missed: Option<DateTime<Utc>>,
    pub tick: Option<DateTime<Utc>>,
    pub next_tick: Option<DateTime<Utc>>,
}

/// Plans the ticks from `due_at` to `now`; requires `due_at <= now`. Since `covered_since`, some node has been running
/// without a pause, so a later tick is late but not missed. With `catch_up = 'all'`, the plan's `next_tick` may be due
/// too, and is planned by the next call.
pub fn plan_ticks(
    schedule: &Schedule,
    catch_up: &str,
    due_at: DateTime<Utc>,
    now: DateTime<Utc>,
    covered_since: DateTime<Utc>,
) -> TickPlan {
    let following_tick = schedule.find_next_tick(due_at);
    let is_only_due_tick = following_tick.is_none_or(|next_tick| next_tick > now);
    let max_ticks = if catch_up == "all" { MAX_CATCH_UP_TICKS } else { 1 };
    // The ticks after `due_at` are counted separately, as `due_at` may no longer be a tick after a change in time zone
    // rules.
    let later_count = following_tick
        .filter(|_| !is_only_due_tick)
        .map_or(0, |next_tick| schedule.list_ticks_between(next_tick, now, 0).0);
    let mut plan = match following_tick {
        Some(next_tick) if later_count >= max_ticks as u64 => {
            let mut latest_ticks = schedule.list_ticks_between(next_tick, now, max_ticks + 1).1;
            if latest_ticks.len() == max_ticks {
                latest_ticks.insert(0, due_at);
            }
            let (missed_count, next_tick) =
                (later_count + 1 - max_ticks as u64, schedule.find_next_tick(latest_ticks[1]));
            TickPlan { missed_count, last_missed: Some(latest_ticks[0]), tick: Some(latest_ticks[1]), next_tick }
        }
        _ => TickPlan { missed_count: 0, last_missed: None, tick: Some(due_at), next_tick: following_tick },
    };
    if catch_up == "skip"
        && let Some(tick) = plan.tick.take_if(|tick| *tick < covered_since)
    {
        plan.missed_count += 1;
        plan.last_missed = Some(tick);
    }
    plan
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn build_time(seconds: i64) -> DateTime<Utc> {
        DateTime::from_timestamp(1_800_000_000 + seconds, 0).unwrap()
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn every_tick_runs_or_is_counted(late_seconds in 0i64..12_000, catch_up in "once|skip|all", is_covered: bool) {
            let schedule = Schedule::parse("every 10 seconds", "UTC").unwrap();
            let (mut due_at, mut missed_count, mut fired_ticks) = (build_time(0), 0, Vec::new());
            while due_at <= build_time(late_seconds) {
                let plan = plan_ticks(&schedule, &catch_up, due_at, build_time(late_seconds), build_time(if is_covered { 0 } else { late_seconds + 1 }));
                missed_count += plan.missed_count as i64;
                fired_ticks.extend(plan.tick);
                due_at = plan.next_tick.unwrap();
            }
            let tick_count = late_seconds / 10 + 1;
            let expected_count = match catch_up.as_str() {
                "all" => tick_count.min(1_000),
                "skip" if !is_covered => 0,
                _ => 1,
            };
            prop_assert_eq!(fired_ticks, (tick_count - expected_count..tick_count).map(|n| build_time(n * 10)).collect::<Vec<_>>());
            prop_assert_eq!(missed_count, tick_count - expected_count);
            prop_assert_eq!(due_at, build_time(tick_count * 10));
        }
    }
}
