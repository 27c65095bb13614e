//! Formats values for display in error messages, on the command line and in the web UI.

use indexmap::IndexMap;
use serde_json::value::RawValue;

pub fn format_millis(millis: f64) -> String {
    let seconds = (millis / 1_000.0) as u64;
    match seconds {
        0 if millis < 10.0 => format!("{millis:.1}ms"),
        0 => format!("{millis:.0}ms"),
        1..60 => format!("{:.1}s", millis / 1_000.0),
        60..3_600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        _ => format!("{}h{:02}m", seconds / 3_600, seconds / 60 % 60),
    }
}

/// Formats `count` with `noun`, which is pluralized unless `count` is 1.
pub fn format_count(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Returns the `line:column` of the character that follows `preceding_text`. Columns count characters, as in editors.
pub fn format_source_location(preceding_text: &str) -> String {
    let line = preceding_text.rsplit_once('\n').map_or(preceding_text, |(_, line)| line);
    format!("{}:{}", preceding_text.matches('\n').count() + 1, line.chars().count() + 1)
}

/// Returns the column names and rows of a JSON array whose objects all have the same keys. Numbers keep all their
/// digits.
pub fn parse_json_table(json: &str) -> Option<(Vec<String>, Vec<Vec<String>>)> {
    let rows: Vec<IndexMap<String, &RawValue>> = serde_json::from_str(json).ok()?;
    let first_row =
        rows.first().filter(|first| !first.is_empty() && rows.iter().all(|row| row.keys().eq(first.keys())))?;
    let format_cell = |value: &&RawValue| serde_json::from_str(value.get()).unwrap_or_else(|_| value.get().to_owned());
    Some((
        first_row.keys().cloned().collect(),
        rows.iter().map(|row| row.values().map(format_cell).collect()).collect(),
    ))
}
