//! Script jobs through the daemon: database access, `require`, errors, and scripts that loop, exhaust memory or crash.

use rustix::process::{Pid, Signal, kill_process};

use crate::jobs::ticks::{assert_ticks_contiguous, wait_for_ticks};
use crate::support::database::{TestDatabase, quote_literal};

/// Runs a script whose `run` function is `body`, and returns the run's state, error and result.
fn run_script_body(test_db: &TestDatabase, body: &str) -> String {
    test_db.run_text("script", &format!("function run(params) {{ {body} }}"), "state, error, result")
}

#[test]
fn values_round_trip_without_precision_loss() {
    let test_db = TestDatabase::new();
    test_db.query(&format!(
        "alter role {0} set datestyle = 'German'; alter role {0} set timezone = 'Asia/Kolkata'",
        test_db.name
    ));
    test_db.query(&format!("alter role {} set extra_float_digits = 0", test_db.name));
    let _daemon = test_db.start_daemon(&[]);
    test_db.query(
        r#"create table t (a bigint, b numeric, c timestamptz, d timestamp, e float8, f bytea, g jsonb, h bigint[],
                           i text[], j interval, k date, l boolean, m text, n jsonb);
           insert into t values (-9223372036854775807, 123456789012345678901234567890.000000000000000001,
               '2027-01-02 03:04:05.123456Z', '2027-01-02 03:04:05.000001', 0.1::float8 + 0.2::float8, '\x00ff',
               '{"id": 9007199254740993}', '{9007199254740993,null}', array['a"b\c', 'NULL', null, '{,}'],
               '1 mon 00:00:00.000001', '2027-02-01', false, 'é''😀', '[1, "x"]');
           create table copy (like t)"#,
    );
    let copy_script = "const [row] = db.query('select * from t'), values = Object.values(row);
        db.execute(`insert into copy values (${values.map((_, i) => '$' + (i + 1))})`, values);
        return [typeof row.a, row.a, row.b, new Date(row.c).toISOString(), row.e]";
    assert_eq!(
        run_script_body(&test_db, copy_script),
        r#"succeeded||["bigint", -9223372036854775807, "123456789012345678901234567890.000000000000000001", "2027-01-02T03:04:05.123Z", 0.30000000000000004]"#
    );
    assert_eq!(test_db.query("table copy"), test_db.query("table t"));
    test_db.create_job("echo", "script", "function run(params) { return params }");
    let run = test_db.query(r#"select submit('echo', '{"id": 9007199254740993}')"#);
    assert_eq!(test_db.wait_for_run(&run, "result"), r#"{"id": 9007199254740993}"#);
}

#[test]
fn transaction_commits_unless_its_function_throws() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    test_db.query("create table t (n int primary key)");
    for (body, expected, expected_rows) in [
        ("return db.transaction(() => add(1) + add(2))", "succeeded||2", "1,2"),
        ("add(1); db.transaction(() => { add(2); throw new Error('no') })", "Error: no", "1"),
        (
            "return db.transaction(() => { add(1);
                 try { db.transaction(() => { add(2); add(1) }) } catch (error) { add(3); return error.code } })",
            r#"succeeded||"23505""#,
            "1,3",
        ),
        ("db.transaction(() => { add(1); try { add(1) } catch {} })", "transaction is aborted", ""),
        ("db.transaction(async () => add(1))", "failed|", ""),
        ("db.execute('begin'); add(1)", "never ends it", ""),
        ("db.execute('vacuum t'); return add(1)", "succeeded||1", "1"),
    ] {
        let outcome = run_script_body(
            &test_db,
            &format!("const add = n => db.execute('insert into t values ($1)', [n]); {body}"),
        );
        assert!(outcome.contains(expected), "{body}: {outcome}");
        let committed_rows_sql =
            "with gone as (delete from t returning n) select string_agg(n::text, ',' order by n) from gone";
        assert_eq!(test_db.query(committed_rows_sql), expected_rows, "{body}");
    }
}

#[test]
fn require_loads_the_current_text_of_another_resource() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    test_db.query("insert into textresource (name, type, value) values ('tax', 'script', 'exports.rate = 19')");
    test_db.create_job("user", "script", "const tax = require('tax');\nfunction run() { return tax.rate++ }");
    let run_job = || test_db.wait_for_run(&test_db.query("select submit('user')"), "result, error");
    assert_eq!([run_job(), run_job()], ["19|", "19|"]);
    test_db.query("update textresource set value = 'module.exports = { rate: 7 }' where name = 'tax'");
    assert_eq!(run_job(), "7|");
    test_db.query(&format!("update textresource set value = {} where name = 'tax'", quote_literal("\n  null.rate")));
    assert!(run_job().starts_with("|tax:2:8: TypeError"), "{}", run_job());
    test_db.query("delete from textresource where name = 'tax'");
    assert!(run_job().starts_with("|user:1:13: ") && run_job().contains("tax"), "{}", run_job());
}

