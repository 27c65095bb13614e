//! Parses timestamps from user input.

use chrono::{DateTime, Local, NaiveDate, NaiveDateTime, NaiveTime, Utc};

use super::quantity::parse_duration;

/// Parses a timestamp, or a duration before now.
pub fn parse_past_time(text: &str) -> Result<DateTime<Utc>, String> {
    parse_duration(text.trim().trim_end_matches("ago"))
        .map(|offset| Utc::now() - offset)
        .or_else(|_| parse_absolute_time(text))
}

/// Parses a timestamp, or a duration from now.
pub fn parse_future_time(text: &str) -> Result<DateTime<Utc>, String> {
    parse_duration(text).map(|offset| Utc::now() + offset).or_else(|_| parse_absolute_time(text))
}

/// Parses a timestamp. A timestamp without a UTC offset is in the local time zone.
fn parse_absolute_time(text: &str) -> Result<DateTime<Utc>, String> {
    if let Ok(time) = text.trim().parse() {
        return Ok(time);
    }
    let text = text.trim().replacen(['t', 'T'], " ", 1);
    if let Some(time) =
        ["%F %T%.f %#z", "%F %R %#z"].iter().find_map(|format| DateTime::parse_from_str(&text, format).ok())
    {
        return Ok(time.to_utc());
    }
    let local_time = NaiveDateTime::parse_from_str(&text, "%F %T%.f")
        .or_else(|_| NaiveDateTime::parse_from_str(&text, "%F %R"))
        .or_else(|_| text.parse().map(|date: NaiveDate| date.and_time(NaiveTime::MIN)))
        .map_err(|_| "write a duration such as 2h, or a time such as '2027-01-04 09:30' or 2027-01-04T09:30:00Z")?;
    let time = local_time.and_local_timezone(Local).single();
    Ok(time.ok_or("the local time is skipped or repeated by a clock change; add an offset such as +01:00")?.to_utc())
}
