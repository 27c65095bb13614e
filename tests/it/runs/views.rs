//! The views of runs: wait reasons, logs, events, metrics and search.

use crate::support::database::TestDatabase;
use crate::support::synchronization::{GATE_SQL, Gate, get_node_name, wait_until_drained};

#[test]
fn waiting_for_reports_each_wait_reason() {
    let test_db = TestDatabase::new();
    test_db.create_job("gated", "sql", GATE_SQL);
    let gate = Gate::close(&test_db);
    let [_, run_id] = [0; 2].map(|_| test_db.query("select submit('gated')"));
    let wait_for_reason = |pattern: &str| {
        test_db.wait_for_rows(
            &format!("select coalesce(substring(waiting_for, '^{pattern}'), waiting_for) from run where id = {run_id}"),
            pattern,
        );
    };
    wait_for_reason("a node: no daemon is running");
    assert_eq!(test_db.query("select problem from job_status"), "no daemon is running: start pgjobd serve");
    let _daemon = test_db.start_daemon(&["--workers", "1"]);
    gate.wait_for_waiters(1);
    wait_for_reason("a free worker");
    test_db.query("update job set concurrency = 1");
    wait_for_reason("a place under the concurrency limit of 1");
    test_db.query("delete from textresource");
    wait_for_reason("a fix to its job: its text is missing");
    test_db.query("update job set enabled = false");
    wait_for_reason("its job to be enabled");
    gate.open();
    test_db.wait_for_rows("select state, waiting_for is null from run order by id", "succeeded|t\nwaiting|f");
    test_db.create_job("gated", "sql", "select 1");
    test_db.query("update job set enabled = true");
    assert_eq!(test_db.wait_for_run(&run_id, "state"), "succeeded");
}

#[test]
fn script_log_and_progress_are_visible_while_running() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    let text = "function run() { logger.debug('d'); logger.warn('w {}', 1); logger.error('e'); job.progress(40, 'half'); job.sleep(1e6) }";
    test_db.create_job("talks", "script", text);
    test_db.query("select submit('talks')");
    test_db.wait_for_rows("select state, progress, progress_message from run", "running|40|half");
    assert_eq!(
        test_db.query("select level, message from run_log where level >= 'warn' order by id"),
        "warn|w 1\nerror|e"
    );
    assert_eq!(test_db.query("select count(*) from run_log"), "3");
}

