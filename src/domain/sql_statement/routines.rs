//! Finds transaction control and procedure calls in SQL and PL/pgSQL source.

use std::borrow::Cow;

use super::lexer::{StringSyntax, is_any_keyword, list_tokens, unquote_string};

/// Tokens after which a PL/pgSQL statement can start.
const STATEMENT_PREFIXES: [&str; 5] = [";", "begin", "then", "else", "loop"];

/// Returns whether the PL/pgSQL source `body` has a COMMIT or ROLLBACK statement.
pub fn has_transaction_control(body: &str) -> bool {
    list_tokens(body, StringSyntax::Standard).windows(3).any(|tokens| {
        is_any_keyword(tokens[0], &STATEMENT_PREFIXES)
            && is_any_keyword(tokens[1], &["commit", "rollback"])
            && is_any_keyword(tokens[2], &[";", "and"])
    })
}

/// Returns the unqualified name in each CALL statement of `source`, including those directly in its DO blocks.
pub fn list_called_procedures(source: &str) -> Vec<String> {
    let do_arguments = list_leading_arguments(source, "do").into_iter().flatten();
    let bodies = do_arguments.filter_map(unquote_string).chain([source.into()]);
    let list_names = |body: Cow<'_, str>| -> Vec<String> {
        list_leading_arguments(&body, "call")
            .iter()
            .filter_map(|arguments| arguments.last().copied())
            .map(unquote_identifier)
            .collect()
    };
    bodies.flat_map(list_names).collect()
}

/// Returns, for each statement that starts with `keyword`, the following tokens up to a parenthesis or semicolon.
fn list_leading_arguments<'a>(source: &'a str, keyword: &str) -> Vec<Vec<&'a str>> {
    let tokens = list_tokens(source, StringSyntax::Standard);
    let is_start = |index: &usize| {
        tokens[*index].eq_ignore_ascii_case(keyword)
            && (*index == 0 || is_any_keyword(tokens[index - 1], &STATEMENT_PREFIXES))
    };
    // The longest sequence needed is `database.schema.name`.
    let read_arguments = |index: usize| {
        tokens[index + 1..].iter().copied().take(5).take_while(|token| !matches!(*token, "(" | ";")).collect()
    };
    (0..tokens.len()).filter(is_start).map(read_arguments).collect()
}

fn unquote_identifier(token: &str) -> String {
    match token.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
        Some(name) => name.replace("\"\"", "\""),
        None => token.to_ascii_lowercase(),
    }
}
