//! SQL jobs: the statements that their text may contain, and the results that their runs record.

use crate::support::database::TestDatabase;

#[test]
fn job_and_text_can_be_inserted_in_either_order() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    test_db.query("create table seen (job text)");
    test_db.query("insert into job (name, type, interval) values ('late', 'sql', 'every 1 second')");
    test_db.wait_for_rows("select problem like 'its text is missing%' from job_status", "t");
    test_db.query(
        "insert into textresource (name, type, value) values ('late', 'sql', $$insert into seen values ('late')$$)",
    );
    test_db.query(
        "insert into textresource (name, type, value) values ('early', 'sql', $$insert into seen values ('early')$$)",
    );
    test_db.query("insert into job (name, type, interval) values ('early', 'sql', 'every 1 second')");
    test_db.wait_for_rows("select distinct job from seen order by 1", "early\nlate");
    test_db.wait_for_rows("select distinct last_state, problem from job_status", "succeeded|");
}

#[test]
fn null_job_columns_take_defaults() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    test_db.query(
        "insert into textresource (uuid, name, type, method, value, module, owner)
         values (null, 'bare', ' SQL ', null, 'select 1 as one', null, null);
         insert into job (uuid, name, type, interval, enabled, module, resource, timezone, catch_up, params,
                          concurrency, timeout, retries, on_crash, priority, owner)
         values (null, 'bare', 'Sql', null, null, null, null, null, null, null, null, null, null, null, null, null)",
    );
    let columns = "enabled, timezone, catch_up, params, retries, on_crash, priority, owner = current_user";
    assert_eq!(test_db.query(&format!("select {columns} from job")), "t|UTC|once|{}|0|retry|0|t");
    assert_eq!(
        test_db.wait_for_run(&test_db.query("select submit('bare')"), "state, result"),
        r#"succeeded|[{"one": 1}]"#
    );
}

#[test]
fn invalid_job_type_or_interval_is_rejected() {
    let test_db = TestDatabase::new();
    test_db.create_job("valid", "sql", "select 1");
    test_db.assert_query_fails("insert into job (name, type) values ('x', 'python')", "type must be sql or script");
    test_db.assert_query_fails("update job set interval = '*/5 * * * *'", "interval must start with every or cron:");
}

