//! Parses a schedule as pg_cron does, and translates it to an interval that fires at the same times.
//!
//! pg_cron accepts input that pgjobd would reject or interpret differently: it ignores a sixth field and any characters
//! after a field's last number, and accepts steps of any size. Only the parts that pg_cron evaluates are translated.

use crate::domain::schedule::{MAX_INTERVAL_BYTES, Schedule};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Translation {
    Interval {
        interval: String,
        /// Whether the schedule has a part that pg_cron ignores, but that its author may have intended.
        ignored: bool,
    },
    /// A date that never occurs, such as 30 February.
    Never,
    /// No interval is equivalent, for the given reason.
    Impossible(&'static str),
}

const INVALID_SCHEDULE_REASON: &str = "pg_cron cannot read its schedule, and so never runs it";
const REVERSED_RANGE_REASON: &str =
    "a range in its schedule runs backwards, which versions of pg_cron read differently";
const TOO_LONG_REASON: &str = "its schedule is longer than an interval may be";
const REBOOT_SCHEDULE_REASON: &str = "it runs when the server starts, and pgjobd has no such schedule";

const SHORTHANDS: [&str; 7] = ["@yearly", "@annually", "@monthly", "@weekly", "@daily", "@midnight", "@hourly"];

struct PgCronField {
    min: u32,
    max: u32,
    /// Any larger step gives the same values as this one.
    max_step: u32,
    names: &'static [&'static str],
}

const DAY_OF_MONTH_INDEX: usize = 2;
#[rustfmt::skip]
const FIELDS: [PgCronField; 5] = [
    PgCronField { min: 0, max: 59, max_step: 60, names: &[] },
    PgCronField { min: 0, max: 23, max_step: 24, names: &[] },
    PgCronField { min: 1, max: 31, max_step: 31, names: &[] },
    PgCronField {
        min: 1,
        max: 12,
        max_step: 12,
        names: &["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"],
    },
    PgCronField { min: 0, max: 7, max_step: 7, names: &["sun", "mon", "tue", "wed", "thu", "fri", "sat"] },
];

pub fn translate_schedule(schedule: &str) -> Translation {
    match build_interval(schedule) {
        Ok((interval, _)) if interval.len() > MAX_INTERVAL_BYTES => Translation::Impossible(TOO_LONG_REASON),
        Ok((interval, _)) if Schedule::parse(&interval, "UTC").is_err_and(|error| error.never_fires()) => {
            Translation::Never
        }
        Ok((interval, ignored)) => Translation::Interval { interval, ignored },
        Err(reason) => Translation::Impossible(reason),
    }
}

fn build_interval(schedule: &str) -> Result<(String, bool), &'static str> {
    if let Some(period_seconds) = parse_seconds(schedule) {
        return Ok((format!("every {period_seconds} second{}", if period_seconds == 1 { "" } else { "s" }), false));
    }
    let line = schedule.split('\n').find(|line| !line.trim().is_empty() && !line.trim_start().starts_with('#'));
    let mut words = line.unwrap_or_default().split([' ', '\t']).filter(|word| !word.is_empty()).peekable();
    let (mut fields, mut has_ignored_part) = (Vec::new(), false);
    match words.next_if(|word| word.starts_with('@')) {
        Some("@reboot" | "@restart") => return Err(REBOOT_SCHEDULE_REASON),
        Some(word) if SHORTHANDS.contains(&word) => fields.push(word.to_owned()),
        Some(_) => return Err(INVALID_SCHEDULE_REASON),
        None => {
            for (index, field) in FIELDS.iter().enumerate() {
                let mut rest = words.next().ok_or(INVALID_SCHEDULE_REASON)?;
                if index == DAY_OF_MONTH_INDEX && rest == "$" {
                    fields.push(rest.to_owned());
                    continue;
                }
                let mut items = vec![field.parse_item(&mut rest)?];
                while consume_char(&mut rest, ',') {
                    items.push(field.parse_item(&mut rest)?);
                }
                has_ignored_part |= !rest.trim().is_empty();
                fields.push(items.join(","));
            }
        }
    }
    Ok((format!("cron:{}", fields.join(" ")), has_ignored_part || words.any(|word| !word.trim().is_empty())))
}

/// Parses a schedule such as `30 seconds`, with a count from 1 to 59.
fn parse_seconds(schedule: &str) -> Option<u32> {
    let schedule = schedule.trim().to_ascii_lowercase();
    let seconds_text = schedule.strip_suffix("seconds").or_else(|| schedule.strip_suffix("second"))?;
    seconds_text.trim().parse().ok().filter(|seconds| (1..60).contains(seconds))
}

fn consume_char(rest: &mut &str, expected: char) -> bool {
    rest.strip_prefix(expected).map(|after| *rest = after).is_some()
}

fn consume_word<'a>(rest: &mut &'a str) -> &'a str {
    let word;
    (word, *rest) = rest.split_at(rest.find(|c: char| !c.is_ascii_alphanumeric()).unwrap_or(rest.len()));
    word
}

impl PgCronField {
    /// Consumes `*`, a value or a range, with its step, from the start of `rest`.
    fn parse_item(&self, rest: &mut &str) -> Result<String, &'static str> {
        let mut item = String::from("*");
        if !consume_char(rest, '*') {
            let first_value;
            (first_value, item) = self.parse_value(rest)?;
            if !consume_char(rest, '-') {
                return if rest.starts_with('/') { Err(INVALID_SCHEDULE_REASON) } else { Ok(item) };
            }
            let (last_value, name) = self.parse_value(rest)?;
            if last_value < first_value {
                return Err(REVERSED_RANGE_REASON);
            }
            item = format!("{item}-{name}");
        }
        if consume_char(rest, '/') {
            let step =
                consume_word(rest).parse::<u32>().ok().filter(|step| *step > 0).ok_or(INVALID_SCHEDULE_REASON)?;
            item = format!("{item}/{}", step.min(self.max_step));
        }
        Ok(item)
    }

    /// Consumes a number or a name from `rest`, and returns its value and its normalized spelling.
    fn parse_value(&self, rest: &mut &str) -> Result<(u32, String), &'static str> {
        let word = consume_word(rest);
        if let Some(index) = self.names.iter().position(|name| name.eq_ignore_ascii_case(word)) {
            return Ok((self.min + index as u32, word.to_ascii_uppercase()));
        }
        let number =
            word.parse().ok().filter(|number| (self.min..=self.max).contains(number)).ok_or(INVALID_SCHEDULE_REASON)?;
        Ok((number, number.to_string()))
    }
}
