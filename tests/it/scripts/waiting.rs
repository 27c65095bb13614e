//! `job.submit` and `job.wait`.

use crate::support::database::TestDatabase;
use crate::support::synchronization::{GATE_SQL, Gate, wait_until_drained};

const COUNTDOWN_SCRIPT: &str = "function run({ n }) {
    db.query('select 1');
    if (n === 0) return job.wait(job.submit('leaf')).result[0].n;
    const below = job.wait(job.submit('countdown', { n: n - 1 }));
    if (below.error) throw below.error;
    return below.result + 1;
}";

#[test]
fn waiting_does_not_deadlock_when_all_workers_and_connections_are_busy() {
    let test_db = TestDatabase::new();
    test_db.create_job("countdown", "script", COUNTDOWN_SCRIPT);
    test_db.create_job("leaf", "sql", "select 100 as n");
    test_db.query("update job set concurrency = 1 where name = 'leaf'");
    test_db.query(r#"select submit('countdown', '{"n": 2}', description => 'top') from generate_series(1, 12)"#);
    let _daemon = test_db.start_daemon(&["--workers", "2", "--max-connections", "1"]);
    wait_until_drained(&test_db);
    assert_eq!(test_db.query("select result, count(*) from run where description = 'top' group by 1"), "102|12");
    assert_eq!(test_db.query("select state, attempt, count(*) from run group by 1, 2"), "succeeded|1|48");
}

#[test]
fn script_can_wait_for_later_run_in_its_own_batch() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&["--workers", "1"]);
    test_db.create_job("quick", "script", "function run(p) { return p.waits ? job.wait(job.runId + 1).state : 0 }");
    test_db.query("select submit_many('quick', array_fill('{}'::jsonb, '{500}'))");
    wait_until_drained(&test_db);
    let run = test_db.query(r#"select (submit_many('quick', array['{"waits": true}', '{}', '{}']::jsonb[]))[1]"#);
    assert_eq!(test_db.wait_for_run(&run, "state, result"), r#"succeeded|"succeeded""#);
}

#[test]
fn waits_nest_at_most_sixteen_levels() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&["--workers", "1"]);
    test_db.create_job("countdown", "script", COUNTDOWN_SCRIPT);
    test_db.create_job("leaf", "sql", "select 100 as n");
    assert_eq!(
        test_db.wait_for_run(&test_db.query(r#"select submit('countdown', '{"n": 15}')"#), "state, result"),
        "succeeded|115"
    );
    let error = test_db.wait_for_run(&test_db.query(r#"select submit('countdown', '{"n": 16}')"#), "error");
    assert!(error.contains("more than 16 runs are waiting for one another"), "{error}");
}

#[test]
fn unsatisfiable_wait_is_rejected_or_times_out() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    let gate = Gate::close(&test_db);
    test_db.create_job("gated", "sql", GATE_SQL);
    for (body, expected) in [
        ("job.wait(job.runId)", "cannot wait for itself"),
        ("job.wait(999999)", "there is no run 999999"),
        ("db.transaction(() => job.wait(job.submit('gated')))", "inside db.transaction"),
        ("job.submit('gatde')", "did you mean \"gated\""),
        ("return job.wait(job.submit('gated', {}, { runAt: Date.now() + 1e8 }), 50).state", "waiting"),
    ] {
        let outcome = test_db.run_text("script", &format!("function run() {{ {body} }}"), "error, result");
        assert!(outcome.contains(expected), "{body}: {outcome}");
    }
    assert_eq!(test_db.query("select count(*) from run where job = 'gated'"), "1");

    test_db.create_job(
        "waits",
        "script",
        "function run() { return job.wait(job.submit('gated', {}, { key: 'k' })).state }",
    );
    let run = test_db.query("select submit('waits')");
    gate.wait_for_waiters(1);
    test_db.query("select cancel(id) from run where key = 'k'");
    assert_eq!(test_db.wait_for_run(&run, "result"), r#""canceled""#);
}
