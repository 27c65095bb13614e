//! Suggests a valid interval for a phrase that `every` does not accept, such as `every week` or `every monday at 6pm`.

use chrono::{NaiveTime, Timelike, Weekday};

/// Returns the interval equivalent to `count` and `words`, which are the text after `every`, in lower case.
pub(super) fn suggest_interval(count: &str, words: &str) -> Option<String> {
    let words: Vec<&str> = words.split_whitespace().filter(|word| *word != "at").collect();
    let (period, time) = words.split_first()?;
    let period = period.strip_suffix('s').unwrap_or(period);
    let count: u16 = if count.is_empty() { 1 } else { count.parse().ok()? };
    if count != 1 {
        return (period == "week" && time.is_empty() && count > 0)
            .then(|| format!("every {} days", 7 * u32::from(count)));
    }
    let day_fields = match period {
        "day" | "night" => "* * *".into(),
        "weekday" => "* * MON-FRI".into(),
        "week" => "* * MON".into(),
        "month" => "1 * *".into(),
        "year" => "1 1 *".into(),
        day => format!("* * {}", day.parse::<Weekday>().ok()?).to_uppercase(),
    };
    let time = parse_time_of_day(&time.concat())?;
    Some(format!("cron:{} {} {day_fields}", time.minute(), time.hour()))
}

fn parse_time_of_day(text: &str) -> Option<NaiveTime> {
    let (digits, meridiem) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let minutes = if digits.contains(':') { "" } else { ":00" };
    match (digits, meridiem) {
        ("", "" | "midnight") => Some(NaiveTime::MIN),
        ("", "noon") => NaiveTime::from_hms_opt(12, 0, 0),
        _ => NaiveTime::parse_from_str(
            &[digits, minutes, meridiem].concat(),
            if meridiem.is_empty() { "%R" } else { "%I:%M%P" },
        )
        .ok(),
    }
}
