//! Operations on existing runs: cancel, update, restart, cleanup, wait and pause.

use crate::support::database::{SqlClient, TestDatabase};
use crate::support::synchronization::{GATE_SQL, Gate, run_conflicting_statements, wait_until_drained};

fn create_database() -> TestDatabase {
    let test_db = TestDatabase::new();
    test_db.query("create table effect (run bigint default current_setting('pgjobd.run')::bigint)");
    test_db.create_job("effect", "sql", "insert into effect default values");
    test_db.create_job("gated", "sql", &format!("insert into effect default values; {GATE_SQL}"));
    test_db
}

#[test]
fn cancel_waiting_run_sets_state_canceled() {
    let test_db = create_database();
    let run_id = test_db.query("select submit('effect')");
    test_db.query(&format!("begin; select cancel({run_id}); rollback"));
    assert_eq!(test_db.query("select state from run"), "waiting");
    assert_eq!(
        test_db.query(&format!("select cancel({run_id}), cancel({run_id}), cancel(-1), cancel(null)")),
        "t|f|f|f"
    );
    assert_eq!(test_db.query("select state, attempt, started, completed is null from run"), "canceled|0||f");
    let _daemon = test_db.start_daemon(&[]);
    let finished_run = test_db.query("select submit('effect')");
    test_db.wait_for_run(&finished_run, "id");
    assert_eq!(test_db.query(&format!("select cancel({finished_run})")), "f");
    assert_eq!(test_db.query("select id, state from run join effect on run = id"), format!("{finished_run}|succeeded"));
}

#[test]
fn cancel_interrupts_running_sql_and_scripts_on_any_node() {
    let test_db = create_database();
    let _nodes = [0; 2].map(|_| test_db.start_daemon(&["--workers", "3"]));
    let gate = Gate::close(&test_db);
    let cancel_ignoring_sql = format!(
        "do $$ begin loop begin {}; exception when query_canceled then null; end; end loop; end $$",
        GATE_SQL.replace("select", "perform")
    );
    test_db.create_job("ignores_cancel", "sql", &cancel_ignoring_sql);
    test_db.create_job("loops", "script", "function run() { logger.info('in'); for (;;) {} }");
    test_db.create_job("sleeps", "script", "function run() { logger.info('in'); job.sleep(1e6) }");
    let text = "function run() { db.transaction(() => db.execute('insert into effect default values; GATE')) }";
    test_db.create_job("queries", "script", &text.replace("GATE", GATE_SQL));
    test_db.query("update job set retries = 3; select submit(name) from job where name <> 'effect'");
    gate.wait_for_waiters(3);
    test_db.wait_for_rows("select count(*) from run_log", "2");
    assert_eq!(test_db.query("select count(distinct node) from run"), "2");

    assert_eq!(test_db.query("select bool_and(cancel(id)) from run"), "t");
    test_db.wait_for_rows("select state, error, attempt, count(*) from run group by 1, 2, 3", "canceled|canceled|1|5");
    gate.wait_for_waiters(0);
    gate.open();
    let next_run = test_db.query("select submit('gated')");
    assert_eq!(test_db.wait_for_run(&next_run, "state"), "succeeded");
    assert_eq!(test_db.query("select run from effect"), next_run);
}

#[test]
fn uncommitted_cancel_determines_outcome_of_finishing_run() {
    let test_db = create_database();
    let _daemon = test_db.start_daemon(&[]);
    for (end_sql, expected) in [("commit", "canceled|0"), ("rollback", "succeeded|1")] {
        let (gate, caller) = (Gate::close(&test_db), test_db.connect(&test_db.name));
        let run_id = test_db.query("select submit('gated')");
        gate.wait_for_waiters(1);
        assert_eq!(caller.query(&format!("begin; select cancel({run_id})")), "t");
        gate.open();
        test_db.wait_for_rows(
            "select count(*) from pg_stat_activity where datname = current_database() and wait_event = 'transactionid'",
            "1",
        );
        assert_eq!(test_db.wait_for_run(&test_db.query("select submit('effect')"), "state"), "succeeded");
        caller.query(end_sql);
        assert_eq!(test_db.wait_for_run(&run_id, "state, (select count(*) from effect where run = id)"), expected);
    }
}

#[test]
fn cancel_return_value_matches_state_and_effect_under_race() {
    let test_db = create_database();
    let _daemon = test_db.start_daemon(&[]);
    test_db.query("create table cancel_result (id bigint, canceled boolean)");
    // The delay increases when `cancel` succeeds and decreases when it is too late, so it converges on the run's commit
    // time.
    let mut delay_seconds = 0.002;
    for _ in 0..150 {
        let run_id = test_db.query("select submit('effect')");
        let cancel_sql = format!(
            "select pg_sleep({delay_seconds}); insert into cancel_result values ({run_id}, cancel({run_id})) returning canceled"
        );
        delay_seconds = if test_db.query(&cancel_sql) == "t" { delay_seconds * 1.3 } else { delay_seconds / 1.3 };
    }
    wait_until_drained(&test_db);
    assert_eq!(
        test_db.query("select distinct canceled, state, (select count(*) from effect where run = id) from cancel_result join run using (id) order by 1"),
        "f|succeeded|1\nt|canceled|0"
    );
}

