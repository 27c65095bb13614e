//! Explains the JSON syntax errors that are common in hand-written or pasted modules.

pub const MARKDOWN_FENCE_ERROR: &str = "found a Markdown code fence; keep only the lines between the fences";

const CODE_FENCES: [&str; 2] = ["```", "~~~"];

/// The byte offset of the code fence that `text` starts with, if any.
pub fn find_opening_fence(text: &str) -> Option<usize> {
    let trimmed = text.trim_start();
    CODE_FENCES.iter().any(|fence| trimmed.starts_with(fence)).then_some(text.len() - trimmed.len())
}

/// Returns the byte offset in `json` and the cause of `error`.
pub(super) fn explain_error(json: &str, error: &serde_json::Error) -> (usize, String) {
    // No line of valid JSON starts with a fence. Prose before the fence causes an earlier, misleading error.
    let mut line_offset = 0;
    for line in json.split_inclusive('\n') {
        if let Some(indent) = find_opening_fence(line) {
            return (line_offset + indent, MARKDOWN_FENCE_ERROR.to_owned());
        }
        line_offset += line.len();
    }

    let line_start: usize = json.split_inclusive('\n').take(error.line() - 1).map(str::len).sum();
    let offset = json.floor_char_boundary((line_start + error.column()).saturating_sub(1));
    let (before, rest) = json.split_at(offset);
    let message = error.to_string();
    let message = message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause);
    let word = rest.split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap_or_default();
    let cause = match rest.chars().next() {
        _ if error.is_eof() => "unexpected end of file; close every string, object and array".into(),
        _ if message.starts_with("control character") => {
            r"a string contains a line break or a control character; write \n or \t, or close the string".into()
        }
        _ if message == "invalid escape" => r"invalid escape; write a backslash as \\".into(),
        Some('}' | ']') if before.trim_end().ends_with(',') => "remove the comma before this bracket".into(),
        Some('/' | '#') => "JSON has no comments; remove this one".into(),
        _ if rest.starts_with("<<<<<<<") => "found a merge conflict marker; resolve the conflict".into(),
        Some(quote @ ('\'' | '`' | '‘' | '’' | '“' | '”' | '„')) => {
            format!("found {quote} as a quotation mark; use \"")
        }
        Some(space) if !space.is_ascii() && (space.is_whitespace() || matches!(space, '\u{200b}' | '\u{feff}')) => {
            format!("found the invisible character U+{:04X}; remove it", u32::from(space))
        }
        Some(_) if !word.is_empty() && message == "key must be a string" => {
            format!("the key {word:.40} needs double quotes")
        }
        Some(_) if !word.is_empty() && message == "expected value" => {
            format!("{word:.40} is not a JSON value; write a number, true, false, null or a string in double quotes")
        }
        _ => message.into(),
    };
    (offset, cause)
}
