//! Parses one basic cron field: values, names, ranges, steps and lists.
//!
//! The `cron` crate does not report which field is invalid, and supports neither wrapping ranges nor crontab's weekday
//! numbers. So each field is validated here, and normalized to the syntax that the crate supports.

/// The definition of a cron field: its valid values and their names.
pub(super) struct FieldDefinition {
    name: &'static str,
    min: u32,
    max: u32,
    /// The number of distinct values, after which a range wraps.
    cycle_length: u32,
    /// The value that corresponds to `min` in the `cron` crate's numbering.
    normalized_min: u32,
    names: &'static [&'static str],
}

pub(super) const WEEKDAY_NAMES: [&str; 7] =
    ["SUNDAY", "MONDAY", "TUESDAY", "WEDNESDAY", "THURSDAY", "FRIDAY", "SATURDAY"];
#[rustfmt::skip]
pub(super) const MONTH_NAMES: [&str; 12] = [
    "JANUARY", "FEBRUARY", "MARCH", "APRIL", "MAY", "JUNE",
    "JULY", "AUGUST", "SEPTEMBER", "OCTOBER", "NOVEMBER", "DECEMBER",
];

pub(super) const SECOND: FieldDefinition = FieldDefinition::new("second", 0, 59, &[]);
pub(super) const MINUTE: FieldDefinition = FieldDefinition::new("minute", 0, 59, &[]);
pub(super) const HOUR: FieldDefinition = FieldDefinition::new("hour", 0, 23, &[]);
pub(super) const DAY_OF_MONTH: FieldDefinition = FieldDefinition::new("day-of-month", 1, 31, &[]);
pub(super) const MONTH: FieldDefinition = FieldDefinition::new("month", 1, 12, &MONTH_NAMES);
pub(super) const QUARTZ_WEEKDAY: FieldDefinition = FieldDefinition::new("day-of-week", 1, 7, &WEEKDAY_NAMES);
/// Sunday is both 0 and 7.
pub(super) const CRONTAB_WEEKDAY: FieldDefinition = FieldDefinition { min: 0, ..QUARTZ_WEEKDAY };
pub(super) const YEAR: FieldDefinition = FieldDefinition::new("year", 1970, 2099, &[]);

/// One item of a list. `last` exceeds the field's `max` if the range wraps.
struct StepRange {
    first: u32,
    last: u32,
    step: u32,
}

impl FieldDefinition {
    const fn new(name: &'static str, min: u32, max: u32, names: &'static [&'static str]) -> FieldDefinition {
        FieldDefinition { name, min, max, cycle_length: max - min + 1, normalized_min: min, names }
    }

    /// Validates `text`, and returns it in the syntax of the `cron` crate.
    pub fn normalize_field(&self, text: &str) -> Result<String, String> {
        if text == "*" {
            return Ok(text.to_owned());
        }
        let mut items = Vec::new();
        for item in text.split(',') {
            let step_range = self.parse_range(item)?;
            let StepRange { first, last, step } = step_range;
            if first < last && last <= self.max && step < self.cycle_length && self.normalized_min == self.min {
                items.push(format!("{first}-{last}/{step}"));
            } else {
                items.extend(self.expand_range(step_range).map(|value| value.to_string()));
            }
        }
        Ok(items.join(","))
    }

    /// Parses a day field into a bit set, in the `cron` crate's numbering.
    pub fn parse_bit_set(&self, text: &str) -> Result<u32, String> {
        text.split(',').try_fold(0, |bits, item| {
            Ok(self.expand_range(self.parse_range(item)?).fold(bits, |bits, value| bits | 1 << value))
        })
    }

    /// Parses a single number or name, in the field's own numbering.
    pub fn parse_value(&self, text: &str) -> Result<u32, String> {
        let find_name_index = || self.names.iter().position(|name| text.len() >= 3 && name.starts_with(text));
        let value = parse_number(text).or_else(|| Some(self.min + find_name_index()? as u32));
        value.filter(|value| (self.min..=self.max).contains(value)).ok_or_else(|| {
            let FieldDefinition { min, max, .. } = self;
            let hint = match self.names {
                [first, .., last] => {
                    format!("use {min} to {max}, where {min} is {first:.3}, or the names {first:.3} to {last:.3}")
                }
                _ => format!("use {min} to {max}"),
            };
            self.format_error(text, &hint)
        })
    }

    pub fn format_error(&self, invalid_text: &str, hint: &str) -> String {
        format!("the {} field cannot contain {invalid_text:?}; {hint}", self.name)
    }

    fn parse_range(&self, item: &str) -> Result<StepRange, String> {
        let (range, step) = item.split_once('/').map_or((item, None), |(range, step)| (range, Some(step)));
        let (first, last) = match (range, range.split_once('-'), step) {
            ("*", ..) | ("", _, Some(_)) => (self.min, self.max),
            (_, Some(("", _) | (_, "")), _) => return Err(self.format_error(item, "a range needs a start and an end")),
            (_, Some((first, last)), _) => (self.parse_value(first)?, self.parse_value(last)?),
            (_, None, Some(_)) => (self.parse_value(range)?, self.max),
            (_, None, None) => self.parse_value(range).map(|value| (value, value))?,
        };
        let step = step
            .map_or(Some(1), parse_number)
            .filter(|step| (1..=self.cycle_length).contains(step))
            .ok_or_else(|| {
                self.format_error(
                    item,
                    &format!("use a step from 1 to {}, or \"every N ...\" for a longer period", self.cycle_length),
                )
            })?;
        if first > last && self.name == YEAR.name {
            return Err(self.format_error(item, "put the earlier year first"));
        }
        Ok(StepRange { first, last: if first > last { last + self.cycle_length } else { last }, step })
    }

    fn expand_range(&self, step_range: StepRange) -> impl Iterator<Item = u32> {
        (step_range.first..=step_range.last)
            .step_by(step_range.step as usize)
            .map(|value| (value - self.min) % self.cycle_length + self.normalized_min)
    }
}

/// Parses digits only. `str::parse` alone would accept `+5`.
pub(super) fn parse_number(text: &str) -> Option<u32> {
    text.parse().ok().filter(|_| !text.starts_with('+'))
}