#[test]
fn last_statement_sets_row_count_and_result() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    test_db.query("create table t (n int)");
    for (text, expected) in [
        ("insert into t select generate_series(1, 500) -- no semicolon", "500|"),
        ("select 1; update t set n = n where n <= 3;", "3|"),
        ("delete from t where n = 500 returning n", r#"1|[{"n": 500}]"#),
        ("select n from t where false", "0|[]"),
        ("\u{feff}select 'é;' as \"ü\";\r\n-- the end\r\n", r#"1|[{"ü": "é;"}]"#),
        (
            "select 9007199254740993 as a, 0.10000000000000000001 as b, array[1, null] as c, null as d",
            r#"1|[{"a": 9007199254740993, "b": 0.10000000000000000001, "c": [1, null], "d": null}]"#,
        ),
        ("/* nothing */", "|"),
        ("copy t to stdout", "499|"),
    ] {
        assert_eq!(test_db.run_text("sql", text, "state, error, row_count, result"), format!("succeeded||{expected}"));
    }
    let columns = "state, row_count, jsonb_array_length(result), result -> 0";
    assert_eq!(test_db.run_text("sql", "select n from t order by n", columns), r#"succeeded|499|100|{"n": 1}"#);
    assert_eq!(test_db.run_text("sql", "select repeat('x', 600000) from t limit 3", "row_count, result -> 1"), "3|");
    let long_sql = format!("select length('{}') as n", "x".repeat(100_000));
    test_db.create_job("long", "sql", &long_sql);
    assert_eq!(test_db.wait_for_run(&test_db.query("select submit('long')"), "result"), r#"[{"n": 100000}]"#);
}

#[test]
fn failed_statement_rolls_back_text_and_reports_position() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    test_db.query("create table t (n int unique deferrable initially deferred)");
    test_db.create_job("typo", "sql", "insert into t values (1);\nselect 'é', nn from t");
    let outcome = test_db.wait_for_run(&test_db.query("select submit('typo')"), "state, exactly_once, error");
    assert!(outcome.starts_with("failed|t|typo:2:13: column \"nn\" does not exist"), "{outcome}");
    for (text, expected_error) in [
        ("insert into t values (1), (1)", "duplicate key"),
        ("insert into t values (1); copy t from stdin", "COPY FROM STDIN"),
        ("begin; insert into t values (1)", "never ends it"),
        ("begin; insert into t values (1); select 1 / 0; commit", "division by zero"),
        ("insert into t values (1); select 'unended", "unterminated"),
        ("insert into t values (1);\n\\set x 1", "text:2:1: syntax error"),
    ] {
        let outcome = test_db.run_text("sql", text, "state, error");
        assert!(outcome.starts_with("failed|") && outcome.contains(expected_error), "{text}: {outcome}");
    }
    assert_eq!(test_db.query("begin; lock t nowait; select count(*) from t; commit"), "0");
}

#[test]
fn non_transactional_text_runs_statement_by_statement() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    test_db.query(
        "create table t (n int); create type mood as enum ('sad');
         create procedure p() language plpgsql as $$ begin insert into t values (1); commit; end $$",
    );
    for (text, exactly_once, expected_row_count) in [
        ("VACUUM t", "f", "0"),
        ("SET lock_timeout = '2s'; VACUUM t", "f", "0"),
        ("create index concurrently i on t (n); reindex index concurrently i", "f", "0"),
        ("insert into t values (0); CALL p(); SELECT 1", "f", "2"),
        ("do $$ begin insert into t values (1); commit; end $$", "f", "1"),
        ("begin; insert into t values (1); commit; begin; insert into t values (2); rollback", "f", "1"),
        ("alter type mood add value 'glad'; select 'glad'::mood", "f", "0"),
        ("insert into t values (1); savepoint s; insert into t values (2); rollback to s", "t", "1"),
        ("set transaction isolation level serializable; insert into t values (1)", "t", "1"),
        ("set transaction read only; select count(*) from t", "t", "0"),
        ("insert into t select 1 where 'commit; vacuum' <> ''", "t", "1"),
    ] {
        let outcome = test_db.run_text("sql", text, "state, error, exactly_once");
        assert_eq!(outcome, format!("succeeded||{exactly_once}"), "{text}");
        assert_eq!(
            test_db.query("with gone as (delete from t returning n) select count(*) from gone"),
            expected_row_count,
            "{text}"
        );
    }
}

#[test]
fn params_are_available_with_and_without_transaction() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    for text in ["", "vacuum pg_catalog.pg_am;", "reset all;", "begin; rollback;", "discard all;"] {
        test_db.create_job("echo", "sql", &format!("{text} select pgjobd.params() as p"));
        test_db.query(r#"update job set params = '{"a": 1, "b": 2}'"#);
        let run_id = test_db.query(r#"select submit('echo', '{"b": "''; select \\ $$"}')"#);
        assert_eq!(
            test_db.wait_for_run(&run_id, "error, result -> 0 -> 'p'"),
            r#"|{"a": 1, "b": "'; select \\ $$"}"#,
            "{text}"
        );
    }
}

#[test]
fn session_state_is_reset_between_runs() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&["--workers", "1", "--max-connections", "1"]);
    test_db.query("create sequence s");
    let session_state_sql = "select current_setting('search_path') as path, current_setting('work_mem') as memory, 'é' as letter,
                       current_setting('transaction_isolation') as isolation, to_regclass('scratch') as scratch,
                       (select count(*) from pg_cursors where name <> '') as cursors,
                       (select count(*) from pg_listening_channels()) as channels,
                       (select count(*) from pg_prepared_statements where from_sql) as prepared,
                       (select count(*) from pg_locks where locktype = 'advisory' and classid <> 1885825647 and pid = pg_backend_pid()) as locks";
    let initial_state = test_db.run_text("sql", session_state_sql, "state, result");
    assert!(initial_state.starts_with("succeeded"), "{initial_state}");
    for state_change_sql in [
        "create temp table scratch (n int); set search_path = nowhere; set work_mem = '77MB'",
        "select pg_advisory_lock(1); declare c cursor with hold for select 1; listen here; notify here",
        "prepare mine as select 1",
        "deallocate all",
        "discard all",
        "set client_encoding = 'LATIN1'",
        "set session characteristics as transaction isolation level serializable, read only",
    ] {
        for _ in 0..2 {
            assert_eq!(test_db.run_text("sql", state_change_sql, "state, error"), "succeeded|", "{state_change_sql}");
        }
        assert_eq!(
            test_db.run_text("sql", session_state_sql, "state, result"),
            initial_state,
            "after {state_change_sql}"
        );
    }
    assert_eq!(test_db.run_text("sql", "select pg_advisory_lock(1), nextval('s'); select 1 / 0", "state"), "failed");
    assert_eq!(test_db.run_text("sql", session_state_sql, "state, result"), initial_state);
    assert!(test_db.run_text("sql", "select lastval()", "error").contains("not yet defined"));
}

