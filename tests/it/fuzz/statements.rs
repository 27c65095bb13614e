//! Differential fuzzing of the SQL statement splitter against PostgreSQL.

use pgjobd::domain::sql_statement::{StringSyntax, split_statements_from};
use postgres::{Client, NoTls, SimpleQueryMessage};

use super::fuzz_parser;
use crate::support::database::TestDatabase;
use crate::support::postgres::Postgres;

#[rustfmt::skip]
const DICTIONARY: &[&str] = &[
    ";", "; select 2", "; select 3;", "'", "''", "';'", "\"", "\";\"", "\\", "\\'", "$", "$$", "$a$", "$1", "--", "--;", "/*", "*/",
    "/*;*/", "(", ")", "e", "E", "b", "x", "n", "U&", "\n", "\r", "'\n'", "+", "*", "/", ".", " end ", " case ", " as end", " as case",
    " begin ", " atomic ",
];

/// Executes `texts` in one transaction. Returns each statement's values, or `None` if the server returns an error.
fn execute_texts(client: &mut Client, texts: &[&str]) -> Option<Vec<Vec<String>>> {
    let mut transaction = client.transaction().unwrap();
    // This deferred unique violation makes every COMMIT fail, so no input has a persistent effect.
    transaction.batch_execute("insert into uncommittable values (1), (1)").unwrap();
    let (mut results, mut values) = (Vec::new(), Vec::new());
    for text in texts {
        // The server also sends a completion for an empty query, so prefix each text with `select;` and skip its three
        // messages.
        for message in transaction.simple_query(&format!("select;{text}")).ok()?.into_iter().skip(3) {
            match message {
                SimpleQueryMessage::Row(row) => {
                    values.extend((0..row.len()).map(|index| format!("{:?}", row.get(index))))
                }
                SimpleQueryMessage::CommandComplete(_) => results.push(std::mem::take(&mut values)),
                _ => {}
            }
        }
    }
    Some(results)
}

#[test]
fn statement_boundaries_match_postgresql() {
    compare_with_server("on", r"select E'\';', e'\\'; select '\'; select U&'\0061;', b'01', x'1f', n';'");
}

#[test]
fn statement_boundaries_with_backslash_escapes_match_postgresql() {
    compare_with_server("off", "select E'\\';', '\\\\'; select '\\';', n'\\';'\n'\\''; select b'01'\n'1', x'1f'");
}

/// `setting` is the value of `standard_conforming_strings`, under which `backslash_sample` is valid.
fn compare_with_server(setting: &str, backslash_sample: &str) {
    let corpus = [
        "select 'a;b', 'it''s;' as \"c;\"\"d\"; select 1 -- one;\n; select 2",
        backslash_sample,
        "select $$;$$, $a$ $$; $b$ $a$ as a$b; select 1 as x$$; select 1.5e3 /* a /* b; */ c; */ + -1",
        "select E'a'\n'b;', 'c' -- d;\n'e'; select (1), 2 */**/ 3",
        "create function f() returns int begin atomic select case when true then 1 end; select 2 as a; end; select f()",
        "create table t (begin int); create rule r as on insert to t do (select 1; select 2); select t.begin atomic from t",
        "create view v as select 1 as begin, 2 as atomic; select v.begin from v; do $x$ begin null; end $x$",
    ];
    let test_db = TestDatabase::create_empty(Postgres::get_shared());
    let mut client = Client::connect(&test_db.build_url(&test_db.name), NoTls).unwrap();
    test_db.query("create table uncommittable (n int unique deferrable initially deferred)");
    client.batch_execute(&format!("set standard_conforming_strings = {setting}")).unwrap();
    fuzz_parser(&corpus, DICTIONARY, |sql| {
        let statements: Vec<_> = split_statements_from(sql, 0, StringSyntax::from_setting(setting))
            .into_iter()
            .map(|statement| &sql[statement.range])
            .collect();
        let Some(expected_results) = (!sql.contains('\0')).then(|| execute_texts(&mut client, &[sql])).flatten() else {
            return false;
        };
        assert_eq!(statements.len(), expected_results.len(), "{statements:?}");
        assert_eq!(execute_texts(&mut client, &statements), Some(expected_results), "{statements:?}");
        true
    });
}
