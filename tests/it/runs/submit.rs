//! Enqueueing runs with `submit`, `submit_many` and `submit_text`.

use crate::support::database::{SqlClient, TestDatabase};
use crate::support::synchronization::{GATE_SQL, Gate, run_conflicting_statements, wait_until_drained};

/// Creates a database with the job `note`, which inserts its params into the table `seen`.
fn create_database() -> TestDatabase {
    let test_db = TestDatabase::new();
    test_db.query("create table seen (position serial, params jsonb)");
    test_db.create_job("note", "sql", "insert into seen (params) values (pgjobd.params())");
    test_db
}

#[test]
fn submit_is_part_of_caller_transaction() {
    let test_db = create_database();
    let _daemon = test_db.start_daemon(&[]);
    test_db.query(r#"update job set params = '{"n": 0, "kept": true}'"#);
    test_db.query(r#"begin; select submit('note', '{"n": 1}'); rollback"#);
    let open_transaction = test_db.connect(&test_db.name);
    let late_run = open_transaction.query(r#"begin; select submit('note', '{"n": 2}')"#);
    let run_id = test_db.query(r#"select submit('note', '{"n": 3}', description => 'third')"#);
    assert_eq!(
        test_db.wait_for_run(
            &run_id,
            "state, trigger, description, attempt, exactly_once, row_count, run_by, run_ms <= total_ms"
        ),
        format!("succeeded|submit|third|1|t|1|{}|t", test_db.name)
    );
    assert_eq!(test_db.query("select params from seen"), r#"{"n": 3, "kept": true}"#);
    open_transaction.query("commit");
    assert_eq!(test_db.wait_for_run(&late_run, "state"), "succeeded");
    assert_eq!(test_db.query("select params -> 'n' from seen order by position"), "3\n2");
}

#[test]
fn invalid_submit_fails_with_specific_error() {
    let test_db = create_database();
    test_db.assert_query_fails("select submit('ntoe')", r#"there is no job "ntoe" (did you mean "note"?)"#);
    test_db.assert_query_fails("select submit_many('Note', '{}')", r#"did you mean "note""#);
    test_db.assert_query_fails("select submit(null)", "there is no job");
    test_db.assert_query_fails("select submit('note', '[1]')", "params must be a JSON object, not array");
    test_db.assert_query_fails("select submit_many('note', array['{}', '7']::jsonb[])", "not number");
    test_db.assert_query_fails("select submit('note', run_at => 'infinity')", "finite");
    test_db.assert_query_fails("select submit('note', key => repeat('k', 1001))", "at most 1000 bytes");
    test_db.assert_query_fails("select submit('note', version => 'abc')", r#"no text of version "abc""#);
    test_db.assert_query_fails("select submit('note', entry => 'f')", "this is SQL");
    test_db.assert_query_fails("select submit_text('python', 'pass')", "sql, script or typescript");
    test_db.assert_query_fails("select submit_text('sql', null)", "must not be null");
    assert_eq!(test_db.query("select count(*) from run"), "0");
}

#[test]
fn runs_start_by_priority_and_not_before_run_at() {
    let test_db = create_database();
    let future_run = test_db.query("select submit('note', run_at => now() + interval '1 day', priority => 99)");
    test_db.query("select submit('note', jsonb_build_object('n', p), priority => p) from unnest('{0,-2147483648,5,2147483647}'::int[]) p");
    let _daemon = test_db.start_daemon(&["--workers", "1"]);
    test_db.wait_for_rows("select params -> 'n' from seen order by position", "2147483647\n5\n0\n-2147483648");
    assert_eq!(test_db.query(&format!("select waiting_for like 'its time, %' from run where id = {future_run}")), "t");
    let due_time = test_db.query("select clock_timestamp() + interval '0.7 s'");
    let scheduled_run = test_db.query(&format!("select submit('note', run_at => '{due_time}')"));
    assert_eq!(
        test_db.wait_for_run(&scheduled_run, "state, started >= scheduled, scheduled"),
        format!("succeeded|t|{due_time}")
    );
}

#[test]
fn submit_many_returns_ids_in_input_order() {
    let test_db = create_database();
    let _daemon = test_db.start_daemon(&[]);
    assert_eq!(test_db.query("select submit_many('note', '{}'), submit_many('note', null)"), "{}|{}");
    test_db.query(
        "create table given as select * from unnest(submit_many('note', array(
             select jsonb_build_object('n', n) from generate_series(1, 2000) n))) with ordinality given (id, n)",
    );
    wait_until_drained(&test_db);
    assert_eq!(test_db.query("select count(*) from given join run using (id) where (params ->> 'n')::int = n"), "2000");
    assert_eq!(test_db.query("select count(*), count(distinct params) from seen"), "2000|2000");
}

#[test]
fn key_deduplicates_until_run_is_cleaned_up() {
    let test_db = create_database();
    test_db.create_job("other", "sql", "select 1");
    let submit_sql = "select submit('note', key => 'order 17')";
    let run_id = test_db.query(submit_sql);
    assert_eq!(test_db.query(submit_sql), run_id);
    assert_ne!(test_db.query("select submit('other', key => 'order 17')"), run_id);
    let _daemon = test_db.start_daemon(&[]);
    assert_eq!(test_db.wait_for_run(&run_id, "state, key"), "succeeded|order 17");
    assert_eq!(test_db.query(submit_sql), run_id);
    assert_eq!(test_db.query("select count(*) from seen"), "1");

    let (cleanup_result, new_run) =
        run_conflicting_statements(&test_db, &format!("select cleanup({run_id})"), submit_sql, "commit");
    assert_eq!(cleanup_result, "t");
    assert_eq!(test_db.wait_for_run(&new_run.unwrap(), &format!("state, id <> {run_id}")), "succeeded|t");
}

#[test]
fn concurrent_submit_with_same_key_waits_for_first_transaction() {
    let test_db = create_database();
    let format_submit_sql = |key| format!("select submit('note', key => '{key}')");
    let (first_result, second_result) =
        run_conflicting_statements(&test_db, &format_submit_sql("a"), &format_submit_sql("a"), "commit");
    assert_eq!(second_result, Ok(first_result));
    let (first_result, second_result) =
        run_conflicting_statements(&test_db, &format_submit_sql("b"), &format_submit_sql("b"), "rollback");
    assert_ne!(second_result, Ok(first_result));
    assert_eq!(test_db.query("select id from run where key = 'b'"), second_result.unwrap());
}

#[test]
fn key_deduplicates_while_run_is_archived() {
    let test_db = create_database();
    let _daemon = test_db.start_daemon(&[]);
    // Each caller resubmits a key until its run has succeeded, so some calls race with the run's move to `_history`.
    let resubmit_keys = |client: SqlClient| {
        for n in 0..40 {
            let submit_sql = format!(r#"select submit('note', '{{"n": {n}}}', key => '{n}')"#);
            let run_id = client.query(&submit_sql);
            while client.query(&format!("select state from run where id = {run_id}")) != "succeeded" {
                assert_eq!(client.query(&submit_sql), run_id);
            }
        }
    };
    std::thread::scope(|scope| {
        for client in [0; 2].map(|_| test_db.connect(&test_db.name)) {
            scope.spawn(|| resubmit_keys(client));
        }
    });
    assert_eq!(
        test_db.query("select count(*), count(distinct params), (select count(*) from run) from seen"),
        "40|40|40"
    );
}

#[test]
fn version_pins_earlier_text() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    test_db.create_job("answer", "sql", "select 1 as n");
    let first_run = test_db.query("select submit('answer')");
    let version = test_db.wait_for_run(&first_run, "version");
    test_db.create_job("answer", "sql", "select 2 as n");
    let get_run_result =
        |sql: &str| test_db.wait_for_run(&test_db.query(sql), &format!("result -> 0 -> 'n', version = '{version}'"));
    assert_eq!(get_run_result("select submit('answer')"), "2|f");
    assert_eq!(get_run_result(&format!("select submit('answer', version => '{version}')")), "1|t");
    assert_eq!(get_run_result(&format!("select run_as_new({first_run})")), "1|t");
    assert_eq!(get_run_result(&format!("select {first_run} where restart({first_run})")), "2|f");
}

#[test]
fn submit_text_and_entry_select_code_to_run() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    let run_id = test_db.query(r#"select submit_text(' SQL ', 'select pgjobd.params() -> ''a'' as a', '{"a": 5}')"#);
    assert_eq!(test_db.wait_for_run(&run_id, "state, job, result, version is null"), r#"succeeded||[{"a": 5}]|f"#);
    let text = "function run() { return 'run' } function twice(params) { return 2 * params.n }";
    test_db.create_job("two", "script", text);
    let get_outcome = |sql: &str| test_db.wait_for_run(&test_db.query(sql), "state, result");
    assert_eq!(get_outcome("select submit('two')"), r#"succeeded|"run""#);
    assert_eq!(get_outcome(r#"select submit('two', '{"n": 4}', entry => 'twice')"#), "succeeded|8");
    assert_eq!(
        get_outcome(&format!(r#"select submit_text('script', $${text}$$, '{{"n": 5}}', 'twice')"#)),
        "succeeded|10"
    );
    let error = test_db.wait_for_run(&test_db.query("select submit('two', entry => 'thrice')"), "state, error");
    assert!(error.starts_with("failed|") && error.contains("thrice"), "{error}");
    assert_eq!(test_db.query("select count(*) from job"), "1");
}

#[test]
fn parallel_runs_report_independent_progress() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    let gate = Gate::close(&test_db);
    let text =
        format!("select pgjobd.progress((pgjobd.params() ->> 'n')::int, 'at ' || pgjobd.params()::text); {GATE_SQL}");
    test_db.create_job("wide", "sql", &text);
    test_db.query("select submit('wide', jsonb_build_object('n', n)) from unnest('{10,20,300}'::int[]) n");
    gate.wait_for_waiters(3);
    test_db.wait_for_rows(
        "select state, progress, progress_message from run order by id",
        "running|10|at {\"n\": 10}\nrunning|20|at {\"n\": 20}\nrunning|100|at {\"n\": 300}",
    );
    test_db.query("select progress(50, 'outside a job')");
    gate.open();
    test_db.wait_for_rows("select distinct state, progress from run", "succeeded|100");
    assert_eq!(test_db.query("select count(*) from run_log"), "0");
}

#[test]
fn in_flight_claim_uses_text_committed_with_run() {
    let test_db = TestDatabase::new();
    test_db.create_job("j", "sql", "select 'old' as text");
    let _daemon = test_db.start_daemon(&[]);
    let deploy_client = test_db.connect(&test_db.name);
    deploy_client.query("begin; select from _node for update");
    let blocked_claim_sql =
        "select (select count(_notify_run_ready(0, id, 0)::text) from job), count(*) from pg_stat_activity
                       where datname = current_database() and wait_event_type = 'Lock' and query like '%_claim_runs(%'";
    test_db.wait_for_rows(blocked_claim_sql, "1|1");
    let run_id = deploy_client.query("select schedule('j', null, $$select 'new' as text$$); select submit('j')");
    deploy_client.query("commit");
    assert_eq!(test_db.wait_for_run(&run_id, "result"), r#"[{"text": "new"}]"#);
}
