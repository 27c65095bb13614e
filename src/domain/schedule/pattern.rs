//! [`Pattern`]: the wall-clock times that a schedule selects, as seconds since 1970 in local time, ignoring offset
//! changes.

use chrono::{DateTime, Datelike, NaiveDate, NaiveTime};
use cron::TimeUnitSpec;

use super::days::DayRule;
use super::units::{SECONDS_PER_DAY, SECONDS_PER_HOUR};

#[derive(Debug)]
pub(super) enum Pattern {
    /// Every multiple of this many seconds.
    Periodic(i64),
    Calendar(Box<Calendar>),
}

/// The times of `base_schedule` on the days that match `day_rule`.
#[derive(Debug)]
pub(super) struct Calendar {
    pub base_schedule: cron::Schedule,
    pub day_rule: DayRule,
}

impl Pattern {
    /// Returns the first matching time at or after `from`.
    pub fn find_first_time(&self, from: i64) -> Option<i64> {
        match self {
            Pattern::Periodic(period) => Some(from + (-from).rem_euclid(*period)),
            Pattern::Calendar(calendar) => calendar.find_first_time(from),
        }
    }

    /// Returns the number of matching times in `from..=until`.
    pub fn count_times(&self, from: i64, until: i64) -> u64 {
        match self {
            _ if from > until => 0,
            Pattern::Periodic(period) => (until.div_euclid(*period) - (from - 1).div_euclid(*period)) as u64,
            Pattern::Calendar(calendar) => calendar.count_times(from, until),
        }
    }
}

impl Calendar {
    fn find_first_time(&self, mut from: i64) -> Option<i64> {
        loop {
            let time = self.base_schedule.after(&DateTime::from_timestamp(from - 1, 0)?).next()?;
            // Every rule matches some day within a few months, so this search is short.
            let day = time.date_naive().iter_days().find(|day| self.day_rule.matches(*day))?;
            if day == time.date_naive() {
                return Some(time.timestamp());
            }
            from = day.and_time(NaiveTime::MIN).and_utc().timestamp();
        }
    }

    fn count_times(&self, from: i64, until: i64) -> u64 {
        let midnights =
            (from.div_euclid(SECONDS_PER_DAY)..=until.div_euclid(SECONDS_PER_DAY)).map(|day| day * SECONDS_PER_DAY);
        midnights
            .filter(|midnight| {
                DateTime::from_timestamp(*midnight, 0).is_some_and(|day| self.matches_date(day.date_naive()))
            })
            .map(|midnight| self.count_times_before(until + 1 - midnight) - self.count_times_before(from - midnight))
            .sum()
    }

    fn matches_date(&self, date: NaiveDate) -> bool {
        self.base_schedule.months().includes(date.month())
            && self.base_schedule.days_of_month().includes(date.day())
            && self.base_schedule.days_of_week().includes(date.weekday().number_from_sunday())
            && self.base_schedule.years().includes(date.year() as u32)
            && self.day_rule.matches(date)
    }

    /// Returns the number of matching times in the first `elapsed_seconds` of a day.
    fn count_times_before(&self, elapsed_seconds: i64) -> u64 {
        let (hours, minutes, seconds) =
            (self.base_schedule.hours(), self.base_schedule.minutes(), self.base_schedule.seconds());
        let times_per_minute = u64::from(seconds.count());
        let times_per_hour = times_per_minute * u64::from(minutes.count());
        if elapsed_seconds <= 0 {
            return 0;
        }
        if elapsed_seconds >= SECONDS_PER_DAY {
            return times_per_hour * u64::from(hours.count());
        }
        let [hour, minute, second] =
            [elapsed_seconds / SECONDS_PER_HOUR, elapsed_seconds / 60 % 60, elapsed_seconds % 60]
                .map(|part| part as u32);
        let mut time_count = hours.range(..hour).count() as u64 * times_per_hour;
        if hours.includes(hour) {
            time_count += minutes.range(..minute).count() as u64 * times_per_minute;
            if minutes.includes(minute) {
                time_count += seconds.range(..second).count() as u64;
            }
        }
        time_count
    }
}
