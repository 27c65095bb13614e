//! Splits SQL into statements by psql's rules, and classifies each statement by its keywords.

mod lexer;
pub mod routines;
pub mod session_state;

use std::ops::Range;

pub use lexer::StringSyntax;
pub(crate) use lexer::scan_tokens;
use lexer::{is_any_keyword, list_tokens, unquote_string};
use squawk_lexer::TokenKind;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StatementKind {
    /// Changes rows and returns none.
    Write,
    /// SET and LOCK, which must come before the transaction's first query to have their effect.
    Setting,
    /// RESET, which also clears the run's params.
    Reset,
    /// Controls transactions, or cannot run inside a transaction block.
    NonTransactional,
    /// COPY FROM STDIN, for which there is no data.
    CopyIn,
    Other,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Statement {
    /// The byte range from the statement's first token to its last, without the semicolon.
    pub range: Range<usize>,
    pub kind: StatementKind,
}

/// The position relative to a routine's BEGIN ATOMIC body, in which a semicolon does not end the statement.
#[derive(Default, Clone, Copy, PartialEq)]
enum AtomicBodyState {
    #[default]
    Outside,
    Empty,
    Inside,
}

/// The parser state for one statement.
#[derive(Default)]
struct StatementParser {
    range: Option<Range<usize>>,
    /// The statement's first five words, in lower case.
    leading_words: Vec<String>,
    parenthesis_depth: usize,
    body_state: AtomicBodyState,
    has_returning: bool,
    has_stdin: bool,
}

impl StatementParser {
    fn consume_word(&mut self, previous_token: &str, word: &str) {
        let is_keyword = |keyword: &str| word.eq_ignore_ascii_case(keyword);
        if self.leading_words.len() < 5 {
            self.leading_words.push(word.to_ascii_lowercase());
        }
        self.has_returning |= is_keyword("returning");
        self.has_stdin |= is_keyword("stdin") && self.parenthesis_depth == 0;
        self.body_state = match self.body_state {
            AtomicBodyState::Outside
                if previous_token.eq_ignore_ascii_case("begin") && is_keyword("atomic") && self.is_routine() =>
            {
                AtomicBodyState::Empty
            }
            AtomicBodyState::Outside => AtomicBodyState::Outside,
            // Any other END closes a CASE or names a column.
            body_state if is_keyword("end") && (body_state == AtomicBodyState::Empty || previous_token == ";") => {
                AtomicBodyState::Outside
            }
            _ => AtomicBodyState::Inside,
        };
    }

    fn is_routine(&self) -> bool {
        let mut words = self.leading_words.iter().map(String::as_str).filter(|word| !["or", "replace"].contains(word));
        self.parenthesis_depth == 0
            && matches!((words.next(), words.next()), (Some("create"), Some("function" | "procedure")))
    }

    /// Returns the kind of the statement whose full source is `text`.
    fn classify_statement(&self, text: &str, syntax: StringSyntax) -> StatementKind {
        let words: Vec<&str> = self.leading_words.iter().map(String::as_str).collect();
        match words.as_slice() {
            ["insert" | "update" | "delete" | "merge", ..] if !self.has_returning => StatementKind::Write,
            ["set" | "lock", ..] => StatementKind::Setting,
            ["reset", ..] => StatementKind::Reset,
            ["rollback", rest @ ..] if rest.contains(&"to") => StatementKind::Other,
            ["begin" | "start" | "commit" | "end" | "rollback" | "abort" | "vacuum", ..]
            | ["prepare", "transaction"]
            | ["discard", "all"]
            | ["alter", "system", ..]
            | ["create" | "drop", "database" | "tablespace", ..]
            | ["create" | "drop", "index", "concurrently", ..]
            | ["create", "unique", "index", "concurrently", ..] => StatementKind::NonTransactional,
            ["reindex" | "cluster" | "do", ..]
            | ["alter", "table" | "database" | "subscription", ..]
            | ["create", "subscription", ..]
                if is_non_transactional(&list_tokens(text, syntax)) =>
            {
                StatementKind::NonTransactional
            }
            ["copy", ..] if self.has_stdin => StatementKind::CopyIn,
            _ => StatementKind::Other,
        }
    }

    fn into_statement(self, sql: &str, syntax: StringSyntax) -> Option<Statement> {
        let range = self.range.clone()?;
        Some(Statement { kind: self.classify_statement(&sql[range.clone()], syntax), range })
    }
}

/// Returns whether a statement cannot run inside a transaction block, where its leading words do not determine that.
fn is_non_transactional(tokens: &[&str]) -> bool {
    let lowercase: Vec<String> = tokens.iter().map(|token| token.to_ascii_lowercase()).collect();
    let words: Vec<&str> = lowercase.iter().map(String::as_str).collect();
    let is_option_set = |name: &str, expected: bool| {
        let is_false = |value: &&str| is_any_keyword(value.trim_matches('\''), &["false", "off", "0"]);
        let index = words.iter().rposition(|word| *word == name);
        index
            .is_some_and(|index| words[index + 1..].iter().find(|word| **word != "=").is_some_and(is_false) != expected)
    };
    // REINDEX and CLUSTER may start with a parenthesized list of options.
    let after_options = words.iter().position(|word| *word == ")").map_or(1, |index| index + 1);
    match words.as_slice() {
        ["reindex", ..] => {
            is_option_set("concurrently", true)
                || matches!(words[after_options..], ["schema" | "database" | "system", ..])
        }
        ["cluster", ..] => matches!(words[after_options..], [] | ["verbose"]),
        ["do", ..] => {
            tokens.iter().filter_map(|token| unquote_string(token)).any(|body| routines::has_transaction_control(&body))
        }
        ["alter", "table", .., "concurrently"] => words.contains(&"detach"),
        ["alter", "database", _, "set" | "with", "tablespace", ..] => true,
        ["create", "subscription", ..] => !is_option_set("connect", false) && !is_option_set("create_slot", false),
        ["alter", "subscription", _, "refresh" | "set" | "add" | "drop", "publication", ..] => {
            !is_option_set("refresh", false)
        }
        _ => false,
    }
}

/// Returns the first statement at or after the byte `offset`, which must not be inside a statement.
pub fn read_statement(sql: &str, offset: usize, syntax: StringSyntax) -> Option<Statement> {
    let mut parser = StatementParser::default();
    let mut previous_token = "";
    for (kind, range) in scan_tokens(&sql[offset..], syntax) {
        let (start_offset, end_offset) = (offset + range.start, offset + range.end);
        let previous_token = std::mem::replace(&mut previous_token, &sql[start_offset..end_offset]);
        match kind {
            TokenKind::Semi if parser.range.is_none() => continue,
            TokenKind::Semi if parser.parenthesis_depth == 0 && parser.body_state == AtomicBodyState::Outside => break,
            TokenKind::OpenParen => parser.parenthesis_depth += 1,
            TokenKind::CloseParen => parser.parenthesis_depth = parser.parenthesis_depth.saturating_sub(1),
            TokenKind::Ident => parser.consume_word(previous_token, &sql[start_offset..end_offset]),
            _ => {}
        }
        parser.range.get_or_insert(start_offset..end_offset).end = end_offset;
    }
    parser.into_statement(sql, syntax)
}

/// Splits `sql` for a session that starts with `standard_conforming_strings = on`.
pub fn split_statements(sql: &str) -> Vec<Statement> {
    split_statements_from(sql, 0, StringSyntax::Standard)
}

/// Splits `sql` from the byte `offset` on, following its own SET and RESET of `standard_conforming_strings`.
pub fn split_statements_from(sql: &str, mut offset: usize, initial_syntax: StringSyntax) -> Vec<Statement> {
    let (mut statements, mut syntax) = (Vec::new(), initial_syntax);
    while let Some(statement) = read_statement(sql, offset, syntax) {
        if matches!(statement.kind, StatementKind::Setting | StatementKind::Reset) {
            let is_name = |token: &str| token.eq_ignore_ascii_case("standard_conforming_strings");
            syntax = match list_tokens(&sql[statement.range.clone()], syntax)[..] {
                [_, name] if is_name(name) || name.eq_ignore_ascii_case("all") => initial_syntax,
                [.., name, _, value] if is_name(name) && value.eq_ignore_ascii_case("default") => initial_syntax,
                [.., name, _, value] if is_name(name) => StringSyntax::from_setting(value.trim_matches('\'')),
                _ => syntax,
            };
        }
        offset = statement.range.end;
        statements.push(statement);
    }
    statements
}

/// Returns whether `standard_conforming_strings` affects where the statements of `sql` end.
pub fn depends_on_string_syntax(sql: &str) -> bool {
    sql.contains("\\'") && {
        let [standard, escaped] = [StringSyntax::Standard, StringSyntax::BackslashEscapes].map(|syntax| {
            let read_next = move |previous: &Statement| read_statement(sql, previous.range.end, syntax);
            std::iter::successors(read_statement(sql, 0, syntax), read_next)
        });
        !standard.eq(escaped)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const SAMPLES: &[(&str, StatementKind)] = &[
        ("insert into t values ('a;b', $x$; commit; $x$)", StatementKind::Write),
        ("INSERT into t values (1) RETURNING id", StatementKind::Other),
        ("insert into t values (timestamptz 'NOW')", StatementKind::Write),
        (r#"select E'it\'s; commit', "odd;name" /* a /* nested; */ one; */ from é"#, StatementKind::Other),
        (
            "create function f() returns int begin atomic select case when true then 1 end; select 2; end",
            StatementKind::Other,
        ),
        (
            "create or replace procedure p() begin atomic select 1 as end, 2 case; select 3 atomic; end",
            StatementKind::Other,
        ),
        ("create procedure p() begin atomic end", StatementKind::Other),
        ("create view v as select begin atomic from t", StatementKind::Other),
        ("select E'a' -- b\n'\\'; commit'\n'''\\\\', '\\'", StatementKind::Other),
        ("create table t (begin int, atomic int)", StatementKind::Other),
        ("create rule r as on insert to t do (select 1; select 2)", StatementKind::Other),
        ("do $$ begin commit; end $$", StatementKind::NonTransactional),
        ("do $$ begin create temp table t () on commit drop; raise 'commit;'; end $$", StatementKind::Other),
        ("reindex index concurrently i", StatementKind::NonTransactional),
        ("reindex (verbose, concurrently) table t", StatementKind::NonTransactional),
        ("reindex (concurrently false) table t", StatementKind::Other),
        ("reindex (verbose) schema s", StatementKind::NonTransactional),
        ("reindex table schema", StatementKind::Other),
        ("cluster verbose", StatementKind::NonTransactional),
        ("cluster t using i", StatementKind::Other),
        ("alter table t detach partition p concurrently", StatementKind::NonTransactional),
        ("alter database d set tablespace s", StatementKind::NonTransactional),
        ("create subscription s connection '' publication p", StatementKind::NonTransactional),
        ("create subscription s connection '' publication p with (connect = false)", StatementKind::Other),
        ("alter subscription s refresh publication", StatementKind::NonTransactional),
        ("alter subscription s set publication p with (refresh = false)", StatementKind::Other),
        ("Rollback Work To Savepoint s", StatementKind::Other),
        ("rollback", StatementKind::NonTransactional),
        ("END", StatementKind::NonTransactional),
        ("commit and chain", StatementKind::NonTransactional),
        ("prepare transaction 'x'", StatementKind::NonTransactional),
        ("create unique index concurrently i on t (a)", StatementKind::NonTransactional),
        ("refresh materialized view concurrently v", StatementKind::Other),
        ("set transaction isolation level serializable", StatementKind::Setting),
        ("reset all", StatementKind::Reset),
        ("copy t from STDIN", StatementKind::CopyIn),
    ];

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn split_recovers_joined_statements(
            parts in prop::collection::vec((prop::sample::select(SAMPLES), ";| ;;\r\n| -- commit;\n;|;/\\* ; \\*/"), 0..8),
        ) {
            let sql: String = parts.iter().flat_map(|((text, _), separator)| [*text, separator]).collect::<String>() + "-- end";
            let actual: Vec<_> = split_statements(&sql).into_iter().map(|statement| (&sql[statement.range], statement.kind)).collect();
            prop_assert_eq!(actual, parts.iter().map(|(sample, _)| *sample).collect::<Vec<_>>());
        }

        #[test]
        fn any_text_splits_into_ordered_slices(sql in r#"([;'"$()\\/*\-&. \neéUx1]|begin atomic|create|end){0,40}"#) {
            let mut previous_end = 0;
            for statement in split_statements(&sql) {
                prop_assert!(statement.range.start >= previous_end && sql.get(statement.range.clone()).is_some());
                previous_end = statement.range.end;
            }
        }
    }
}
