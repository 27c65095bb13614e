//! Attempts that end for an external cause: a locked row, a killed process or a server timeout.

use rustix::process::{Pid, Signal, kill_process};

use super::run_job;
use crate::support::database::TestDatabase;
use crate::support::synchronization::{GATE_SQL, Gate};

#[test]
fn run_locked_by_an_open_cancel_releases_its_worker() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&["--workers", "1", "--max-connections", "1"]);
    test_db.query("create table written (n int)");
    let insert_sql = "insert into written values (1)";
    let build_script = |call: &str| {
        format!(
            "function run() {{ db.execute('{GATE_SQL}'); try {{ {call} }} catch {{ db.execute('{insert_sql}') }} }}
             function map() {{}}"
        )
    };
    for (kind, text, expected_row_count) in [
        ("sql", format!("{GATE_SQL}; {insert_sql}"), "1"),
        ("script", build_script("job.save(1)"), "0"),
        ("script", build_script("job.audit('note')"), "0"),
        ("script", build_script("return job.map({ sql: 'select 1' })"), "0"),
        ("script", build_script(&format!("db.transaction(() => {{ db.execute('{insert_sql}'); job.save(1) }})")), "1"),
    ] {
        test_db.create_job("locked", kind, &text);
        let (gate, canceler) = (Gate::close(&test_db), test_db.connect(&test_db.name));
        let run = test_db.query("select submit('locked')");
        gate.wait_for_waiters(1);
        canceler.query(&format!("begin; select cancel({run})"));
        gate.open();
        assert_eq!(test_db.run_text("sql", "select", "state"), "succeeded", "{text}");

        // The pause keeps the requeued run in the queue, where its counters are.
        test_db.query("select pause()");
        canceler.query("rollback");
        test_db.wait_for_rows(&format!("select attempt, failures, takeovers from _queue where id = {run}"), "2|0|0");
        assert!(test_db.query(&format!("select error from _attempt where run = {run}")).contains("locked its row"));
        test_db.query("select resume()");
        assert_eq!(test_db.wait_for_run(&run, "state"), "succeeded");
        let row_count = test_db.query("with gone as (delete from written returning n) select count(*) from gone");
        assert_eq!(row_count, expected_row_count, "{text}");
    }
}

#[test]
fn killed_script_process_is_a_takeover() {
    let test_db = TestDatabase::new();
    let daemon = test_db.start_daemon(&[]);
    test_db.create_job("victim", "script", "function run() { print('started'); job.sleep(job.attempt < 3 ? 1e6 : 0) }");
    crate::support::synchronization::wait_for_syntax_checks(&test_db);
    let run = test_db.query("select submit('victim')");
    for (attempt, signal) in [(1, Signal::KILL), (2, Signal::TERM)] {
        test_db.wait_for_rows("select max(attempt) from run_log", &attempt.to_string());
        let children = std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", daemon.pid())).unwrap();
        for child in children.split_whitespace() {
            kill_process(Pid::from_raw(child.parse().unwrap()).unwrap(), signal).unwrap();
        }
    }
    assert_eq!(test_db.wait_for_run(&run, "state, attempt"), "succeeded|3");
    assert_eq!(test_db.query("select count(*) from run_event where error ~ 'was killed'"), "2");
}

#[test]
fn idle_session_timeout_does_not_close_a_scripts_connection() {
    let test_db = TestDatabase::new();
    test_db.query("create table written (n int)");
    let _daemon = test_db.start_daemon(&[]);
    test_db.query(&format!("alter role {} set idle_session_timeout = '1s'", test_db.name));
    let script = "function run() {
        db.execute('insert into written values (1)'); job.sleep(1500);
        db.execute('reset all'); job.sleep(1500);
        return db.query('select count(*) from written')[0].count;
    }";
    assert_eq!(test_db.run_text("script", script, "state, attempt, result"), "succeeded|1|1");
}

#[test]
fn session_timeout_on_a_jobs_own_work_is_one_failure() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    let script = "function run() {
        db.execute('set idle_in_transaction_session_timeout = 200');
        try { db.transaction(() => { db.query('select 1'); job.sleep(3000); db.query('select 1') }) } catch {}
    }";
    test_db.create_job("idles", "script", script);
    assert_eq!(run_job(&test_db, "idles", "state, attempt, error ~ 'idle-in-transaction timeout'"), "failed|1|t");
    if test_db.query("select current_setting('transaction_timeout', true) is not null") == "t" {
        test_db.create_job("slow", "sql", "set transaction_timeout = 200; select pg_sleep(600)");
        assert_eq!(run_job(&test_db, "slow", "state, attempt, error ~ 'transaction timeout'"), "failed|1|t");
    }
}
