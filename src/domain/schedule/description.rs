//! Describes a schedule in English. The description is built from the parsed value sets, so it agrees with the ticks.

use cron::TimeUnitSpec;

use super::clock::TickClock;
use super::days::{DayRule, MonthDay};
use super::field::{MONTH_NAMES, WEEKDAY_NAMES};
use super::pattern::{Calendar, Pattern};
use super::units::{SECONDS_PER_DAY, SECONDS_PER_HOUR};

/// Up to this many times of day, or values with a constant step, are listed individually.
const MAX_LISTED_COUNT: usize = 4;

pub(super) fn describe_pattern(pattern: &Pattern, clock: TickClock) -> String {
    match pattern {
        Pattern::Periodic(period) => describe_period(*period, clock),
        Pattern::Calendar(calendar) => describe_calendar(calendar),
    }
}

fn describe_period(period_seconds: i64, clock: TickClock) -> String {
    let (unit, unit_seconds, suffix) = match clock {
        // Other periods are counted from midnight in UTC, not in the job's zone.
        TickClock::FirstOccurrence(_) if period_seconds % SECONDS_PER_DAY == 0 => ("day", SECONDS_PER_DAY, " at 00:00"),
        _ if period_seconds % SECONDS_PER_HOUR == 0 => ("hour", SECONDS_PER_HOUR, ""),
        _ if period_seconds % 60 == 0 => ("minute", 60, ""),
        _ => ("second", 1, ""),
    };
    match period_seconds / unit_seconds {
        1 => format!("every {unit}{suffix}"),
        count => format!("every {count} {unit}s{suffix}"),
    }
}

fn describe_calendar(calendar: &Calendar) -> String {
    let base_schedule = &calendar.base_schedule;
    let [seconds, minutes, hours] = [
        collect_values(base_schedule.seconds()),
        collect_values(base_schedule.minutes()),
        collect_values(base_schedule.hours()),
    ];
    let days = describe_days(calendar);
    let mut phrases = if seconds.len() == 1 && minutes.len() * hours.len() <= MAX_LISTED_COUNT {
        vec![format_times_of_day(seconds[0], &minutes, &hours), days.unwrap_or_else(|| "every day".to_owned())]
    } else {
        [describe_time_fields(&seconds, &minutes, &hours)].into_iter().chain(days).collect()
    };
    if !base_schedule.years().is_all() {
        let years = collect_values(base_schedule.years());
        phrases.push(format!("in {}", format_ranges(&years, |year| year.to_string())));
    }
    phrases.join(" ")
}

fn format_times_of_day(second: u32, minutes: &[u32], hours: &[u32]) -> String {
    let second = if second == 0 { String::new() } else { format!(":{second:02}") };
    let times = hours.iter().flat_map(|hour| minutes.iter().map(move |minute| format!("{hour:02}:{minute:02}")));
    format!("at {}", join_list(times.map(|time| time + &second).collect()))
}

/// For example `every 5th minute of hours 9 to 17`, or `at second 15 of every minute`.
fn describe_time_fields(seconds: &[u32], minutes: &[u32], hours: &[u32]) -> String {
    let fields = [("second", seconds, 60), ("minute", minutes, 60), ("hour", hours, 24)];
    let (mut phrases, mut is_periodic) = (Vec::new(), false);
    for (unit, values, cycle_length) in fields.into_iter().skip(usize::from(seconds == [0])) {
        // "every 5th minute" implies "of every hour".
        if is_periodic && values.len() == cycle_length {
            continue;
        }
        let period = find_step(values).filter(|step| values[0] == 0 && *step as usize * values.len() == cycle_length);
        let period = period.filter(|_| values.len() > 2);
        is_periodic = period.is_some();
        phrases.push(match period {
            Some(1) => format!("every {unit}"),
            Some(step) => format!("every {} {unit}", format_ordinal(step)),
            None => describe_values(unit, values),
        });
    }
    let phrase = phrases.join(" of ");
    if phrase.starts_with("every") { phrase } else { format!("at {phrase}") }
}

