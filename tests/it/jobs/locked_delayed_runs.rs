//! A sequential job's order while an open transaction holds a run that has become due.

use crate::support::database::TestDatabase;

#[test]
fn sequential_job_does_not_pass_a_locked_delayed_run() {
    let test_db = TestDatabase::new();
    test_db.create_job("ordered", "sql", "select 1");
    test_db.query("update job set concurrency = 1");
    let runs = test_db.query("select submit('ordered', run_at => now() + interval '1 day') from generate_series(1, 3)");
    let first_run = runs.lines().next().unwrap();
    test_db.query("update _queue set due = now()");
    let open_transaction = test_db.connect(&test_db.name);
    let pid = open_transaction.query(&format!("begin; select cancel({first_run}); select pg_backend_pid()"));

    let _daemon = test_db.start_daemon(&[]);
    let reason = format!("the open transaction of backend {pid}, which has changed run {first_run}");
    test_db.wait_for_rows("select distinct waiting_for from run", &reason);
    assert_eq!(test_db.run_text("sql", "select 1", "state"), "succeeded");
    assert_eq!(test_db.query("select distinct state from run where job = 'ordered'"), "waiting");

    open_transaction.query("rollback");
    test_db.wait_for_rows("select id from run where job = 'ordered' and state = 'succeeded' order by started", &runs);
}