#[test]
fn update_run_changes_only_waiting_run() {
    let test_db = create_database();
    let _daemon = test_db.start_daemon(&[]);
    let gate = Gate::close(&test_db);
    let run_id = test_db.query(r#"select submit('gated', '{"a": 1}', now() + interval '1 day')"#);
    assert_eq!(test_db.query(&format!(r#"select update_run({run_id}, '{{"b": 2}}', priority => 4)"#)), "t");
    assert_eq!(test_db.query("select state, params, priority, scheduled > now() from run"), r#"waiting|{"b": 2}|4|t"#);
    test_db.assert_query_fails(&format!("select update_run({run_id}, '1')"), "JSON object");
    assert_eq!(test_db.query(&format!("select update_run({run_id}, run_at => now())")), "t");
    gate.wait_for_waiters(1);
    assert_eq!(test_db.query(&format!("select update_run({run_id}, '{{}}'), update_run(-1, '{{}}')")), "f|f");
    gate.open();
    assert_eq!(test_db.wait_for_run(&run_id, "state, params, priority"), r#"succeeded|{"b": 2}|4"#);
    assert_eq!(test_db.query(&format!("select update_run({run_id}, '{{}}')")), "f");
}

#[test]
fn restart_reuses_id_and_run_as_new_allocates_new_id() {
    let test_db = create_database();
    let _daemon = test_db.start_daemon(&[]);
    test_db.create_job("flaky", "sql", "do $$ begin raise notice 'trying'; end $$; select count(*) as n from missing");
    let run_id = test_db.query(r#"select submit('flaky', '{"a": 1}', key => 'k', priority => 3)"#);
    assert_eq!(test_db.wait_for_run(&run_id, "state"), "failed");
    test_db.query("create table missing (); select pause()");
    assert_eq!(test_db.query(&format!("select restart({run_id}), restart({run_id})")), "t|f");
    assert_eq!(
        test_db.query("select state, error, attempt, completed, (select count(*) from run_log) from run"),
        "waiting||0||0"
    );
    assert_eq!(test_db.query("select submit('flaky', key => 'k')"), run_id);
    test_db.query("select resume()");
    assert_eq!(test_db.wait_for_run(&run_id, "state, error, result, attempt"), r#"succeeded||[{"n": 0}]|1"#);

    let new_run = test_db.query(&format!("select run_as_new({run_id})"));
    assert_eq!(
        test_db.wait_for_run(&new_run, &format!("id > {run_id}, job, params, priority, key")),
        r#"t|flaky|{"a": 1}|3|"#
    );
    test_db.assert_query_fails("select restart(-1)", "there is no run -1");
    test_db.assert_query_fails("select run_as_new(-1)", "there is no run -1");
    test_db.query("delete from job");
    test_db.assert_query_fails(&format!("select restart({run_id})"), "was deleted");
}

#[test]
fn concurrent_restarts_each_execute_run_once() {
    let test_db = create_database();
    let _daemon = test_db.start_daemon(&[]);
    let run_id = test_db.query("select submit('effect')");
    let restart_sql = format!("select restart({run_id})");
    let restart_repeatedly = |client: SqlClient| {
        std::iter::repeat_with(|| client.query(&restart_sql)).filter(|result| result == "t").take(60).count()
    };
    let restart_count: usize = std::thread::scope(|scope| {
        let callers =
            [0; 2].map(|_| test_db.connect(&test_db.name)).map(|client| scope.spawn(|| restart_repeatedly(client)));
        callers.into_iter().map(|caller| caller.join().unwrap()).sum()
    });
    assert_eq!(
        test_db.wait_for_run(&run_id, "state, (select count(*) from effect)"),
        format!("succeeded|{}", restart_count + 1)
    );
}

#[test]
fn cleanup_deletes_only_data_of_given_finished_run() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    let text = "function run() { logger.info('a'); job.progress(1, 'b'); job.emit(1); if (job.attempt < 2) throw 'c' }";
    test_db.create_job("wordy", "script", text);
    test_db.query("update job set retries = 1");
    let [run_id, other_run] = ["a", "b"].map(|key| test_db.query(&format!("select submit('wordy', key => '{key}')")));
    let waiting_run = test_db.query("select submit('wordy', run_at => now() + interval '1 day')");
    assert_eq!([&run_id, &other_run].map(|run_id| test_db.wait_for_run(run_id, "state")), ["succeeded"; 2]);
    assert_eq!(
        test_db.query(&format!("select cleanup({waiting_run}), cleanup({run_id}), cleanup({run_id}), cleanup(-1)")),
        "f|t|t|t"
    );
    for table in ["_log", "_attempt", "_progress", "_output", "_key"] {
        assert_eq!(test_db.query(&format!("select distinct run from {table}")), other_run, "{table}");
    }
    assert_eq!(test_db.query("select id from run order by id"), format!("{other_run}\n{waiting_run}"));
}

#[test]
fn concurrent_restart_and_cleanup_are_serialized() {
    let test_db = create_database();
    let run_id = test_db.query("select id from submit('effect') id where cancel(id)");
    let [restart_sql, cleanup_sql] = ["restart", "cleanup"].map(|name| format!("select {name}({run_id})"));
    assert_eq!(
        run_conflicting_statements(&test_db, &restart_sql, &cleanup_sql, "commit"),
        ("t".into(), Ok("f".into()))
    );
    assert_eq!(test_db.query(&format!("select cancel({run_id})")), "t");
    let (cleanup_result, restart_result) = run_conflicting_statements(&test_db, &cleanup_sql, &restart_sql, "commit");
    assert!(cleanup_result == "t" && restart_result.unwrap_err().contains("there is no run"));
    assert_eq!(test_db.query("select count(*) from run"), "0");
}

#[test]
fn wait_returns_outcome_without_holding_snapshot() {
    let test_db = create_database();
    let _daemon = test_db.start_daemon(&[]);
    let gate = Gate::close(&test_db);
    test_db.create_job("slow", "script", &format!("function run() {{ db.query('{GATE_SQL}'); return 42 }}"));
    test_db.query("update job set enabled = false");
    let run_id = test_db.query("select submit('slow')");
    assert_eq!(test_db.query(&format!("call wait({run_id}, '0.05 s')")), "waiting||");
    test_db
        .connect(&test_db.name)
        .assert_query_fails(&format!("begin; call wait({run_id})"), "pgjobd.wait cannot run inside a transaction");

    let waiter = test_db.connect(&test_db.name);
    let from_clause = format!("from pg_stat_activity where pid = {}", waiter.query("select pg_backend_pid()"));
    let wait_sql = format!("call wait({run_id})");
    let waiter = std::thread::spawn(move || waiter.query(&wait_sql));
    test_db.wait_for_rows(&format!("select wait_event {from_clause}"), "PgSleep");
    let xid = test_db.query("select pg_current_xact_id()::xid");
    test_db.wait_for_rows(&format!("select coalesce(age(backend_xmin) < age('{xid}'::xid), false) {from_clause}"), "t");
    test_db.query("update job set enabled = true");
    gate.wait_for_waiters(1);
    gate.open();
    assert_eq!(waiter.join().unwrap(), "succeeded|42|");

    let failing_run = test_db.query("select submit_text('sql', 'select 1 / 0')");
    let outcome = test_db.query(&format!("call wait({failing_run})"));
    assert!(outcome.starts_with("failed||") && outcome.contains("division by zero"), "{outcome}");
    test_db.assert_query_fails("call wait(-1)", "there is no run -1");
}

#[test]
fn pause_prevents_new_starts_on_all_nodes() {
    let test_db = create_database();
    let _nodes = [0; 2].map(|_| test_db.start_daemon(&[]));
    let gate = Gate::close(&test_db);
    let running_run = test_db.query("select submit('gated')");
    gate.wait_for_waiters(1);
    test_db.query("select schedule('tick', 'every 1 second', 'select 1')");
    test_db.wait_for_rows("select last_state from job_status where name = 'tick'", "succeeded");
    test_db.query("select pause('upgrade')");
    let pause_time = test_db.query("select clock_timestamp()");
    let run_id = test_db.query("select submit('effect')");
    gate.open();
    assert_eq!(test_db.wait_for_run(&running_run, "state"), "succeeded");
    test_db
        .wait_for_rows(&format!("select min(heartbeat) > '{pause_time}'::timestamptz + interval '3 s' from node"), "t");
    let reason = "paused (upgrade) until pgjobd.resume()";
    assert_eq!(test_db.query(&format!("select waiting_for from run where id = {run_id}")), reason);
    assert_eq!(test_db.query("select distinct enabled, problem from job_status"), format!("t|{reason}"));
    assert_eq!(
        test_db.query(&format!("select count(*) from run where scheduled > '{pause_time}' and state <> 'waiting'")),
        "0"
    );

    test_db.query("select resume()");
    assert_eq!(test_db.wait_for_run(&run_id, "state"), "succeeded");
    test_db.wait_for_rows("select count(*) from run where state = 'skipped' and error = 'missed during a pause'", "1");

    test_db.assert_query_fails("select pause('late', now() - interval '1 s')", "in the past");
    test_db.query("select pause(until => now() + interval '1 hour')");
    let run_id = test_db.query("select submit('effect')");
    test_db.query("update _setting set paused_until = paused_until - interval '59 minutes 59 seconds'");
    assert_eq!(test_db.wait_for_run(&run_id, "state, started >= (select paused_until from _setting)"), "succeeded|t");
}