/// Returns `None` if the days and months are unrestricted.
fn describe_days(Calendar { base_schedule, day_rule }: &Calendar) -> Option<String> {
    let months =
        (!base_schedule.months().is_all()).then(|| format_names(&collect_values(base_schedule.months()), &MONTH_NAMES));
    let weekdays = (!base_schedule.days_of_week().is_all())
        .then(|| format_names(&collect_values(base_schedule.days_of_week()), &WEEKDAY_NAMES));
    let append_months = |phrase: String| months.iter().fold(phrase, |phrase, months| format!("{phrase} in {months}"));
    let get_weekday_name = |weekday: u32| format_names(&[weekday], &WEEKDAY_NAMES);
    let day_of_month = match *day_rule {
        DayRule::None if base_schedule.days_of_month().is_all() => {
            return match weekdays {
                Some(weekdays) => Some(append_months(format!("on {weekdays}"))),
                None => months.as_ref().map(|months| format!("on every day of {months}")),
            };
        }
        DayRule::Either { days, includes_last_day, weekdays } => {
            let days =
                if includes_last_day { "the last day".to_owned() } else { describe_values("day", &unpack_bits(days)) };
            let weekdays = format_names(&unpack_bits(weekdays), &WEEKDAY_NAMES);
            return Some(append_months(format!("on {days} of the month and also on {weekdays}")));
        }
        DayRule::None => describe_values("day", &collect_values(base_schedule.days_of_month())),
        DayRule::On(day) => describe_month_day(day),
        DayRule::WeekdayNearest(MonthDay::BeforeLast(0)) => "the last weekday".to_owned(),
        DayRule::WeekdayNearest(day) => format!("the weekday nearest to {}", describe_month_day(day)),
        DayRule::Last { weekday } => format!("the last {}", get_weekday_name(weekday)),
        DayRule::Nth { weekday, occurrence } => {
            format!("the {} {}", format_ordinal(occurrence), get_weekday_name(weekday))
        }
    };
    let condition = weekdays.map(|weekdays| format!(", but only on {weekdays}")).unwrap_or_default();
    Some(format!("on {day_of_month} of {}{condition}", months.as_deref().unwrap_or("every month")))
}

fn describe_month_day(day: MonthDay) -> String {
    match day {
        MonthDay::Number(day) => format!("day {day}"),
        MonthDay::BeforeLast(0) => "the last day".to_owned(),
        MonthDay::BeforeLast(offset) => format!("the {} to last day", format_ordinal(offset + 1)),
    }
}

/// For example `minute 5`, `hours 1, 2 and 9 to 17`, or `every 2nd day from 1 to 31`.
fn describe_values(unit: &str, values: &[u32]) -> String {
    match (values, find_step(values)) {
        ([value], _) => format!("{unit} {value}"),
        ([first, .., last], Some(step @ 2..)) if values.len() > MAX_LISTED_COUNT => {
            format!("every {} {unit} from {first} to {last}", format_ordinal(step))
        }
        _ => format!("{unit}s {}", format_ranges(values, |value| value.to_string())),
    }
}

/// Returns the difference between consecutive `values`, if it is constant.
fn find_step(values: &[u32]) -> Option<u32> {
    let step = values.get(1)? - values[0];
    values.windows(2).all(|pair| pair[1] - pair[0] == step).then_some(step)
}

/// Formats `values`, which are 1-based indexes into the upper-case `names`.
fn format_names(values: &[u32], names: &[&str]) -> String {
    format_ranges(values, |value| {
        let (initial, rest) = names[value as usize - 1].split_at(1);
        format!("{initial}{}", rest.to_ascii_lowercase())
    })
}

/// Formats `values` as a list, in which three or more consecutive values become a range.
fn format_ranges(values: &[u32], format_value: impl Fn(u32) -> String) -> String {
    let items = values.chunk_by(|value, next| value + 1 == *next).flat_map(|range| match *range {
        [first, _, .., last] => vec![format!("{} to {}", format_value(first), format_value(last))],
        _ => range.iter().copied().map(&format_value).collect(),
    });
    join_list(items.collect())
}

fn join_list(items: Vec<String>) -> String {
    match &items[..] {
        [leading @ .., last] if !leading.is_empty() => format!("{} and {last}", leading.join(", ")),
        _ => items.concat(),
    }
}

fn format_ordinal(number: u32) -> String {
    let suffix = match (number % 100, number % 10) {
        (11..=13, _) => "th",
        (_, 1) => "st",
        (_, 2) => "nd",
        (_, 3) => "rd",
        _ => "th",
    };
    format!("{number}{suffix}")
}

/// Returns the values of `field` in ascending order.
fn collect_values(field: &impl TimeUnitSpec) -> Vec<u32> {
    field.iter().collect()
}

fn unpack_bits(bits: u32) -> Vec<u32> {
    (0..u32::BITS).filter(|index| bits & 1 << index != 0).collect()
}