#[test]
fn run_event_and_job_metrics_reflect_attempts() {
    let test_db = TestDatabase::new();
    let daemon = test_db.start_daemon(&["--workers", "3"]);
    let node = get_node_name(&daemon);
    assert_eq!(test_db.query("select name, workers, alive from node"), format!("{node}|3|t"));
    test_db.create_job(
        "third",
        "script",
        "function run(p) { job.sleep(20); if (job.attempt <= p.fails) throw 'no ' + job.attempt }",
    );
    test_db.query("update job set retries = 1");
    let run_ids = [0, 1, 2]
        .map(|failure_count| test_db.query(&format!(r#"select submit('third', '{{"fails": {failure_count}}}')"#)));
    test_db.query("select cancel(submit('third'))");
    wait_until_drained(&test_db);
    let list_events = |run_id: &str| {
        test_db.query(&format!(
            "select state, attempt, node = '{node}', substring(error, 'no \\d') from run_event where run = {run_id} order by at"
        ))
    };
    assert_eq!(list_events(&run_ids[0]), "waiting|0||\nrunning|1|t|\nsucceeded|1|t|");
    assert_eq!(list_events(&run_ids[2]), "waiting|0||\nrunning|1|t|\nwaiting|1|t|no 1\nrunning|2|t|\nfailed|2|t|no 2");
    assert_eq!(
        test_db.query(
            "select job, runs, failures, last_success = (select max(completed) from run where state = 'succeeded'),
                    mean_ms >= 20, p95_ms >= (select min(run_ms) from run), abs(sum_ms - 3 * mean_ms) < 0.001
             from job_metrics"
        ),
        "third|3|1|t|t|t|t"
    );
}

#[test]
fn search_finds_terms_in_params_results_errors_and_logs() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    test_db.create_job("say", "script", "function run(p) { if (p.log) print(atob(p.log)); if (p.error) throw atob(p.error); return p.result && atob(p.result) }");
    let submit_message = |param_name: &str, text: &str| {
        test_db.query(&format!("select submit('say', jsonb_build_object('{param_name}', encode('{text}', 'base64')))"))
    };
    let log_run = submit_message("log", "Timeout on order 17");
    submit_message("error", "timeout, will retry");
    submit_message("result", "order 18 timeout 100%");
    test_db.query(r#"select submit('say', '{"timeout": "a_b"}')"#);
    wait_until_drained(&test_db);
    let search_fields =
        |arguments: &str| test_db.query(&format!("select string_agg(place, ' ' order by id) from search({arguments})"));
    assert_eq!(search_fields("'TIMEOUT'"), "log error result params");
    assert_eq!(search_fields("'timeout order'"), "log result");
    assert_eq!(search_fields("'+timeout -retry -\"order 17\"'"), "result params");
    assert_eq!(search_fields("'\"timeout order\"'"), "");
    assert_eq!([search_fields("'%'"), search_fields("'_'"), search_fields(r"'\'")], ["result", "params", ""]);
    assert_eq!(search_fields(&format!("'timeout', {log_run}")), "log");
    test_db.assert_query_fails("select search('-retry')", "needs a term that must occur");
}

#[test]
fn run_queries_use_history_indexes() {
    let test_db = TestDatabase::new();
    test_db.query(
        "insert into _history (id, created, scheduled, completed, priority, attempt, warnings, state, job, owner, trigger,
                               run_by, run_as, params)
         select n, at, at, at, 0, 1, 0, case when n % 5000 = 0 then 'failed' else 'succeeded' end, 'job' || n / 100,
                user, 'submit', 'role' || n / 100, user, '{}'
         from generate_series(1, 100000) n, lateral (select timestamptz '2030-01-01Z' + n * interval '1 minute') t (at)",
    );
    test_db.query("vacuum analyze _history");
    for query in [
        "* from run order by id desc limit 5",
        "* from run where job = 'job7' order by id desc limit 5",
        "count(*) from run where job = 'job7'",
        "count(*) from run where state = 'failed'",
        "count(*) from run where state = 'waiting'",
        "count(*) from run where run_by = 'role7'",
        "count(*) from run where created between '2030-01-09Z' and '2030-01-09 01:00Z'",
        "* from run_event where run = 7",
        "* from job_metrics where job = 'job7'",
    ] {
        let plan = test_db.query(&format!("explain select {query}"));
        assert!(plan.contains("_history") && !plan.contains("Seq Scan on _history"), "{query}\n{plan}");
    }
    let plan = test_db.query("explain select * from run where id <= 1000");
    assert!(!plan.contains("JIT"), "{plan}");
}

#[test]
fn job_status_finds_last_run_regardless_of_age() {
    let test_db = TestDatabase::new();
    for job in ["busy", "never", "rare", "renamed"] {
        test_db.create_job(job, "sql", "select");
    }
    test_db.query(
        "insert into _history (id, created, scheduled, completed, job_id, priority, attempt, warnings, state, job, owner,
                               trigger, run_by, run_as)
         select r.id, now(), now(), now(), j.id, 0, 1, 0, r.state, j.name, j.owner, 'schedule', j.owner, j.owner
         from job j join (values
             (1, 'rare', 'succeeded'), (2, 'rare', 'failed'), (3, 'renamed', 'canceled'), (4, 'busy', 'failed'),
             (997, 'busy', 'failed'), (998, 'busy', 'succeeded'), (999, 'busy', 'skipped'), (1000, 'rare', 'skipped')
         ) r (id, name, state) using (name);
         update job set name = 'z' where name = 'renamed'",
    );
    assert_eq!(
        test_db.query("select name, last_run_id, last_state from job_status order by name"),
        "busy|998|succeeded\nnever||\nrare|2|failed\nz|3|canceled"
    );
}
