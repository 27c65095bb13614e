//! Each limit at its default, against a daemon whose memory is limited by RLIMIT_DATA.

use rustix::process::{Pid, Resource, Rlimit, prlimit};

use crate::support::daemon::Daemon;
use crate::support::database::TestDatabase;
use crate::support::synchronization::wait_until_drained;

const MB: u64 = 1 << 20;

fn read_memory_bytes(daemon: &Daemon, field: &str) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", daemon.pid())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.trim_matches(|c: char| !c.is_ascii_digit()).parse::<u64>().unwrap() << 10
}

/// Sets the daemon's RLIMIT_DATA to its current usage plus `extra_bytes`. Only script processes that start later
/// inherit the limit.
fn limit_memory_growth(daemon: &Daemon, extra_bytes: u64) {
    let limit = Rlimit { current: Some(read_memory_bytes(daemon, "VmData:") + extra_bytes), maximum: None };
    prlimit(Pid::from_raw(daemon.pid() as i32), Resource::Data, limit).unwrap();
}

#[track_caller]
fn assert_fails(test_db: &TestDatabase, script: &str, cause: &str) {
    let outcome = test_db.run_text("script", script, "state, attempt, left(error, 500)");
    assert!(outcome.starts_with("failed|1|") && outcome.contains(cause), "{script}: {outcome}");
}

#[test]
fn texts_and_params_are_rejected_above_size_limit_and_accepted_below() {
    let test_db = TestDatabase::new();
    let daemon = test_db.start_daemon(&[]);
    limit_memory_growth(&daemon, 64 * MB);
    let text = |bytes: u64| format!("rpad('select length(pgjobd.params()::text) as n --', {bytes})");
    let params = |bytes: u64| format!("jsonb_build_object('a', repeat('x', {bytes} - 9))");
    test_db.query(&format!("select schedule('big', null, {})", text(4 * MB)));
    let run = test_db.query(&format!("select submit('big', {})", params(MB)));
    assert_eq!(test_db.wait_for_run(&run, "result"), format!(r#"[{{"n": {MB}}}]"#));

    let waiting_run = test_db.query("select submit('big', run_at => now() + interval '1 day')");
    let (text, params) = (text(4 * MB + 1), params(MB + 1));
    for sql in [format!("schedule('big', null, {text})"), format!("submit_text('sql', {text})")] {
        test_db
            .assert_query_fails(&format!("select {sql}"), "over the limit of 4096 kB\nHINT: The daemon's --max-text");
    }
    for sql in [
        format!("select submit('big', {params})"),
        format!("select submit_many('big', array[{params}])"),
        format!("select submit_text('sql', 'select', {params})"),
        format!("select update_run({waiting_run}, {params})"),
        format!("update job set params = {params}"),
    ] {
        test_db.assert_query_fails(&sql, "over the limit of 1024 kB\nHINT: The daemon's --max-params");
    }
}

#[test]
fn limits_are_settings() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[
        "--max-text",
        "2kB",
        "--max-params",
        "2kB",
        "--max-result",
        "2kB",
        "--max-log-lines",
        "2",
    ]);
    test_db.assert_query_fails("select submit_text('sql', repeat(' ', 2049))", "--max-text");
    test_db.assert_query_fails(
        "select submit_text('sql', '', jsonb_build_object('a', repeat('x', 2049)))",
        "--max-params",
    );
    assert_fails(
        &test_db,
        "function run() { for (const n of [1, 2, 3, 4]) print(n); return 'x'.repeat(2049) }",
        "--max-result",
    );
    assert_eq!(test_db.query("select left(message, 25) from run_log order by id"), "1\n2\n2 more lines were dropped");
}