#[test]
fn unqualified_names_resolve_to_user_tables() {
    let test_db = TestDatabase::new();
    test_db.query(&format!("alter role {} set search_path = PGJOBD, \"Odd, name\", public", test_db.name));
    test_db.query("create table public.job as select 'mine' as name");
    let _daemon = test_db.start_daemon(&[]);
    let result = test_db.run_text("sql", "select name, current_setting('search_path') as path from job", "result");
    assert_eq!(result, r#"[{"name": "mine", "path": "\"Odd, name\", public"}]"#);
    let script = "function run() { return db.query('select name from job') }";
    assert_eq!(test_db.run_text("script", script, "result"), r#"[{"name": "mine"}]"#);
}

#[test]
fn row_security_policy_raises_error_instead_of_filtering() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    test_db
        .superuser
        .query("create table t as select 1 n; grant all on t to public; alter table t enable row level security");
    assert!(test_db.run_text("sql", "delete from t", "error").contains("row-level security"));
}

#[test]
fn notices_are_logged_to_their_own_run() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    // Both runs block on this advisory lock, so that they raise their notices concurrently.
    test_db.superuser.query("select pg_advisory_lock(1)");
    for name in ["a", "b"] {
        let text = format!(
            "do $$ begin raise warning '{name}'; perform pg_advisory_lock_shared(1);
                         for n in 1..200 loop raise notice '{name}%', n; end loop; end $$"
        );
        test_db.create_job(name, "sql", &text);
        test_db.query(&format!("select submit('{name}')"));
    }
    test_db.wait_for_rows("select message from run_log order by 1", "a\nb");
    test_db.superuser.query("select pg_advisory_unlock(1)");
    test_db.wait_for_rows("select last_state, last_warnings from job_status", "succeeded|1\nsucceeded|1");
    for name in ["a", "b"] {
        let expected_lines = (1..=200).map(|n| format!("\ninfo|{name}{n}")).collect::<String>();
        let log_sql = format!("select level, message from run_log l join run r on r.id = l.run where job = '{name}'");
        assert_eq!(test_db.query(&format!("{log_sql} order by l.id")), format!("warn|{name}{expected_lines}"));
    }
}

#[test]
fn login_failure_records_timestamps_and_error() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    let role = test_db.create_role("locked");
    test_db.superuser.query(&format!("select grant_access('{role}')"));
    let tenant = test_db.connect(&role);
    tenant.query("select 1");
    test_db.superuser.query(&format!("alter role {role} nologin"));
    let outcome = tenant.run_text("sql", "select 1", "state, started <= completed, run_ms <= total_ms, error");
    assert!(outcome.starts_with("failed|t|t|") && outcome.contains("is not permitted to log in"), "{outcome}");
}

#[test]
fn deleting_job_cancels_waiting_runs_but_not_running_run() {
    let test_db = TestDatabase::new();
    let daemon = test_db.start_daemon(&[]);
    test_db.superuser.query("select pg_advisory_lock(1)");
    test_db.create_job("doomed", "sql", "select pg_advisory_lock(1); create table done ()");
    test_db.query("update job set concurrency = 1; select submit('doomed') from generate_series(1, 3)");
    test_db.wait_for_rows("select state from run order by id", "running\nwaiting\nwaiting");
    test_db.query("delete from job; delete from textresource");
    daemon.reload();
    test_db.superuser.query("select pg_advisory_unlock(1)");
    let canceled_row = "doomed|canceled|its job was deleted";
    test_db.wait_for_rows(
        "select job, state, error from run order by id",
        &format!("doomed|succeeded|\n{canceled_row}\n{canceled_row}"),
    );
    test_db.query("table done");
}
