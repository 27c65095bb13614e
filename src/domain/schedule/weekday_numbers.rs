//! Weekday numbers in a six- or seven-field expression. Quartz numbers Sunday 1; Spring and crontab number Monday 1.
//!
//! With a `?`, the numbers are read as in Quartz and produce a notice. Without one, they are rejected.

use super::field::{CRONTAB_WEEKDAY, FieldDefinition, QUARTZ_WEEKDAY, WEEKDAY_NAMES, parse_number};

const DAY_OF_MONTH_INDEX: usize = 3;
const WEEKDAY_INDEX: usize = 5;

/// Returns the notice for the `fields` of a valid expression. `sql/internal/scheduling/notices.sql` produces the same
/// text.
pub(super) fn build_notice(fields: &[String]) -> Option<String> {
    let weekday = fields.get(WEEKDAY_INDEX).filter(|_| fields[DAY_OF_MONTH_INDEX] == "?")?;
    let quartz_weekdays = replace_numbers(weekday, &QUARTZ_WEEKDAY).ok().filter(|named| named != weekday)?;
    let crontab_weekdays = replace_numbers(weekday, &CRONTAB_WEEKDAY).ok()?;
    Some(format!(
        "the day-of-week field \"{weekday}\" means {quartz_weekdays}, as Quartz numbers Sunday 1; \
         write {} to keep that, or {} if Monday is 1, as in Spring and crontab",
        format_interval(fields, &quartz_weekdays),
        format_interval(fields, &crontab_weekdays),
    ))
}

/// Rejects weekday numbers in an expression without a `?`, where nothing indicates that they use Quartz's numbering.
pub(super) fn reject_numbered_weekdays(weekday: &str, fields: &[&str]) -> Result<(), String> {
    let format_with_names =
        |numbering| replace_numbers(weekday, numbering).map(|named| format_interval(fields, &named));
    let crontab = format_with_names(&CRONTAB_WEEKDAY)?;
    let suggestion = match format_with_names(&QUARTZ_WEEKDAY) {
        Ok(quartz) if quartz == crontab => return Ok(()),
        Ok(quartz) => format!("{crontab} if Monday is 1, or {quartz} if Sunday is 1"),
        Err(_) => crontab,
    };
    Err(format!("cron dialects disagree on the numbers in the day-of-week field; write {suggestion}"))
}

/// Formats `fields` as a quoted interval, with `?` as the day of month and `weekday` as the day of week.
fn format_interval(fields: &[impl AsRef<str>], weekday: &str) -> String {
    let mut fields: Vec<&str> = fields.iter().map(AsRef::as_ref).collect();
    (fields[DAY_OF_MONTH_INDEX], fields[WEEKDAY_INDEX]) = ("?", weekday);
    format!("\"cron:{}\"", fields.join(" "))
}

/// Replaces each weekday number with its name in `numbering`, so that the field selects the same days in Quartz.
fn replace_numbers(weekday: &str, numbering: &FieldDefinition) -> Result<String, String> {
    let is_monday_first = numbering.parse_value("0").is_ok();
    let get_name = |text: &str| -> Result<String, String> {
        if parse_number(text).is_none() {
            return Ok(text.to_owned());
        }
        Ok(WEEKDAY_NAMES[numbering.parse_bit_set(text)?.trailing_zeros() as usize - 1][..3].to_owned())
    };
    let replace_item = |item: &str| -> Result<String, String> {
        // A number after `/` or `#` is not a weekday.
        let (range, suffix) = item.split_at(item.find(['/', '#', 'L']).unwrap_or(item.len()));
        let (first, last) = match range.split_once('-') {
            Some(bounds) => bounds,
            // Where Monday is 1, a step with no end value continues to 7, which is Sunday.
            None if is_monday_first && suffix.starts_with('/') && parse_number(range).is_some() => (range, "7"),
            None => return Ok(get_name(range)? + suffix),
        };
        // SUN-SUN would select only Sunday.
        let last =
            if is_monday_first && (parse_number(first), parse_number(last)) == (Some(0), Some(7)) { "6" } else { last };
        Ok(format!("{}-{}{suffix}", get_name(first)?, get_name(last)?))
    };
    Ok(weekday.split(',').map(replace_item).collect::<Result<Vec<_>, _>>()?.join(","))
}
