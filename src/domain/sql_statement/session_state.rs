//! Recognizes SQL that creates session state which neither RESET ALL nor DISCARD ALL removes.

use std::borrow::Cow;

use super::lexer::{StringSyntax, is_any_keyword, scan_tokens, unquote_string};

/// How many levels of string literals are searched as source code: a routine's body, its EXECUTE, and one more.
const MAX_NESTING_DEPTH: usize = 3;
/// How many tokens `starts_with_persistent_change` examines.
const MAX_PATTERN_TOKENS: usize = 4;

/// Returns whether `sql`, or source code in one of its string literals, may do one of the following:
///
/// - define a custom setting, which from then on reads as `''` instead of NULL;
/// - open a dblink connection;
/// - load a library;
/// - execute code in a language that has global variables.
pub fn may_leave_session_state(sql: &str, syntax: StringSyntax) -> bool {
    search_source(sql, syntax, 0)
}

/// Returns whether `sql` names `temp_buffers`, which a session cannot change once it has used a temporary table.
pub fn mentions_temp_buffers(sql: &str) -> bool {
    const NAME: &[u8] = b"temp_buffers";
    memchr::memchr_iter(b'_', sql.as_bytes()).any(|index| {
        let candidate = index.checked_sub("temp".len()).and_then(|start| sql.as_bytes().get(start..start + NAME.len()));
        candidate.is_some_and(|candidate| candidate.eq_ignore_ascii_case(NAME))
    })
}

fn search_source(sql: &str, syntax: StringSyntax, depth: usize) -> bool {
    let mut tokens = scan_tokens(sql, syntax).map(|(_, range)| &sql[range]);
    let mut window: Vec<&str> = tokens.by_ref().take(MAX_PATTERN_TOKENS).collect();
    while !window.is_empty() {
        let search_nested =
            |source: Cow<'_, str>| depth < MAX_NESTING_DEPTH && search_source(&source, syntax, depth + 1);
        if starts_with_persistent_change(&window) || unquote_string(window.remove(0)).is_some_and(search_nested) {
            return true;
        }
        window.extend(tokens.next());
    }
    false
}

fn starts_with_persistent_change(tokens: &[&str]) -> bool {
    let is_first = |keywords: &[&str]| is_any_keyword(tokens[0], keywords);
    match &tokens[1..] {
        ["(", name, ",", ..] if is_first(&["set_config"]) => unquote_string(name).is_none_or(|name| name.contains('.')),
        ["(", ..] => is_first(&["set_config", "dblink_connect", "dblink_connect_u"]),
        [scope, rest @ ..] if is_first(&["set"]) && is_any_keyword(scope, &["local", "session"]) => {
            is_custom_name(rest)
        }
        rest if is_first(&["set", "reset"]) => is_custom_name(rest),
        [library, ..] if is_first(&["load"]) => unquote_string(library).is_some(),
        [name, ..] if is_first(&["language"]) => {
            let name = name.trim_matches(['\'', '"']).to_ascii_lowercase();
            ["plperl", "plpython", "pltcl", "plv8", "pllua"].iter().any(|language| name.starts_with(language))
        }
        _ => false,
    }
}

fn is_custom_name(tokens: &[&str]) -> bool {
    match tokens {
        [_, ".", ..] => true,
        [name, ..] => name.starts_with('"') && name.contains('.'),
        [] => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_persistent_changes_are_recognized() {
        for (sql, expected) in [
            ("SET LOCAL app /* c */ . customer = 1", true),
            (r#"reset "app.customer""#, true),
            ("select pg_catalog.set_config('app.customer', '1', true)", true),
            ("select set_config('app' || suffix, '1', true)", true),
            ("do $$ begin execute 'select set_config(''a.b'', ''1'', false)'; end $$", true),
            ("select dblink_connect('r', 'dbname=x')", true),
            ("load 'auto_explain'", true),
            ("do language plpython3u 'GD[1] = 1'", true),
            ("set work_mem = '1.5MB'; select set_config('timezone', t.zone, true) from t", false),
            ("update t set price = 1.5, load = s.load from s", false),
            ("do language plpgsql $$ begin null; end $$ -- set a.b", false),
        ] {
            assert_eq!(may_leave_session_state(sql, StringSyntax::Standard), expected, "{sql}");
        }
    }
}
