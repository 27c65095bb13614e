//! The day rules that the `cron` crate lacks: `L`, `W`, `#`, and crontab's union of the two day fields.
//!
//! A rule never selects a day in another month, and a month without the selected day has no tick. Weekdays are numbered
//! from Sunday = 1.

use chrono::{Datelike, NaiveDate};

use super::field::{DAY_OF_MONTH, QUARTZ_WEEKDAY, parse_number};

const SUNDAY: i32 = 1;
const SATURDAY: i32 = 7;

#[derive(Debug)]
pub(super) enum DayRule {
    /// No restriction beyond the basic fields.
    None,
    /// `L`, `L-n`, `$`
    On(MonthDay),
    /// `nW`, `LW`, `L-nW`
    WeekdayNearest(MonthDay),
    /// `dL`
    Last { weekday: u32 },
    /// `d#n`
    Nth { weekday: u32, occurrence: u32 },
    /// Crontab with both day fields restricted, where either may match. `days` and `weekdays` are bit sets.
    Either { days: u32, includes_last_day: bool, weekdays: u32 },
}

#[derive(Debug, Clone, Copy)]
pub(super) enum MonthDay {
    Number(u32),
    BeforeLast(u32),
}

impl DayRule {
    /// Parses a Quartz day-of-month field. Returns `None` for a basic field.
    pub fn parse_day_of_month(text: &str) -> Result<Option<DayRule>, String> {
        if !text.contains(['L', 'W']) {
            return Ok(None);
        }
        let nearest_weekday_target = text.strip_suffix('W');
        let day = match nearest_weekday_target.unwrap_or(text) {
            "L" => Some(MonthDay::BeforeLast(0)),
            day => match day.strip_prefix("L-") {
                Some(offset) => parse_number(offset).filter(|offset| *offset <= 30).map(MonthDay::BeforeLast),
                None => parse_number(day).filter(|day| (1..=31).contains(day)).map(MonthDay::Number),
            },
        };
        let day =
            day.ok_or_else(|| DAY_OF_MONTH.format_error(text, "use one of L, L-1 to L-30, LW or 1W to 31W, alone"))?;
        Ok(Some(if nearest_weekday_target.is_some() { DayRule::WeekdayNearest(day) } else { DayRule::On(day) }))
    }

    /// Parses a Quartz day-of-week field. Returns `None` for a basic field.
    pub fn parse_day_of_week(text: &str) -> Result<Option<DayRule>, String> {
        if text.contains(['L', '#']) && text.contains([',', '-', '/']) {
            return Err(QUARTZ_WEEKDAY.format_error(text, "L and # take a single weekday, as in FRIL or FRI#3"));
        }
        if let Some((weekday, occurrence)) = text.split_once('#') {
            let occurrence = parse_number(occurrence).filter(|occurrence| (1..=5).contains(occurrence));
            let occurrence = occurrence.ok_or_else(|| QUARTZ_WEEKDAY.format_error(text, "use #1 to #5"))?;
            return Ok(Some(DayRule::Nth { weekday: QUARTZ_WEEKDAY.parse_value(weekday)?, occurrence }));
        }
        text.strip_suffix('L')
            .map(|weekday| Ok(DayRule::Last { weekday: QUARTZ_WEEKDAY.parse_value(weekday)? }))
            .transpose()
    }

    pub fn matches(&self, date: NaiveDate) -> bool {
        let (day, date_weekday) = (date.day(), date.weekday().number_from_sunday());
        let month_length = u32::from(date.num_days_in_month());
        match *self {
            DayRule::None => true,
            DayRule::On(target) => target.resolve_day(month_length) == Some(day),
            DayRule::WeekdayNearest(target) => target.resolve_day(month_length).is_some_and(|target| {
                let weekday = (date_weekday as i32 - 1 + target as i32 - day as i32).rem_euclid(7) + 1;
                day == match weekday {
                    SATURDAY if target == 1 => 3,
                    SATURDAY => target - 1,
                    SUNDAY if target == month_length => target - 2,
                    SUNDAY => target + 1,
                    _ => target,
                }
            }),
            DayRule::Last { weekday } => date_weekday == weekday && day + 7 > month_length,
            DayRule::Nth { weekday, occurrence } => date_weekday == weekday && day.div_ceil(7) == occurrence,
            DayRule::Either { days, includes_last_day, weekdays } => {
                days & 1 << day != 0 || (includes_last_day && day == month_length) || weekdays & 1 << date_weekday != 0
            }
        }
    }
}

impl MonthDay {
    fn resolve_day(self, month_length: u32) -> Option<u32> {
        let day = match self {
            MonthDay::Number(day) => day,
            MonthDay::BeforeLast(offset) => month_length.saturating_sub(offset),
        };
        (1..=month_length).contains(&day).then_some(day)
    }
}
