//! Parses sizes and durations from user input.

use std::time::Duration;

/// Parses a size such as `512kB` or `4 MB` into bytes. Units are powers of 1,024, as in postgresql.conf.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let text = text.trim().to_ascii_lowercase();
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let unit_exponent = ["", "k", "m", "g"]
        .iter()
        .position(|prefix| ["", "b", "ib"].iter().any(|suffix| unit.trim() == format!("{prefix}{suffix}")));
    let bytes = number
        .parse::<u64>()
        .ok()
        .zip(unit_exponent)
        .and_then(|(number, unit_exponent)| number.checked_mul(1 << (10 * unit_exponent)));
    bytes
        .filter(|bytes| (1 << 10..=1 << 40).contains(bytes))
        .ok_or("write a size of at least 1kB, such as 512kB or 4MB".into())
}

pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let parsed_duration =
        humantime::parse_duration(text.trim()).map_err(|error| format!("{error}; write for example 25s or 30days"))?;
    Some(parsed_duration)
        .filter(|duration| duration.as_secs() < 1_000 * 365 * 86_400)
        .ok_or_else(|| format!("duration {text:?} must be less than 1000 years"))
}

pub fn parse_duration_of_at_least_one_second(text: &str) -> Result<Duration, String> {
    Some(parse_duration(text)?)
        .filter(|parsed| parsed.as_secs() >= 1)
        .ok_or_else(|| format!("duration {text:?} must be at least 1s"))
}
