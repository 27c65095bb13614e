//! Parses the intervals `every ...` and `cron:...`, and computes their ticks in a time zone.
//!
//! A schedule is a [`Pattern`] of wall-clock times and a [`TickClock`] that converts them to instants. Both use whole
//! seconds since the Unix epoch, so neither depends on when a daemon started, and all nodes agree on every tick.

mod clock;
mod days;
mod description;
mod error;
mod every;
mod expression;
mod field;
mod pattern;
mod suggestion;
mod units;
mod weekday_numbers;
mod zone;

use std::sync::Arc;

use chrono::{DateTime, Utc};

use clock::TickClock;
pub use error::ScheduleError;
use pattern::Pattern;
pub use zone::parse_timezone;

/// The last second of the year 2100, where the `cron` crate's calendar ends.
const MAX_TIMESTAMP: i64 = 4_133_980_799;
pub const MAX_INTERVAL_BYTES: usize = 1_000;

/// Returns the English description of a valid `cron:` interval, or `None` for an `every` interval, which needs none.
pub fn describe_cron(interval: &str) -> Option<String> {
    let schedule = Schedule::parse(interval, "UTC").ok()?;
    matches!(*schedule.pattern, Pattern::Calendar(_)).then(|| schedule.describe())
}

/// A job's ticks. Cheap to clone.
#[derive(Debug, Clone)]
pub struct Schedule {
    pattern: Arc<Pattern>,
    clock: TickClock,
    notice: Option<Arc<str>>,
}

impl Schedule {
    /// Parses a job's `interval` and `timezone`, ignoring case and extra spaces.
    pub fn parse(interval: &str, timezone: &str) -> Result<Schedule, ScheduleError> {
        let interval = interval.trim();
        if interval.len() > MAX_INTERVAL_BYTES {
            return Err(ScheduleError(format!("the interval is longer than {} bytes; shorten it", MAX_INTERVAL_BYTES)));
        }
        let zone = parse_timezone(timezone)?;
        let text = interval.to_ascii_uppercase();
        let cron = text.strip_prefix("CRON").and_then(|rest| rest.trim_start().strip_prefix(':'));
        let parse_result = match (text.strip_prefix("EVERY"), cron) {
            (Some(period), _) => every::parse_period(period, zone),
            (_, Some(fields)) => expression::parse_expression(fields, zone),
            _ if expression::parse_expression(&text, zone).is_ok() => Err(format!("write \"cron:{interval}\"")),
            _ => Err(r#"start with "every" or "cron:", as in "every 5 minutes" or "cron:0 30 6 * * ?""#.to_owned()),
        };
        let (pattern, clock) =
            parse_result.map_err(|message| ScheduleError(format!("interval {interval:?}: {message}")))?;
        let notice =
            cron.and_then(|fields| weekday_numbers::build_notice(&expression::split_fields(fields))).map(Arc::from);
        Ok(Schedule { pattern: Arc::new(pattern), clock, notice })
    }

    /// Describes the ticks in English, without the time zone: `at 09:30 on Monday to Friday`.
    pub fn describe(&self) -> String {
        description::describe_pattern(&self.pattern, self.clock)
    }

    /// A warning for the author of a valid interval that other cron dialects read differently.
    pub fn notice(&self) -> Option<&str> {
        self.notice.as_deref()
    }

    /// Returns the first tick strictly later than `after`, or `None` if the year field allows no later tick.
    pub fn find_next_tick(&self, after: DateTime<Utc>) -> Option<DateTime<Utc>> {
        DateTime::from_timestamp(self.find_first_tick(after.timestamp() + 1)?, 0)
    }

    /// Returns the number of ticks in `from..=until`, and the last `max_tick_count` of them in ascending order.
    ///
    /// The cost grows with the days in the range and with `max_tick_count`, not with the number of ticks.
    pub fn list_ticks_between(
        &self,
        from: DateTime<Utc>,
        until: DateTime<Utc>,
        max_tick_count: usize,
    ) -> (u64, Vec<DateTime<Utc>>) {
        let from = from.timestamp() + i64::from(from.timestamp_subsec_nanos() > 0);
        let until = until.timestamp().min(MAX_TIMESTAMP);
        let Some(first_tick) = self.find_first_tick(from).filter(|first_tick| *first_tick <= until) else {
            return (0, Vec::new());
        };
        let total_count = 1 + self.clock.count_ticks(&self.pattern, first_tick + 1, until);
        let list_length = total_count.min(max_tick_count as u64);
        if list_length == 0 {
            return (total_count, Vec::new());
        }
        let mut tick = if list_length == total_count {
            first_tick
        } else {
            self.find_nth_last_tick(first_tick, until, list_length)
        };
        let mut ticks = vec![tick];
        while (ticks.len() as u64) < list_length
            && let Some(next_tick) = self.find_first_tick(tick + 1)
        {
            ticks.push(next_tick);
            tick = next_tick;
        }
        (total_count, ticks.into_iter().filter_map(|tick| DateTime::from_timestamp(tick, 0)).collect())
    }

    fn find_first_tick(&self, from: i64) -> Option<i64> {
        if from > MAX_TIMESTAMP {
            return None;
        }
        self.clock.find_first_tick(&self.pattern, from.max(0)).filter(|tick| *tick <= MAX_TIMESTAMP)
    }

    /// Finds the `n`th last tick in `low..=high`, which has at least `n`, by bisection. Each step counts only the upper
    /// half.
    fn find_nth_last_tick(&self, mut low: i64, mut high: i64, mut n: u64) -> i64 {
        while low < high {
            let middle = high - (high - low) / 2;
            let upper_half_count = self.clock.count_ticks(&self.pattern, middle, high);
            if upper_half_count >= n {
                low = middle;
            } else {
                n -= upper_half_count;
                high = middle - 1;
            }
        }
        low
    }
}
