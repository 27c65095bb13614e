//! Which failures are retried, and with what delay.

use crate::support::database::TestDatabase;
use crate::support::synchronization::{GATE_SQL, Gate};

#[test]
fn failed_run_is_retried_with_backoff_and_original_text() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    test_db.query("create table effect (); create sequence tries");
    test_db.create_job("third", "sql", "insert into effect default values; select 1 / (nextval('tries') / 3)");
    test_db.create_job("never", "sql", "select 1 / 0");
    test_db.query("update job set retries = 2");
    let [recovering_run, failing_run] = ["third", "never"].map(|job| test_db.query(&format!("select submit('{job}')")));
    test_db.wait_for_rows(&format!("select attempt > 0 from run where id = {failing_run}"), "t");
    test_db.create_job("never", "sql", "select 1");
    assert_eq!(
        test_db.wait_for_run(&recovering_run, "state, attempt, error, (select count(*) from effect)"),
        "succeeded|3||1"
    );
    assert_eq!(test_db.wait_for_run(&failing_run, "state, attempt, error"), "failed|3|never:1:1: division by zero");
    let backoff_sql = format!(
        "select next.at - failed.at >= failed.attempt * interval '1 s' from run_event failed join run_event next using (run)
         where run = {recovering_run} and failed.error is not null and (next.state, next.attempt) = ('running', failed.attempt + 1)"
    );
    assert_eq!(test_db.query(&backoff_sql), "t\nt");
}

#[test]
fn retry_delay_doubles_up_to_one_hour_with_25_percent_jitter() {
    let delay_range_sql = "select failures, min(s) >= base and max(s) <= 1.25 * base and max(s) - min(s) > 0.15 * base
                  from (values (0, 1), (1, 2), (5, 32), (11, 2048), (12, 3600), (2147483647, 3600)) v (failures, base),
                       generate_series(1, 200) n, extract(epoch from _compute_retry_delay(failures + 0 * n)) s
                  group by failures, base order by 1";
    assert_eq!(TestDatabase::new().query(delay_range_sql), "0|t\n1|t\n5|t\n11|t\n12|t\n2147483647|t");
}

#[test]
fn timed_out_run_is_retried_and_update_run_skips_backoff() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    let gate = Gate::close(&test_db);
    test_db.create_job("slow", "sql", GATE_SQL);
    test_db.query("update job set retries = 1, timeout = '0.2 s'");
    let run_id = test_db.query("select submit('slow')");
    assert_eq!(
        test_db.wait_for_run(&run_id, "state, attempt, error"),
        "failed|2|timed out after 200ms (the job's timeout)"
    );
    gate.wait_for_waiters(0);

    test_db.query("update job set retries = 100");
    let run_id = test_db.query("select submit('slow')");
    // Without `update_run`, the retry delays before the tenth attempt total more than eight minutes.
    test_db.wait_for_rows(
        &format!("select update_run(id, run_at => now()) is not null and attempt >= 10 from run where id = {run_id}"),
        "t",
    );
}

#[test]
fn third_lost_connection_fails_run() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    let gate = Gate::close(&test_db);
    test_db.create_job("sql", "sql", GATE_SQL);
    test_db.create_job(
        "script",
        "script",
        &format!("function run() {{ try {{ db.query('{GATE_SQL}') }} catch (e) {{}} }}"),
    );
    test_db.query("update job set retries = 5 where name = 'sql'; select submit(name) from job");
    for attempt in 1..=3 {
        test_db.wait_for_rows("select distinct state, attempt from run", &format!("running|{attempt}"));
        gate.terminate_waiters(2);
    }
    test_db.wait_for_rows(
        "select distinct state, attempt, error like 'lost the connection%third takeover' from run",
        "failed|3|t",
    );
}

#[test]
fn takeover_consumes_no_retry_and_respects_on_crash_fail() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    let gate = Gate::close(&test_db);
    for name in ["again", "once"] {
        test_db.create_job(name, "sql", &format!("{GATE_SQL}; select 1 / 0"));
    }
    test_db.query("update job set retries = 1, on_crash = case name when 'once' then 'fail' end");
    let [retried_run, fail_on_crash_run] =
        ["again", "once"].map(|job| test_db.query(&format!("select submit('{job}')")));
    gate.terminate_waiters(2);
    assert_eq!(
        test_db.wait_for_run(&fail_on_crash_run, "state, attempt, error like '%and on_crash is fail'"),
        "failed|1|t"
    );
    gate.open();
    assert_eq!(test_db.wait_for_run(&retried_run, "state, attempt, error like '%division by zero'"), "failed|3|t");
}
