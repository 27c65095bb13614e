//! Writing to standard output and standard error. User-supplied text is escaped here, which prevents terminal escape
//! injection.
//!
//! Results go to standard output, and diagnostics to standard error. A write to a closed pipe never panics.

use std::borrow::Cow;
use std::io::{self, Write};

use chrono::{DateTime, Local, Utc};
use console::{Style, style};
use serde::Serialize;

pub use crate::domain::display::{format_count, format_millis};

const TIME_FORMAT: &str = "%F %T%:z";

/// Whether `c` is a control character, a bidirectional formatting character, or a line or paragraph separator.
fn is_unsafe(c: char) -> bool {
    c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{2028}' | '\u{2029}')
}

fn escape_unsafe<'a>(text: &'a str, allowed: &[char], escape_char: impl Fn(char) -> String) -> Cow<'a, str> {
    let needs_escape = |c: char| is_unsafe(c) && !allowed.contains(&c);
    if !text.contains(needs_escape) {
        return text.into();
    }
    let mut output = String::with_capacity(text.len() + 16);
    text.chars().for_each(|c| if needs_escape(c) { output.push_str(&escape_char(c)) } else { output.push(c) });
    output.into()
}

/// Escapes all unsafe characters in `text`, including newlines.
pub fn escape_line(text: &str) -> Cow<'_, str> {
    escape_unsafe(text, &[], |c| c.escape_default().to_string())
}

/// Escapes the unsafe characters in `text`, except for newlines and tabs.
pub fn escape_multiline(text: &str) -> Cow<'_, str> {
    escape_unsafe(text, &['\n', '\t'], |c| c.escape_default().to_string())
}

/// Escapes `text` and indents each line after the first by `indent` spaces, so that none can be mistaken for pgjobd's
/// own output.
pub fn indent_continuation(text: &str, indent: usize) -> String {
    escape_multiline(text.trim_end()).replace('\n', &format!("\n{:indent$}", ""))
}

/// Returns equivalent JSON on one line, with unsafe characters escaped. Outside JSON strings, only whitespace can be
/// unsafe.
pub fn escape_json(json: &str) -> String {
    escape_unsafe(
        json,
        &[],
        |c| if matches!(c, '\n' | '\r' | '\t') { " ".into() } else { format!("\\u{:04x}", c as u32) },
    )
    .into()
}

pub fn write_json(out: &mut impl Write, value: &impl Serialize) -> io::Result<()> {
    writeln!(out, "{}", escape_json(&serde_json::to_string(value)?))
}

pub fn print_json(value: &impl Serialize) -> io::Result<()> {
    write_json(&mut io::stdout().lock(), value)
}

pub fn print_stdout(text: &str) -> io::Result<()> {
    writeln!(io::stdout().lock(), "{}", escape_multiline(text))
}

/// Escapes `text` and prints it to standard error.
pub fn print_stderr(text: &str) {
    print_stderr_styled(&escape_multiline(text));
}

/// Prints `text`, which must already be escaped, to standard error.
pub fn print_stderr_styled(text: &str) {
    let _ = io::stderr().write_all(format!("{text}\n").as_bytes());
}

/// Whether `error` means that the reading process, such as `head`, has closed the pipe.
pub fn is_broken_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

/// Maps a broken pipe to success, for commands whose exit code reports an outcome other than the write's.
pub fn ignore_broken_pipe(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == io::ErrorKind::BrokenPipe { Ok(()) } else { Err(error) })
}

/// Returns the style for a run state, a log level or a finding's status.
pub fn get_style(label: &str) -> Style {
    match label {
        "succeeded" | "ok" => Style::new().green(),
        "failed" | "error" | "fault" => Style::new().red(),
        "canceled" | "skipped" | "warn" => Style::new().yellow(),
        "running" => Style::new().cyan(),
        "trace" | "debug" | "disabled" => Style::new().dim(),
        _ => Style::new(),
    }
}

pub fn format_log_line(at: DateTime<Utc>, level: &str, message: &str, on_stderr: bool) -> String {
    const INDENT: usize = "09:30:02.114+01:00 level ".len();
    let (at, level) = (style(at.with_timezone(&Local).format("%T%.3f%:z")).dim(), get_style(level).apply_to(level));
    let (at, level) = if on_stderr { (at.for_stderr(), level.for_stderr()) } else { (at, level) };
    format!("{at} {level:5} {}", indent_continuation(message, INDENT))
}

/// Quotes `word` as one argument of a shell command.
pub fn quote_shell_word(word: &str) -> String {
    shlex::try_quote(word).map_or_else(|_| word.to_owned(), String::from)
}

/// Formats `at` in the local time zone, with its UTC offset.
pub fn format_time(at: DateTime<Utc>) -> String {
    at.with_timezone(&Local).format(TIME_FORMAT).to_string()
}

/// Whether `text` is an output of [`format_time`].
pub fn is_time(text: &str) -> bool {
    DateTime::parse_from_str(text, TIME_FORMAT).is_ok()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn escaping_removes_control_characters_and_preserves_json_value(text in "[\\x00-\\xa0\u{202e}\u{2066}é]{0,30}") {
            prop_assert!(!escape_line(&text).contains(is_unsafe));
            prop_assert!(!escape_multiline(&text).replace(['\n', '\t'], "").contains(is_unsafe));
            let json = escape_json(&serde_json::to_string_pretty(&[&text]).unwrap());
            prop_assert!(!json.contains(is_unsafe));
            prop_assert_eq!(serde_json::from_str::<Vec<String>>(&json).unwrap(), [text]);
        }
    }
}
