//! Parses `every N seconds|minutes|hours|days`: a fixed period counted from 1970, in UTC or in the job's wall-clock
//! time.

use chrono_tz::Tz;

use super::clock::TickClock;
use super::pattern::Pattern;
use super::suggestion::suggest_interval;
use super::units::{SECONDS_PER_DAY, SECONDS_PER_HOUR};
use crate::domain::suggest::format_suggestion;

const UNITS: [(&str, i64); 4] =
    [("seconds", 1), ("minutes", 60), ("hours", SECONDS_PER_HOUR), ("days", SECONDS_PER_DAY)];
const MAX_PERIOD_DAYS: i64 = 3_660;

/// Parses the text after `every`.
pub(super) fn parse_period(text: &str, zone: Tz) -> Result<(Pattern, TickClock), String> {
    let text = text.trim().to_ascii_lowercase();
    let (count, unit_name) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit_name = match unit_name {
        "sec" | "secs" => "seconds",
        "min" | "mins" => "minutes",
        "hr" | "hrs" => "hours",
        unit_name => unit_name,
    };
    let Some(&(_, unit_seconds)) =
        UNITS.iter().find(|(unit, _)| unit_name == *unit || Some(unit_name) == unit.strip_suffix('s'))
    else {
        if let Some(suggestion) = suggest_interval(count.trim(), unit_name) {
            return Err(format!("write {suggestion:?}"));
        }
        let hint = r#"use seconds, minutes, hours or days, or "cron:" for times of day, weekdays and months"#;
        return Err(format!(
            "unknown unit {unit_name:?}; {}",
            format_suggestion(unit_name, UNITS.map(|(unit, _)| unit), hint)
        ));
    };
    let max_count = MAX_PERIOD_DAYS * SECONDS_PER_DAY / unit_seconds;
    let count = match count.trim() {
        "" => 1,
        digits => (digits.parse().ok().filter(|count| (1..=max_count).contains(count)))
            .ok_or_else(|| format!("the count must be an integer from 1 to {max_count}"))?,
    };
    let period = count * unit_seconds;
    let clock = match unit_seconds {
        SECONDS_PER_HOUR if count == 1 => TickClock::EveryOccurrence(zone),
        SECONDS_PER_HOUR if SECONDS_PER_DAY % period == 0 => TickClock::FirstOccurrence(zone),
        SECONDS_PER_DAY => TickClock::FirstOccurrence(zone),
        _ => TickClock::EveryOccurrence(Tz::UTC),
    };
    Ok((Pattern::Periodic(period), clock))
}
