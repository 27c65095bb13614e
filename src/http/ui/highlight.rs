//! Tokenizes SQL, JavaScript and JSON for syntax highlighting. For any input, the concatenated tokens equal the input.

use squawk_lexer::TokenKind;

/// A CSS class ("" for plain text) and the token's text.
pub type HighlightToken<'a> = (&'static str, &'a str);

const SQL_KEYWORDS: &str = "all alter analyze and any array as asc begin between by call case cast commit concurrently conflict \
    create cross declare default delete desc distinct do drop else elsif end except exception exists false filter for from \
    full function grant group having if ilike in index inner insert intersect interval into is join lateral left like limit \
    lock loop materialized merge not nothing null offset on only or order outer over partition perform raise recursive \
    refresh reindex return returning right rollback select set table then true truncate union update using vacuum values \
    view when where while with";

const SCRIPT_KEYWORDS: &str = "async await break case catch class const continue default delete do else export extends false \
    finally for function if import in instanceof let new null of return switch this throw true try typeof undefined var void while yield";

pub fn tokenize_sql(text: &str) -> Vec<HighlightToken<'_>> {
    let keywords: std::collections::HashSet<&str> = SQL_KEYWORDS.split(' ').collect();
    let mut remaining_text = text;
    let classify_token = |token: squawk_lexer::Token| {
        let lexeme;
        (lexeme, remaining_text) = remaining_text.split_at(token.len as usize);
        let class = match token.kind {
            TokenKind::LineComment | TokenKind::BlockComment { .. } => "comment",
            TokenKind::Literal { .. } if lexeme.starts_with(|c: char| c.is_ascii_digit() || c == '.') => "figure",
            TokenKind::Literal { .. } => "string",
            TokenKind::Ident if keywords.contains(lexeme.to_ascii_lowercase().as_str()) => "keyword",
            _ => "",
        };
        (class, lexeme)
    };
    squawk_lexer::tokenize(text).map(classify_token).collect()
}

/// Tokenizes JavaScript or JSON. Regular expression literals are not distinguished from division, so a quote inside one
/// highlights the rest of its line as a string.
pub fn tokenize_script(mut text: &str) -> Vec<HighlightToken<'_>> {
    let mut tokens = Vec::new();
    while let Some(first_char) = text.chars().next() {
        let is_identifier_char = |c: char| c.is_alphanumeric() || matches!(c, '_' | '$');
        let find_end = |is_delimiter: &dyn Fn(char) -> bool| text.find(is_delimiter).unwrap_or(text.len());
        let (class, length) = match first_char {
            '/' if text.starts_with("//") => ("comment", find_end(&|c| c == '\n')),
            '/' if text.starts_with("/*") => ("comment", text[2..].find("*/").map_or(text.len(), |end| end + 4)),
            '"' | '\'' | '`' => ("string", measure_string_literal(text, first_char)),
            '0'..='9' => ("figure", find_end(&|c| !is_identifier_char(c) && c != '.')),
            _ if is_identifier_char(first_char) => {
                let word = &text[..find_end(&|c| !is_identifier_char(c))];
                (if SCRIPT_KEYWORDS.split(' ').any(|keyword| keyword == word) { "keyword" } else { "" }, word.len())
            }
            _ => ("", first_char.len_utf8()),
        };
        tokens.push((class, &text[..length]));
        text = &text[length..];
    }
    tokens
}

fn measure_string_literal(text: &str, quote: char) -> usize {
    let mut remaining_chars = text.char_indices().skip(1);
    while let Some((offset, c)) = remaining_chars.next() {
        match c {
            '\\' => drop(remaining_chars.next()),
            '\n' if quote != '`' => return offset,
            _ if c == quote => return offset + 1,
            _ => {}
        }
    }
    text.len()
}

/// Pretty-prints `json` with one value per line. Operates on tokens, so numbers keep their precision.
pub fn indent_json(json: &str) -> String {
    const MAX_INDENT_DEPTH: usize = 20;
    let mut tokens = tokenize_script(json)
        .into_iter()
        .map(|(_, lexeme)| lexeme)
        .filter(|lexeme| !lexeme.trim().is_empty())
        .peekable();
    let (mut output, mut depth) = (String::new(), 0usize);
    let format_line_break = |depth: usize| format!("\n{}", "  ".repeat(depth.min(MAX_INDENT_DEPTH)));
    while let Some(lexeme) = tokens.next() {
        if matches!(lexeme, "}" | "]") {
            depth = depth.saturating_sub(1);
            output += &format_line_break(depth);
        }
        output += lexeme;
        match lexeme {
            "{" | "[" => match tokens.next_if(|next| matches!(*next, "}" | "]")) {
                Some(closing) => output += closing,
                None => {
                    depth += 1;
                    output += &format_line_break(depth);
                }
            },
            "," => output += &format_line_break(depth),
            ":" => output += " ",
            _ => {}
        }
    }
    output
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::Value;

    use super::*;

    fn generate_json_values() -> impl Strategy<Value = Value> {
        let string_pattern = r#"[a"\\{}\[\],:/* é\n]{0,6}"#;
        let leaf =
            prop_oneof![Just(Value::Null), any::<i64>().prop_map(Value::from), string_pattern.prop_map(Value::from)];
        leaf.prop_recursive(4, 30, 4, move |inner| {
            let fields = prop::collection::vec((string_pattern, inner.clone()), 0..4).prop_map(Value::from_iter);
            prop_oneof![prop::collection::vec(inner, 0..4).prop_map(Value::from), fields]
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(8), ..ProptestConfig::default() })]

        #[test]
        fn concatenated_tokens_equal_input(text in r#"([-/*'"`\\$e1. \n\ré😀]|select|function){0,30}"#) {
            for tokens in [tokenize_sql(&text), tokenize_script(&text)] {
                prop_assert_eq!(tokens.iter().map(|(_, lexeme)| *lexeme).collect::<String>(), text.as_str());
            }
        }

        #[test]
        fn indent_json_matches_serde_pretty_printer(value in generate_json_values()) {
            prop_assert_eq!(indent_json(&value.to_string()), format!("{value:#}"));
        }
    }
}
