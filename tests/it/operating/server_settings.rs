//! Servers and databases with non-default settings.

use std::path::{Path, PathBuf};

use pgjobd::domain::sql_statement::split_statements;
use postgres::fallible_iterator::FallibleIterator;
use squawk_lexer::{LiteralKind, TokenKind, tokenize};

use crate::support::daemon::Daemon;
use crate::support::database::{SqlClient, TestDatabase};
use crate::support::postgres::{Postgres, run_process};
use crate::support::tenants::Role;

fn start_server_with_setting(setting: &str) -> Postgres {
    let mut postgres = Postgres::start_private();
    postgres.run_psql("postgres", &format!("alter system set {setting}"));
    postgres.stop();
    postgres.start();
    postgres
}

/// The tokens of pgjobd's SQL, including those inside dollar quotes, without whitespace and comments.
fn list_tokens(sql: &str) -> Vec<(TokenKind, &str)> {
    let (mut tokens, mut offset) = (Vec::new(), 0);
    for token in tokenize(sql) {
        let text = &sql[offset..offset + token.len as usize];
        offset += text.len();
        match token.kind {
            TokenKind::Whitespace | TokenKind::LineComment | TokenKind::BlockComment { .. } => {}
            TokenKind::Literal { kind: LiteralKind::DollarQuotedString { .. }, .. } => {
                let tag_length = text[1..].find('$').unwrap() + 2;
                tokens.extend(list_tokens(&text[tag_length..text.len() - tag_length]));
            }
            kind => tokens.push((kind, text)),
        }
    }
    tokens
}

fn list_sql_files(directory: &Path) -> Vec<PathBuf> {
    let entries = directory.read_dir().unwrap().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { list_sql_files(&path) } else { vec![path] }).collect()
}

fn read_statements() -> Vec<String> {
    let files = list_sql_files(&Path::new(env!("CARGO_MANIFEST_DIR")).join("sql"));
    let texts = files.iter().map(|file| std::fs::read_to_string(file).unwrap());
    texts
        .flat_map(|text| {
            split_statements(&text).into_iter().map(|part| text[part.range].to_owned()).collect::<Vec<_>>()
        })
        .collect()
}

#[test]
fn every_table_has_a_replica_identity() {
    let postgres = start_server_with_setting("wal_level = logical");
    let test_db = TestDatabase::create_empty(&postgres);
    test_db.superuser.query("create publication everything for all tables");
    let _daemon = test_db.start_daemon(&[]);
    assert_eq!(test_db.run_text("sql", "select 1", "state"), "succeeded");
    let without_identity = "select relname from pg_class c
                            where relnamespace = 'pgjobd'::regnamespace and relkind = 'r' and relreplident <> 'f'
                              and not exists (select from pg_index where indrelid = c.oid and indisprimary)";
    assert_eq!(test_db.query(without_identity), "");
}

#[test]
fn functions_work_without_standard_conforming_strings() {
    let test_db = TestDatabase::create_empty(Postgres::get_shared());
    test_db.superuser.query(&format!("alter database {} set standard_conforming_strings = off", test_db.name));
    let _daemon = test_db.start_daemon(&[]);
    test_db.query("select schedule('note', ' every 1 hour', 'select ''100%'' as text')");
    test_db.assert_query_fails("select schedule('bad', '5 minutes', 'select 1')", "'every 5 minutes'");
    assert_eq!(test_db.wait_for_run(&test_db.query("select submit('note')"), "state"), "succeeded");
    assert_eq!(test_db.query("select place from search('100% -missing')"), "result");
    assert_eq!(test_db.query("select place from search('1_0')"), "");
}

#[test]
fn no_plain_string_literal_has_a_backslash() {
    for statement in read_statements() {
        for (kind, text) in list_tokens(&statement) {
            let is_plain = matches!(kind, TokenKind::Literal { kind: LiteralKind::Str { .. }, .. });
            assert!(!is_plain || !text.contains('\\'), "standard_conforming_strings changes the meaning of {text}");
        }
    }
}

/// pg_safeupdate rejects an UPDATE or DELETE without a WHERE clause.
#[test]
fn every_update_and_delete_has_a_where_clause() {
    let mut checked_count = 0;
    for statement in read_statements() {
        let words: Vec<&str> = list_tokens(&statement).into_iter().map(|(_, text)| text).collect();
        for (index, window) in words.windows(4).enumerate() {
            if !matches!(window, ["delete", "from", ..] | ["update", _, "set", _] | ["update", _, _, "set"]) {
                continue;
            }
            let mut depth = 0;
            let terminator = words[index..].iter().find(|word| {
                depth += i32::from(**word == "(") - i32::from(**word == ")");
                depth < 0 || (depth == 0 && ["where", ";"].contains(word))
            });
            assert_eq!(terminator, Some(&"where"), "{}", words[index..].join(" "));
            checked_count += 1;
        }
    }
    assert!(checked_count > 100, "only {checked_count} statements were recognized");
}

#[test]
fn transaction_that_submits_or_changes_jobs_can_be_prepared() {
    let postgres = start_server_with_setting("max_prepared_transactions = 2");
    let test_db = TestDatabase::create_empty(&postgres);
    let _daemon = test_db.start_daemon(&[]);
    test_db.query(
        "begin; select schedule('note', 'every 1 hour', 'select 1');
         select submit('note'), submit_many('note', '{\"{}\"}'), submit_text('sql', 'select 1');
         select cancel(submit('note', run_at => now() + interval '1 second'));
         prepare transaction 'p'",
    );
    test_db.query("commit prepared 'p'");
    test_db.wait_for_rows(
        "select state, count(*) from run where trigger = 'submit' group by 1 order by 1",
        "canceled|1\nsucceeded|3",
    );
}

#[test]
fn role_without_access_receives_no_notification_about_jobs() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    let (unprivileged_role, tenant) = (test_db.create_role("unprivileged"), Role::create_tenant(&test_db, "shop"));
    let mut listener = postgres::Client::connect(&test_db.build_url(&unprivileged_role), postgres::NoTls).unwrap();
    listener.batch_execute("listen pgjobd; listen pgjobd_reload; listen pgjobd_data").unwrap();
    tenant.create_job("note", "sql", "select 1");
    tenant.wait_for_run(&tenant.query("select submit('note', priority => 7)"), "state");
    tenant.assert_query_fails("select notification_channel from _setting", "permission denied");

    test_db.query("notify pgjobd, 'end'");
    assert_eq!(listener.notifications().blocking_iter().next().unwrap().unwrap().payload(), "end");
}

#[test]
fn table_of_role_named_pgjobd_is_not_created_in_our_schema() {
    let postgres = Postgres::start_private();
    postgres.run_psql("postgres", "create role pgjobd login");
    postgres.run_psql("postgres", "create database shop owner pgjobd");
    let url = postgres.build_url("pgjobd", "shop");
    let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_pgjobd"));
    Daemon::spawn(command.env_clear().args(["serve", "--database-url", &url])).wait_for_health(true);

    // Use psql, since the tests' own connections set search_path.
    let sql = "create table t (); select count(*) from job";
    run_process(postgres.build_client_command("psql").args(["-X", "--command", sql, "--dbname", &url]));
    assert_eq!(
        SqlClient::new(url).query("select relnamespace::regnamespace from pg_class where relname = 't'"),
        "public"
    );
}
