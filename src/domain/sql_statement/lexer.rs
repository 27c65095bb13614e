//! SQL tokens as PostgreSQL's scanner reads them under either value of `standard_conforming_strings`.

use std::borrow::Cow;
use std::ops::Range;

use squawk_lexer::{LiteralKind, TokenKind, tokenize};

/// How a backslash is read in a plain `'...'` literal.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StringSyntax {
    /// `standard_conforming_strings = on`: as an ordinary character.
    Standard,
    /// `standard_conforming_strings = off`: as an escape character.
    BackslashEscapes,
}

impl StringSyntax {
    /// Parses a value of `standard_conforming_strings`.
    pub fn from_setting(value: &str) -> StringSyntax {
        let is_off = ["off", "false", "no", "0"].iter().any(|off| value.eq_ignore_ascii_case(off));
        if is_off { StringSyntax::BackslashEscapes } else { StringSyntax::Standard }
    }
}

/// Yields every token except whitespace and comments.
pub fn scan_tokens(sql: &str, syntax: StringSyntax) -> impl Iterator<Item = (TokenKind, Range<usize>)> {
    let (mut lexer, mut end_offset, mut previous_kind) = (tokenize(sql), 0, None);
    std::iter::from_fn(move || {
        loop {
            let (start_offset, token) = (end_offset, lexer.next()?);
            end_offset += token.len as usize;
            let literal = match token.kind {
                TokenKind::Whitespace | TokenKind::LineComment | TokenKind::BlockComment { terminated: true } => {
                    continue;
                }
                TokenKind::Literal { kind, .. } => Some(kind),
                _ => None,
            };
            // A plain literal that follows a prefixed one continues it, and so is scanned by the same rules.
            let effective_kind = match (literal, previous_kind) {
                (
                    Some(LiteralKind::Str { .. }),
                    Some(LiteralKind::EscStr { .. } | LiteralKind::BitStr { .. } | LiteralKind::ByteStr { .. }),
                ) => previous_kind,
                _ => literal,
            };
            let has_escapes = match effective_kind {
                Some(LiteralKind::EscStr { .. }) => matches!(literal, Some(LiteralKind::Str { .. })),
                Some(LiteralKind::Str { .. } | LiteralKind::NationalStr { .. }) => syntax != StringSyntax::Standard,
                _ => false,
            };
            if has_escapes {
                let quote = start_offset + usize::from(!sql[start_offset..].starts_with('\''));
                end_offset = quote + measure_escaped_string(&sql[quote..]);
                lexer = tokenize(&sql[end_offset..]);
            }
            previous_kind = effective_kind;
            return Some((token.kind, start_offset..end_offset));
        }
    })
}

/// Returns the length of the literal at the start of `string`, in which a backslash escapes the next character.
fn measure_escaped_string(string: &str) -> usize {
    let (bytes, mut index) = (string.as_bytes(), 1);
    loop {
        match bytes.get(index..).unwrap_or_default() {
            [] => return bytes.len(),
            [b'\\', ..] | [b'\'', b'\'', ..] => index += 2,
            [b'\'', ..] => return index + 1,
            _ => index += 1,
        }
    }
}

/// Returns the text between the delimiters of a string literal, or `None` if `token` is not one. Backslash escapes
/// are not decoded.
pub fn unquote_string(token: &str) -> Option<Cow<'_, str>> {
    if let Some(rest) = token.strip_prefix('$') {
        let delimiter = &token[..rest.find('$')? + 2];
        return token[delimiter.len()..].strip_suffix(delimiter).map(Cow::from);
    }
    let content = token.strip_prefix(['e', 'E', 'n', 'N']).unwrap_or(token).strip_prefix('\'')?.strip_suffix('\'')?;
    Some(if content.contains("''") { content.replace("''", "'").into() } else { content.into() })
}

/// Returns the text of each token in `sql`.
pub fn list_tokens(sql: &str, syntax: StringSyntax) -> Vec<&str> {
    scan_tokens(sql, syntax).map(|(_, range)| &sql[range]).collect()
}

/// Returns whether `token` is one of `keywords`, ignoring case.
pub fn is_any_keyword(token: &str, keywords: &[&str]) -> bool {
    keywords.iter().any(|keyword| token.eq_ignore_ascii_case(keyword))
}