#[test]
fn oversized_script_values_do_not_grow_daemon_memory() {
    let test_db = TestDatabase::new();
    let daemon = test_db.start_daemon(&[]);
    test_db.create_job("other", "sql", "select");
    let initial_peak_bytes = read_memory_bytes(&daemon, "VmHWM:");
    // The limit allows for a script's own 256 MB, since the script process inherits it.
    limit_memory_growth(&daemon, 1024 * MB);
    assert_fails(&test_db, "function run() { return 'x'.repeat(5e7) }", "--max-result");
    assert_fails(
        &test_db,
        "function run() { const all = []; for (;;) all.push(new Array(1e6).fill(1.5)) }",
        "--script-memory",
    );
    assert_fails(&test_db, "function run() { job.submit('other', { a: 'x'.repeat(2e6) }) }", "--max-params");
    assert_fails(&test_db, "function run() { throw 'x'.repeat(5e7) }", "xxx");
    let log_loop_script = "function run() { for (let n = 0; n < 200000; n++) logger.info('line {}', n) }";
    let log =
        "(select count(*) from run_log l where l.run = run.id), (select message from run_log order by id desc limit 1)";
    assert_eq!(
        test_db.run_text("script", log_loop_script, &format!("state, {log}")),
        "succeeded|10001|190000 more lines were dropped: a run may log 10000 (--max-log-lines)"
    );
    let peak_growth_bytes = read_memory_bytes(&daemon, "VmHWM:") - initial_peak_bytes;
    assert!(peak_growth_bytes < 40 * MB, "the daemon grew by {} MB", peak_growth_bytes / MB);
    assert_fails(
        &test_db,
        "function run() { db.query('select repeat($1, 1000), generate_series(1, 1e7)', ['x']) }",
        "at most 32 MB",
    );
}

#[test]
fn excess_notices_are_dropped_and_oversized_ones_truncated() {
    let test_db = TestDatabase::new();
    // `--max-log-bytes` allows 10,000 of these lines, so that `--max-log-lines` is reached first.
    let daemon = test_db.start_daemon(&["--max-log-bytes", "32MB"]);
    limit_memory_growth(&daemon, 48 * MB);
    let notice_loop_sql = "do $$ begin for n in 1..60000 loop raise notice '%', repeat('x', 2000); end loop; end $$";
    assert_eq!(test_db.run_text("sql", notice_loop_sql, "state, (select count(*) from run_log)"), "succeeded|10001");
    assert_eq!(
        test_db.query("select left(message, 29) from run_log order by id desc limit 1"),
        "50000 more lines were dropped"
    );

    let large_messages_sql =
        "do $$ begin raise warning '%', repeat('w', 50000000); raise '%', repeat('e', 50000000); end $$";
    let suffix_columns = "right(error, 3), (select right(message, 3) from run_log l where l.run = run.id)";
    assert_eq!(test_db.run_text("sql", large_messages_sql, &format!("state, {suffix_columns}")), "failed|ee…|ww…");
}

#[test]
fn ten_million_rows_do_not_grow_daemon_memory() {
    let test_db = TestDatabase::new();
    let daemon = test_db.start_daemon(&[]);
    let select = |rows: u32| {
        let text = format!("select generate_series(1, {rows}) as n");
        test_db.run_text("sql", &text, "state, row_count, jsonb_array_length(result), result -> 99")
    };
    assert_eq!(select(1_000), r#"succeeded|1000|100|{"n": 100}"#);
    // The limit allows for the stacks of the threads that new connections start, but is less than 3 bytes per row.
    limit_memory_growth(&daemon, 24 * MB);
    assert_eq!(select(10_000_000), r#"succeeded|10000000|100|{"n": 100}"#);
}

#[test]
fn sql_result_is_truncated_at_limit_and_oversized_rows_are_not_buffered() {
    let test_db = TestDatabase::new();
    let daemon = test_db.start_daemon(&[]);
    limit_memory_growth(&daemon, 48 * MB);
    let columns = "state, row_count, jsonb_array_length(result), warnings";
    assert_eq!(
        test_db.run_text("sql", "select repeat('x', 400000) from generate_series(1, 5)", columns),
        "succeeded|5|2|1"
    );
    assert_eq!(
        test_db.query("select message from run_log"),
        "the result holds only 2 rows, as it may have at most 1048576 bytes (--max-result)"
    );
    test_db.query("select submit_text('sql', $$select repeat('x', 50000000)$$) from generate_series(1, 3)");
    wait_until_drained(&test_db);
    assert_eq!(test_db.query(&format!("select distinct {columns} from run where row_count = 1")), "succeeded|1|0|1");
}

#[test]
fn oversized_module_file_is_rejected_without_being_read() {
    let test_db = TestDatabase::new();
    let directory = tempfile::tempdir().unwrap();
    let daemon = test_db.start_daemon(&["--modules", directory.path().to_str().unwrap()]);
    limit_memory_growth(&daemon, 64 * MB);
    std::fs::File::create(directory.path().join("huge.json")).unwrap().set_len(2048 * MB).unwrap();
    test_db.wait_for_rows("select error like '%over the limit of 16777216%' from module", "t");
    assert_eq!(test_db.run_text("sql", "select", "state"), "succeeded");
}
