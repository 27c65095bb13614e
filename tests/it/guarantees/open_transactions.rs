//! A user's open transaction delays the runs that it has locked, and no others.

use crate::support::database::{SqlClient, TestDatabase};
use crate::support::synchronization::{GATE_SQL, Gate, wait_until_drained};
use crate::support::tenants::Role;

/// Runs `sql` in a transaction that stays open. Returns the connection and its backend pid.
fn begin_transaction(test_db: &TestDatabase, sql: &str) -> (SqlClient, String) {
    let connection = test_db.connect(&test_db.name);
    let pid = connection.query(&format!("begin; {sql}; select pg_backend_pid()"));
    (connection, pid)
}

#[track_caller]
fn assert_other_tenant_progresses(test_db: &TestDatabase) {
    let tenant = Role::create_tenant(test_db, "other");
    tenant.query(
        "select schedule('other', 'every 1 second', 'select 1'); select submit('other') from generate_series(1, 50)",
    );
    tenant.wait_for_rows("select count(*) from run where trigger = 'submit' and state = 'succeeded'", "50");
    tenant.wait_for_rows("select count(*) > 1 from run where trigger = 'schedule' and state = 'succeeded'", "t");
}

fn run_doctor(test_db: &TestDatabase) -> String {
    String::from_utf8(test_db.build_command(&test_db.name).arg("doctor").output().unwrap().stdout).unwrap()
}

#[test]
fn uncommitted_cancel_of_large_map_delays_no_other_run() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    test_db.create_job(
        "wide",
        "script",
        "function run() { db.query('select pgjobd.pause()'); return job.map({ sql: 'select generate_series(1, 30000)' }); }
         function map() {}",
    );
    let parent_run = test_db.query("select submit('wide')");
    test_db.wait_for_rows(&format!("select count(*) from run where parent = {parent_run}"), "30000");
    let (open_transaction, pid) = begin_transaction(&test_db, &format!("select cancel({parent_run})"));
    test_db.query("select resume()");
    test_db.wait_for_rows(
        &format!("select count(*) >= 2500 from run where parent = {parent_run} and state = 'running'"),
        "t",
    );

    assert_other_tenant_progresses(&test_db);
    let report = run_doctor(&test_db);
    assert!(report.contains(&format!("backend {pid} holds a lock")), "{report}");
    open_transaction.query("rollback");
    wait_until_drained(&test_db);
    assert_eq!(
        test_db.query("select state, attempt, count(*) from run where job = 'wide' group by 1, 2"),
        "succeeded|1|30001"
    );
}

#[test]
fn uncommitted_cancel_of_running_runs_frees_their_workers() {
    for (end_sql, expected) in [("commit", "canceled|4|0"), ("rollback", "succeeded|4|4")] {
        let test_db = TestDatabase::new();
        let _daemon = test_db.start_daemon(&["--workers", "4"]);
        let gate = Gate::close(&test_db);
        test_db.query("create table effect ()");
        test_db.create_job("slow", "sql", &format!("{GATE_SQL}; insert into effect default values"));
        test_db.query("select submit('slow') from generate_series(1, 4)");
        gate.wait_for_waiters(4);
        let (open_transaction, _) = begin_transaction(&test_db, "select cancel(id) from run");
        gate.open();

        assert_other_tenant_progresses(&test_db);
        open_transaction.query(end_sql);
        test_db.wait_for_rows(
            "select state, count(*), (select count(*) from effect) from run where job = 'slow' group by 1",
            expected,
        );
    }
}

#[test]
fn uncommitted_change_of_after_delays_only_that_job() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    for name in ["extract", "audit", "report"] {
        test_db.create_job(name, "script", "function run() { return job.runId; }");
    }
    test_db.query("select schedule('nightly', 'every 1 second', 'select 1')");
    test_db.query("update job set after = '{extract}' where name in ('report', 'nightly')");
    let (open_transaction, _) =
        begin_transaction(&test_db, "update job set after = '{extract, audit}' where name in ('report', 'nightly')");

    test_db.query("select submit_many('extract', array_fill('{}'::jsonb, '{12000}'))");
    test_db.wait_for_rows("select count(*) from run where job = 'extract' and state = 'succeeded'", "12000");
    assert_other_tenant_progresses(&test_db);
    assert_eq!(test_db.query("select count(*) from run where job = 'report'"), "0");
    open_transaction.query("rollback");
    test_db.wait_for_rows("select state from run where job = 'report'", "succeeded");
    test_db.wait_for_rows("select count(*) > 0 from run where job = 'nightly' and state = 'succeeded'", "t");
}

#[test]
fn sequential_job_does_not_skip_locked_run() {
    let test_db = TestDatabase::new();
    test_db.query("create table effect (position serial, n integer)");
    test_db.create_job("ordered", "sql", "insert into effect (n) values ((pgjobd.params() -> 'n')::integer)");
    test_db.query("update job set concurrency = 1");
    let run_ids = test_db.query("select submit('ordered', jsonb_build_object('n', n)) from generate_series(1, 5) n");
    let second_run = run_ids.lines().nth(1).unwrap();
    let (open_transaction, pid) =
        begin_transaction(&test_db, &format!("select update_run({second_run}, priority => 0)"));
    let _daemon = test_db.start_daemon(&[]);
    test_db.wait_for_rows(
        "select distinct waiting_for from run where job = 'ordered' and state = 'waiting'",
        &format!("the open transaction of backend {pid}, which has changed run {second_run}"),
    );
    assert_other_tenant_progresses(&test_db);
    assert_eq!(test_db.query("select array_agg(n) from effect"), "{1}");

    open_transaction.query("commit");
    test_db.wait_for_rows("select array_agg(n order by position) from effect", "{1,2,3,4,5}");
}

#[test]
fn health_check_and_doctor_report_table_lock() {
    let test_db = TestDatabase::new();
    let daemon = test_db.start_daemon(&[]);
    let tenant = Role::create_tenant(&test_db, "shop");
    let pid = tenant.query("begin; lock table pgjobd.job; select pg_backend_pid()");
    let expected = format!("backend {pid} holds a lock on pgjobd.job in ACCESS EXCLUSIVE mode");

    daemon.wait_for_log(&format!("cannot run jobs: {expected}"));
    let (status, body) = daemon.send_request("GET", "/healthcheck").unwrap();
    assert!(status == 500 && body.contains(&expected), "{status} {body}");
    let report = run_doctor(&test_db).split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(report.contains(&format!("fault locks no job can run: {expected}")), "{report}");
    tenant.query("commit");
    daemon.wait_for_health(true);
}
