//! Renders source code and JSON values. Large inputs are truncated.

use std::ops::RangeInclusive;

use maud::{Markup, html};

use super::components::{format_number, truncate_chars};
use super::highlight::{self, HighlightToken};
use crate::client::Json;
use crate::client::jobs::TextVersion;
use crate::domain::display;

const MAX_DISPLAY_BYTES: usize = 100_000;
const MAX_DISPLAY_ROWS: usize = 100;
/// The number of lines shown before and after the line of an error.
const CONTEXT_LINE_COUNT: usize = 5;

/// Returns the first `MAX_DISPLAY_BYTES` of `text`, and a notice if the rest was omitted.
fn truncate_for_display(text: &str) -> (&str, Markup) {
    let visible_text = &text[..text.floor_char_boundary(MAX_DISPLAY_BYTES)];
    let omitted_bytes = (text.len() - visible_text.len()) as i64;
    (
        visible_text,
        html! { @if omitted_bytes > 0 { p.more { (format_number(omitted_bytes)) " more bytes are not shown." } } },
    )
}

fn render_tokens(line_tokens: &[HighlightToken]) -> Markup {
    html! { @for (class, lexeme) in line_tokens { @if class.is_empty() { (lexeme) } @else { span class=(class) { (lexeme) } } } }
}

/// Renders the lines of `text` in `line_range`. Line numbers are 1-based.
fn render_listing(language: &str, text: &str, line_range: RangeInclusive<usize>, marked_line: Option<usize>) -> Markup {
    let end_offset = text.match_indices('\n').nth(line_range.end() - 1).map_or(text.len(), |(offset, _)| offset);
    let text = text[..end_offset].trim_start_matches('\u{feff}').trim_end();
    let (mut lines, mut line, mut line_bytes) = (vec![Vec::new()], 1, 0);
    for (class, lexeme) in
        if language == "sql" { highlight::tokenize_sql(text) } else { highlight::tokenize_script(text) }
    {
        for (fragment_index, fragment) in lexeme.split('\n').enumerate() {
            if fragment_index > 0 {
                (line, line_bytes) = (line + 1, 0);
                lines.extend((line > *line_range.start()).then(Vec::new));
            }
            if let Some(current_line) =
                lines.last_mut().filter(|_| line_range.contains(&line) && line_bytes < MAX_DISPLAY_BYTES)
            {
                current_line.push((class, truncate_for_display(fragment.trim_end_matches('\r')).0));
                line_bytes += fragment.len();
            }
        }
    }
    html! {
        pre.code.listing tabindex="0" {
            @for (line_tokens, line) in lines.iter().zip(line_range) {
                span.line.marked[marked_line == Some(line)] data-line=(line) { (render_tokens(line_tokens)) "\n" }
            }
        }
    }
}

pub fn render_source(language: &str, text: &str) -> Markup {
    let (visible_text, truncation_notice) = truncate_for_display(text);
    html! { (render_listing(language, visible_text, 1..=MAX_DISPLAY_BYTES, None)) (truncation_notice) }
}

/// Renders the lines around the first `name:line:column` location in `error` that refers to `source`.
pub fn render_error_context(source: &TextVersion, error: &str) -> Option<Markup> {
    let find_error_line = |name: &Option<String>| {
        let prefix = format!("{}:", name.as_deref().unwrap_or("text"));
        let is_location_start =
            |offset: usize| offset == 0 || error[..offset].ends_with('(') || error[..offset].ends_with(" at ");
        let parse_line_number = |offset: usize| error[offset + prefix.len()..].split_once(':')?.0.parse::<usize>().ok();
        error
            .match_indices(&prefix)
            .find_map(|(offset, _)| parse_line_number(offset).filter(|_| is_location_start(offset)))
    };
    let line = source
        .names
        .iter()
        .find_map(find_error_line)
        .filter(|line| (1..=source.text.lines().count()).contains(line))?;
    Some(render_listing(
        &source.r#type,
        &source.text,
        line.saturating_sub(CONTEXT_LINE_COUNT).max(1)..=line + CONTEXT_LINE_COUNT,
        Some(line),
    ))
}

pub fn render_json(json: &Json) -> Markup {
    let (visible_text, truncation_notice) = truncate_for_display(json.as_str());
    html! { pre.code tabindex="0" { (render_tokens(&highlight::tokenize_script(&highlight::indent_json(visible_text)))) } (truncation_notice) }
}

/// Renders an array of rows as a table, and any other value as JSON.
pub fn render_result(result: &Json) -> Markup {
    let Some((columns, rows)) =
        display::parse_json_table(result.as_str()).filter(|(columns, _)| columns.len() <= MAX_DISPLAY_ROWS)
    else {
        return render_json(result);
    };
    html! {
        div.scroll.rows tabindex="0" {
            table {
                thead { tr { @for column in &columns { th scope="col" { (column) } } } }
                tbody { @for row in rows.iter().take(MAX_DISPLAY_ROWS) { tr { @for cell in row { td { (truncate_chars(cell, 2_000)) } } } } }
            }
        }
        @if rows.len() > MAX_DISPLAY_ROWS { p.more { (format_number((rows.len() - MAX_DISPLAY_ROWS) as i64)) " more rows are in the run's JSON." } }
    }
}

/// Formats a JSON object on one line, such as `region=north year=2027`.
pub fn format_inline(json: &Json) -> String {
    let pairs = display::parse_json_table(&format!("[{json}]")).map(|(names, rows)| {
        names.iter().zip(&rows[0]).map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join(" ")
    });
    truncate_chars(pairs.as_deref().unwrap_or(if json.as_str() == "{}" { "" } else { json.as_str() }), 120)
}