#[test]
fn errors_name_the_resource_the_line_and_the_column() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    for (text, expected) in [
        ("function run() {\r\n  throw new RangeError('too far');\r\n}", "bad:2:9: RangeError: too far"),
        ("\u{feff}function run() { oops }", "bad:1:18: ReferenceError: oops is not defined"),
        ("async function run() {\n  await 1;\n  null.x;\n}", "bad:3:8: TypeError"),
        ("function run() {\n  return 1 +;\n}", "bad:2:13: SyntaxError"),
        ("function run() {\n  db.query('select nothing');\n}", "bad:2:6: Error: column \"nothing\" does not exist"),
        ("function run() { return { success: false, message: 'no stock' } }", "no stock"),
        ("function run() { throw 'a\\0b' }", "a\u{fffd}b"),
        ("function run() { Java.type('java.io.File') }", "no Java here"),
        ("function main() {}", "run"),
    ] {
        test_db.create_job("bad", "script", text);
        let outcome = test_db.wait_for_run(&test_db.query("select submit('bad')"), "state, error");
        assert!(outcome.starts_with("failed|") && outcome.contains(expected), "{text}: {outcome}");
    }
}

#[test]
fn tick_run_exposes_metadata_and_stores_logs() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    let text = "var count = (typeof count === 'number' ? count : 0) + 1;
        function run() {
            logger.warn('{} of {}', count, job.name); console.log('a\\0b');
            db.execute(`do $$ begin raise notice 'from SQL'; end $$`);
            return { id: job.runId, attempt: job.attempt, scheduled: job.scheduled };
        }";
    test_db.query(&format!("select schedule('aware', 'every 1 second', {}, 'script')", quote_literal(text)));
    wait_for_ticks(&test_db, "aware", 2);
    let runs = test_db.query(
        "select distinct (result ->> 'id')::bigint = id, result -> 'attempt',
                (result ->> 'scheduled')::timestamptz = scheduled, trigger, warnings, exactly_once,
                (select string_agg(level || ' ' || message, ', ' order by l.id) from run_log l where l.run = r.id)
         from run r where state = 'succeeded'",
    );
    let expected = format!(
        "{id_matches}|{attempt}|{scheduled_matches}|{trigger}|{warnings}|{exactly_once}|{log}",
        id_matches = "t",
        attempt = 1,
        scheduled_matches = "t",
        trigger = "schedule",
        warnings = 1,
        exactly_once = "f",
        log = "warn 1 of aware, info a\u{fffd}b, info from SQL"
    );
    assert_eq!(runs, expected);
}

#[test]
fn long_script_holds_no_transaction_open() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    test_db.create_job(
        "idle",
        "script",
        "function run(p) { if (p.query) db.query('select 1'); print('idle'); job.sleep(6e5) }",
    );
    test_db.query(r#"select submit('idle'), submit('idle', '{"query": true}')"#);
    test_db.wait_for_rows("select count(*) from run_log", "2");
    let open_transactions_sql = "select count(*) from pg_stat_activity
                where datname = current_database() and state like 'idle in transaction%'";
    test_db.wait_for_rows(open_transactions_sql, "0");
    assert_eq!(test_db.query("select distinct state from run"), "running");
}

#[test]
fn infinite_loop_out_of_memory_or_crash_does_not_affect_ticks_of_other_jobs() {
    let test_db = TestDatabase::new();
    let daemon = test_db.start_daemon(&["--script-memory", "32MB"]);
    // With `catch_up = 'all'`, a tick that machine load delays still runs.
    test_db.query("select schedule('steady', 'every 1 second', 'select 1'); update job set catch_up = 'all'");
    test_db.create_job("loop", "script", "function run() { print('looping'); for (;;); }");
    let run = test_db.query("select submit('loop')");
    test_db.wait_for_rows("select message from run_log", "looping");
    crate::support::synchronization::wait_for_syntax_checks(&test_db);
    wait_for_ticks(&test_db, "steady", 2);
    let child_pids = std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", daemon.pid())).unwrap();
    for child_pid in child_pids.split_whitespace() {
        kill_process(Pid::from_raw(child_pid.parse().unwrap()).unwrap(), Signal::ABORT).unwrap();
    }
    let error = test_db.wait_for_run(&run, "state, error");
    assert!(error.starts_with("failed|the script crashed the JavaScript engine"), "{error}");

    test_db.query(
        "select schedule('script', 'every 1 second', 'function run() {}', 'script');
         update job set catch_up = 'all'; update job set timeout = '1s' where name = 'loop'",
    );
    let run = test_db.query("select submit('loop')");
    for (body, expected_error) in [
        ("const all = []; for (;;) all.push({ at: all.length })", "32 MB of memory"),
        ("const all = []; for (;;) all.push(new Uint8Array(1e6).fill(1))", "32 MB of memory"),
        ("return run()", "Maximum call stack size exceeded"),
    ] {
        let outcome = run_script_body(&test_db, body);
        assert!(outcome.starts_with("failed|") && outcome.contains(expected_error), "{body}: {outcome}");
    }
    let error = test_db.wait_for_run(&run, "state, error");
    assert!(error.starts_with("failed|") && error.contains("time"), "{error}");
    for job in ["steady", "script"] {
        wait_for_ticks(&test_db, job, 1);
        assert_ticks_contiguous(&test_db, job);
    }
    let affected_runs_sql = "select id from run where trigger = 'schedule' and (error is not null or attempt > 1)";
    assert_eq!(test_db.query(affected_runs_sql), "");
}
