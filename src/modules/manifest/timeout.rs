//! A job's `timeout`. PostgreSQL does the authoritative interval parsing. This module detects common errors without a
//! database.

use serde::Serialize;
use serde_json::value::RawValue;

use super::column::ColumnValue;
use crate::domain::suggest::format_suggestion;

/// PostgreSQL's interval units from milliseconds to years. Each also accepts a plural `s`.
const UNITS: &str = "millisecond msecond msec second sec minute min hour hr day week month mon year yr";
const SHORT_UNITS: [&str; 7] = ["ms", "s", "m", "h", "d", "w", "y"];
const FORMAT_HINT: &str = r#"write a PostgreSQL interval such as "90 seconds" or "1 hour 30 minutes""#;

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct TimeoutInterval(pub String);

impl ColumnValue for TimeoutInterval {
    fn parse(value: &RawValue) -> Result<Self, String> {
        let text = String::parse(value).map_err(|error| format!("{error}; {FORMAT_HINT}"))?;
        if !text.contains(|c: char| c.is_ascii_digit()) {
            return Err(format!("has no number; {FORMAT_HINT}"));
        }
        if text.starts_with('-') || !text.contains(|c| matches!(c, '1'..='9')) {
            return Err(format!("must be longer than zero; {FORMAT_HINT}"));
        }
        // ISO 8601, as in PT90S, which PostgreSQL reads in upper case only.
        if text.starts_with(['P', 'p']) {
            return Ok(TimeoutInterval(text.to_uppercase()));
        }
        let text = text.to_lowercase();
        let is_known_unit = |word: &str| {
            SHORT_UNITS.contains(&word) || UNITS.split(' ').any(|unit| unit == word.strip_suffix('s').unwrap_or(word))
        };
        if let Some(word) =
            text.split(|c: char| !c.is_alphabetic()).find(|word| !word.is_empty() && !is_known_unit(word))
        {
            let suggestion = format_suggestion(word.trim_end_matches('s'), UNITS.split(' '), FORMAT_HINT);
            return Err(format!("has the unknown unit {word:?}; {suggestion}"));
        }
        Ok(TimeoutInterval(text))
    }
}
