//! Parses a `cron:` expression: detects the dialect, Quartz or classic crontab, and applies its rules to the day
//! fields.

use chrono_tz::Tz;

use super::clock::TickClock;
use super::days::{DayRule, MonthDay};
use super::error::NEVER_FIRES_MESSAGE;
use super::field::{CRONTAB_WEEKDAY, DAY_OF_MONTH, HOUR, MINUTE, MONTH, QUARTZ_WEEKDAY, SECOND, YEAR};
use super::pattern::{Calendar, Pattern};
use super::weekday_numbers::reject_numbered_weekdays;
use crate::domain::suggest::format_suggestion;

const SHORTHANDS: [(&str, &str); 7] = [
    ("@yearly", "0 0 1 1 *"),
    ("@annually", "0 0 1 1 *"),
    ("@monthly", "0 0 1 * *"),
    ("@weekly", "0 0 * * 0"),
    ("@daily", "0 0 * * *"),
    ("@midnight", "0 0 * * *"),
    ("@hourly", "0 * * * *"),
];

/// The two day fields in the syntax of the `cron` crate, and the rule for what that syntax cannot express.
struct DayFields {
    day_of_month: String,
    day_of_week: String,
    day_rule: DayRule,
}

/// Parses the text after `cron:`, which must be in upper case.
pub(super) fn parse_expression(text: &str, zone: Tz) -> Result<(Pattern, TickClock), String> {
    let fields = split_fields(expand_shorthand(text.trim())?);
    let fields: Vec<&str> = fields.iter().map(String::as_str).collect();
    let (second, minute, hour, month, year, days) = match fields[..] {
        [minute, hour, day, month, weekday] if !text.contains('?') => {
            ("0", minute, hour, month, "*", parse_crontab_days(day, weekday))
        }
        [second, minute, hour, day, month, weekday, ref year @ ..] if year.len() <= 1 => {
            (second, minute, hour, month, *year.first().unwrap_or(&"*"), parse_quartz_days(day, weekday, &fields))
        }
        _ => {
            return Err(format!(
                "found {} fields; write six or seven (second minute hour day-of-month month day-of-week [year]), \
                 or crontab's five, which have no second and no \"?\"",
                fields.len()
            ));
        }
    };
    let time =
        [SECOND.normalize_field(second)?, MINUTE.normalize_field(minute)?, HOUR.normalize_field(hour)?].join(" ");
    let DayFields { day_of_month, day_of_week, day_rule } = days?;
    let base_schedule = format!(
        "{time} {day_of_month} {} {day_of_week} {}",
        MONTH.normalize_field(month)?,
        YEAR.normalize_field(year)?
    );
    let base_schedule = cron::Schedule::try_from(base_schedule).map_err(|error| error.to_string())?;
    let pattern = Pattern::Calendar(Box::new(Calendar { base_schedule, day_rule }));
    if pattern.find_first_time(0).is_none() {
        return Err(NEVER_FIRES_MESSAGE.to_owned());
    }
    let has_wildcard = hour.starts_with('*') || minute.starts_with('*');
    Ok((pattern, if has_wildcard { TickClock::EveryOccurrence(zone) } else { TickClock::FirstOccurrence(zone) }))
}

fn expand_shorthand(text: &str) -> Result<&str, String> {
    if !text.starts_with('@') {
        return Ok(text);
    }
    let shorthand = SHORTHANDS.iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
    shorthand.map(|(_, fields)| *fields).ok_or_else(|| {
        let names = SHORTHANDS.map(|(name, _)| name);
        format!("unknown shorthand; {}", format_suggestion(text, names, &format!("use one of {}", names.join(", "))))
    })
}

/// Splits `text` at spaces, except those inside a list, a range or a step. As in Quartz, `/5` alone is a field.
pub(super) fn split_fields(text: &str) -> Vec<String> {
    let mut fields: Vec<String> = Vec::with_capacity(7);
    for word in text.split_whitespace() {
        let continues_field = word.starts_with([',', '-', '#']) || word == "/";
        match fields.last_mut() {
            Some(field) if continues_field || field.ends_with([',', '-', '#', '/']) => field.push_str(word),
            _ => fields.push(word.to_owned()),
        }
    }
    fields
}

fn parse_crontab_days(day: &str, weekday: &str) -> Result<DayFields, String> {
    let includes_last_day = day == "$" || day == "L";
    // Vixie cron checks only the first character, so `*/2` is intersected with the other day field instead of added to
    // it.
    if !day.starts_with('*') && !weekday.starts_with('*') {
        let days = if includes_last_day { 0 } else { DAY_OF_MONTH.parse_bit_set(day)? };
        let day_rule = DayRule::Either { days, includes_last_day, weekdays: CRONTAB_WEEKDAY.parse_bit_set(weekday)? };
        return Ok(DayFields { day_of_month: "*".to_owned(), day_of_week: "*".to_owned(), day_rule });
    }
    let (day, day_rule) =
        if includes_last_day { ("*", DayRule::On(MonthDay::BeforeLast(0))) } else { (day, DayRule::None) };
    Ok(DayFields {
        day_of_month: DAY_OF_MONTH.normalize_field(day)?,
        day_of_week: CRONTAB_WEEKDAY.normalize_field(weekday)?,
        day_rule,
    })
}

fn parse_quartz_days(day: &str, weekday: &str, fields: &[&str]) -> Result<DayFields, String> {
    let build_wildcard = || "*".to_owned();
    match (day, weekday) {
        ("?", "?") => Err(r#"the day-of-month and day-of-week fields are both "?"; make one of them "*""#.to_owned()),
        ("*" | "?", "*" | "?") => {
            Ok(DayFields { day_of_month: build_wildcard(), day_of_week: build_wildcard(), day_rule: DayRule::None })
        }
        (_, "*" | "?") => Ok(match DayRule::parse_day_of_month(day)? {
            Some(day_rule) => DayFields { day_of_month: build_wildcard(), day_of_week: build_wildcard(), day_rule },
            None => DayFields {
                day_of_month: DAY_OF_MONTH.normalize_field(day)?,
                day_of_week: build_wildcard(),
                day_rule: DayRule::None,
            },
        }),
        ("*" | "?", _) => {
            if day == "*" {
                reject_numbered_weekdays(weekday, fields)?;
            }
            // A bare L is the last day of the week.
            let weekday = if weekday == "L" { "SAT" } else { weekday };
            Ok(match DayRule::parse_day_of_week(weekday)? {
                Some(day_rule) => DayFields { day_of_month: build_wildcard(), day_of_week: build_wildcard(), day_rule },
                None => DayFields {
                    day_of_month: build_wildcard(),
                    day_of_week: QUARTZ_WEEKDAY.normalize_field(weekday)?,
                    day_rule: DayRule::None,
                },
            })
        }
        _ => Err(r#"the day-of-month and day-of-week fields are both restricted; put "?" in one of them"#.to_owned()),
    }
}
