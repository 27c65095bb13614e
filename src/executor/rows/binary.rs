//! Writes values from PostgreSQL's binary format as JSON.
//!
//! The binary format is requested for the types whose text depends on `datestyle`, `extra_float_digits` or
//! `bytea_output`. A job's settings then govern its own casts, and have no effect on its results.

use std::error::Error;
use std::fmt::Write;

use chrono::{DateTime, Datelike, Days, NaiveDate, Offset};
use chrono_tz::Tz;
use postgres_protocol::types;
use serde::Serialize;
use tokio_postgres::types::Type;

pub(super) type DecodeError = Box<dyn Error + Send + Sync>;

pub(super) const BINARY_TYPES: [Type; 6] =
    [Type::DATE, Type::TIMESTAMP, Type::TIMESTAMPTZ, Type::FLOAT4, Type::FLOAT8, Type::BYTEA];

const MICROS_PER_SECOND: i64 = 1_000_000;
const SECONDS_PER_DAY: i64 = 86_400;
/// The Gregorian calendar repeats every 400 years.
const DAYS_PER_400_YEARS: i64 = 146_097;
/// PostgreSQL's epoch, which also starts a 400-year cycle.
const EPOCH: NaiveDate = NaiveDate::from_ymd_opt(2000, 1, 1).unwrap();
const EPOCH_UNIX_SECONDS: i64 = 946_684_800;

/// The time zone in which a `timestamptz` is written. The zone determines the UTC offset, and never the instant.
#[derive(Debug, Clone, Copy)]
pub enum TimeZone {
    Named(Tz),
    /// Seconds east of UTC.
    Fixed(i32),
}

impl TimeZone {
    /// Parses a value of the `timezone` setting. Anything but an IANA name or a fixed POSIX offset gives UTC.
    pub fn from_setting(value: &str) -> TimeZone {
        value.parse().map_or_else(|_| TimeZone::Fixed(parse_posix_offset(value).unwrap_or(0)), TimeZone::Named)
    }

    fn get_offset_seconds(self, unix_seconds: i64) -> i32 {
        let offset_seconds = match self {
            TimeZone::Fixed(seconds) => seconds,
            TimeZone::Named(zone) => DateTime::from_timestamp(unix_seconds, 0)
                .map_or(0, |instant| instant.with_timezone(&zone).offset().fix().local_minus_utc()),
        };
        // ISO 8601 has no offsets with seconds, which local mean times have, nor any of a day or more.
        if offset_seconds % 60 == 0 && i64::from(offset_seconds).abs() < SECONDS_PER_DAY { offset_seconds } else { 0 }
    }
}

/// Parses `UTC+3` or `<+05:30>-05:30`. POSIX offsets are positive west of Greenwich.
fn parse_posix_offset(value: &str) -> Option<i32> {
    let offset = value.rsplit('>').next()?.trim_start_matches(char::is_alphabetic);
    let unsigned_offset = offset.trim_start_matches(['+', '-']);
    let (hours, minutes) = unsigned_offset.split_once(':').unwrap_or((unsigned_offset, "0"));
    let seconds = i32::from(hours.parse::<u8>().ok()?) * 3_600 + i32::from(minutes.parse::<u8>().ok()?) * 60;
    Some(if offset.starts_with('-') { seconds } else { -seconds })
}

/// `value_type` is one of [`BINARY_TYPES`].
pub(super) fn write_scalar(
    json: &mut String,
    bytes: &[u8],
    value_type: &Type,
    time_zone: TimeZone,
) -> Result<(), DecodeError> {
    match *value_type {
        Type::FLOAT4 => return write_float(json, types::float4_from_sql(bytes)?),
        Type::FLOAT8 => return write_float(json, types::float8_from_sql(bytes)?),
        _ => json.push('"'),
    }
    match *value_type {
        Type::BYTEA => {
            json.push_str(r"\\x");
            let nibbles = bytes.iter().flat_map(|byte| [byte >> 4, byte & 0xf]);
            json.extend(nibbles.filter_map(|nibble| char::from_digit(nibble.into(), 16)));
        }
        Type::DATE => match types::date_from_sql(bytes)? {
            i32::MAX => json.push_str("infinity"),
            i32::MIN => json.push_str("-infinity"),
            days => write_date(json, days.into())?,
        },
        _ => match types::timestamp_from_sql(bytes)? {
            i64::MAX => json.push_str("infinity"),
            i64::MIN => json.push_str("-infinity"),
            micros => write_timestamp(json, micros, (*value_type == Type::TIMESTAMPTZ).then_some(time_zone))?,
        },
    }
    json.push('"');
    Ok(())
}

/// Writes the shortest decimal that parses to `value`.
fn write_float(json: &mut String, value: impl Serialize + Into<f64> + Copy) -> Result<(), DecodeError> {
    let (double, text) = (value.into(), serde_json::to_string(&value)?);
    match text.strip_suffix(".0") {
        _ if double.is_nan() => json.push_str("\"NaN\""),
        _ if double.is_infinite() => json.push_str(if double > 0.0 { "\"Infinity\"" } else { "\"-Infinity\"" }),
        // Without an exponent, a script would read an integer above 2^53 as a BigInt.
        Some(integer) if double.abs() >= 1e15 => write!(json, "{integer}e0")?,
        Some(integer) => json.push_str(integer),
        None => json.push_str(&text),
    }
    Ok(())
}

/// `days` counts from [`EPOCH`]. Years outside 0 to 9999 get ECMAScript's expanded form.
fn write_date(json: &mut String, days: i64) -> std::fmt::Result {
    // chrono's range is narrower than PostgreSQL's.
    let date = EPOCH + Days::new(days.rem_euclid(DAYS_PER_400_YEARS).unsigned_abs());
    match i64::from(date.year()) + 400 * days.div_euclid(DAYS_PER_400_YEARS) {
        year @ 0..=9_999 => write!(json, "{year:04}")?,
        year => write!(json, "{year:+07}")?,
    }
    write!(json, "-{:02}-{:02}", date.month(), date.day())
}

/// `micros` counts from [`EPOCH`].
fn write_timestamp(json: &mut String, micros: i64, time_zone: Option<TimeZone>) -> std::fmt::Result {
    let utc_seconds = micros.div_euclid(MICROS_PER_SECOND);
    let offset_seconds = time_zone.map(|zone| zone.get_offset_seconds(utc_seconds + EPOCH_UNIX_SECONDS));
    let local_seconds = utc_seconds + i64::from(offset_seconds.unwrap_or(0));
    write_date(json, local_seconds.div_euclid(SECONDS_PER_DAY))?;
    let second_of_day = local_seconds.rem_euclid(SECONDS_PER_DAY);
    write!(json, "T{:02}:{:02}:{:02}", second_of_day / 3_600, second_of_day / 60 % 60, second_of_day % 60)?;
    if let fraction @ 1.. = micros.rem_euclid(MICROS_PER_SECOND) {
        json.push_str(format!(".{fraction:06}").trim_end_matches('0'));
    }
    let Some(offset_seconds) = offset_seconds else { return Ok(()) };
    let (sign, minutes) = (if offset_seconds < 0 { '-' } else { '+' }, offset_seconds.abs() / 60);
    write!(json, "{sign}{:02}:{:02}", minutes / 60, minutes % 60)
}
