//! `after` dependencies, and the errors in a dependency graph.

use super::{create_dataset, create_subscription, refresh_job, wait_until_idle};
use crate::support::database::TestDatabase;

const REPORT_COUNT_SQL: &str = "select count(*) from run where job = 'report'";

/// Creates `report`, which depends on `a` and `b`. Both return their run's id.
fn create_report_with_two_upstreams(test_db: &TestDatabase) {
    for name in ["a", "b"] {
        test_db.create_job(name, "script", "function run() { return job.runId; }");
    }
    test_db.create_job("report", "sql", "select pgjobd.upstream('a') as a, pgjobd.upstream('b') as b");
    test_db.query("update job set after = '{a, \" b \", a}' where name = 'report'");
}

/// Fires the job's next tick immediately, and returns its time, which is later than that of every earlier tick.
fn fire_tick(test_db: &TestDatabase) -> String {
    test_db.wait_for_rows("select count(*) from _schedule where next_tick > now()", "1");
    let tick_time = test_db.query("update _schedule set next_tick = now() returning next_tick");
    test_db.query("select _notify_nodes('ticks')");
    test_db.wait_for_rows("select last_tick from _schedule", &tick_time);
    tick_time
}

#[test]
fn job_runs_when_all_upstream_jobs_have_succeeded_since_its_last_start() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    create_report_with_two_upstreams(&test_db);
    let [_, run_a] = [0; 2].map(|_| refresh_job(&test_db, "a", "id"));
    assert_eq!(test_db.query(REPORT_COUNT_SQL), "0");
    let run_b = refresh_job(&test_db, "b", "id");
    assert_eq!(
        test_db.query("select trigger, result from run where job = 'report'"),
        format!(r#"upstream|[{{"a": {run_a}, "b": {run_b}}}]"#)
    );

    refresh_job(&test_db, "b", "id");
    assert_eq!(test_db.query(REPORT_COUNT_SQL), "1");
    refresh_job(&test_db, "report", "id");
    refresh_job(&test_db, "a", "id");
    assert_eq!(test_db.query(REPORT_COUNT_SQL), "2", "b has not succeeded since the submitted run started");
    refresh_job(&test_db, "b", "id");
    assert_eq!(test_db.query(REPORT_COUNT_SQL), "3");
}

#[test]
fn upstream_failure_submits_no_run() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    create_report_with_two_upstreams(&test_db);
    test_db.create_job("b", "sql", "select 1 / 0");
    assert_eq!([refresh_job(&test_db, "a", "state"), refresh_job(&test_db, "b", "state")], ["succeeded", "failed"]);
    assert_eq!(test_db.query(REPORT_COUNT_SQL), "0");
}

#[test]
fn waiting_run_coalesces_successes_and_reads_latest() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    test_db.create_job("a", "script", "function run() { return job.runId; }");
    test_db.create_job("report", "script", "function run() { return job.upstream('a'); }");
    test_db.query("update job set after = '{a}', enabled = false where name = 'report'");
    let [_, _, last_run] = [0; 3].map(|_| test_db.wait_for_run(&test_db.query("select submit('a')"), "id"));
    test_db.query("update job set enabled = true");
    wait_until_idle(&test_db);
    assert_eq!(test_db.query("select result from run where job = 'report'"), last_run);
}

#[test]
fn concurrent_successes_on_two_nodes_submit_job_once() {
    let test_db = TestDatabase::new();
    let _daemons = [0; 2].map(|_| test_db.start_daemon(&["--workers", "1"]));
    create_report_with_two_upstreams(&test_db);
    for iteration in 1..=25 {
        test_db.query("select submit('a'), submit('b')");
        wait_until_idle(&test_db);
        assert_eq!(test_db.query(REPORT_COUNT_SQL), iteration.to_string());
    }
}

#[test]
fn tick_waits_for_upstream_and_is_skipped_at_next_tick() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    create_report_with_two_upstreams(&test_db);
    test_db.query("update job set interval = 'every 3000 days' where name = 'report'");
    let run_job = |job: &str| test_db.wait_for_run(&test_db.query(&format!("select submit('{job}')")), "id");
    let wait_reason_sql = "select waiting_for from run where state = 'waiting'";

    run_job("a");
    run_job("b");
    assert_eq!(test_db.query(REPORT_COUNT_SQL), "0", "only a tick starts it");
    fire_tick(&test_db);
    test_db.wait_for_rows("select state, trigger from run where job = 'report'", "succeeded|schedule");

    run_job("a");
    let first_tick = fire_tick(&test_db);
    assert_eq!(test_db.query(wait_reason_sql), r#""b" to succeed"#);
    test_db.query("select update_run(id, priority => 1) from run where state = 'waiting'");
    let second_tick = fire_tick(&test_db);
    assert_eq!(
        test_db.query("select scheduled, error from run where state = 'skipped'"),
        format!(r#"{first_tick}|the next tick came before "b" had succeeded"#)
    );
    assert_eq!(test_db.query(wait_reason_sql), r#""a", "b" to succeed"#, "a's success was before the previous tick");
    run_job("b");
    run_job("a");
    test_db.wait_for_rows("select state from run where job = 'report' and priority = 1", "succeeded");
    assert_eq!(test_db.query("select scheduled from run where priority = 1"), second_tick);

    fire_tick(&test_db);
    assert_eq!(test_db.query(wait_reason_sql), r#""a", "b" to succeed"#, "the last tick has used those successes");
    test_db.create_job("plain", "sql", "select 1");
    test_db.query("update job set after = null, resource = 'plain' where name = 'report'");
    test_db.wait_for_rows("select count(*) from run where job = 'report' and state = 'succeeded'", "3");
}

#[test]
fn interval_resynchronizes_job_after_upstream_failure() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    create_report_with_two_upstreams(&test_db);
    test_db.query("update job set interval = 'every 3000 days' where name = 'report'");
    let run_job = |job: &str| test_db.wait_for_run(&test_db.query(&format!("select submit('{job}')")), "id");
    let wait_for_report_inputs = |run_a: &str, run_b: &str| {
        let last_report_sql = "select state, result from run where job = 'report' order by id desc limit 1";
        test_db.wait_for_rows(last_report_sql, &format!(r#"succeeded|[{{"a": {run_a}, "b": {run_b}}}]"#));
    };
    let get_wait_reason = || test_db.query("select waiting_for from job_status where name = 'report'");
    let advance_one_period = || {
        test_db.query("update _dependency_state set tick = tick - '9000 days'::interval");
        test_db.query("update _job_dependency set succeeded = succeeded - '9000 days'::interval");
    };

    // In each period, `b` runs first, then `a`, then the tick fires. In the first period, `b` does not succeed.
    let stale_run_a = run_job("a");
    fire_tick(&test_db);
    advance_one_period();
    let mut run_b = run_job("b");
    wait_for_report_inputs(&stale_run_a, &run_b);
    for _night in 2..=3 {
        assert_eq!(get_wait_reason(), r#""a" to succeed; "b" has succeeded"#);
        let run_a = run_job("a");
        assert_eq!(get_wait_reason(), r#"its next tick; "a", "b" have succeeded"#);
        fire_tick(&test_db);
        wait_for_report_inputs(&run_a, &run_b);
        advance_one_period();
        run_b = run_job("b");
    }
    assert_eq!(test_db.query(REPORT_COUNT_SQL), "3");

    // An upstream run that is only slightly late counts for its own tick, and not for the next tick too.
    fire_tick(&test_db);
    wait_for_report_inputs(&run_job("a"), &run_b);
    assert_eq!(get_wait_reason(), r#""a", "b" to succeed"#);
}

#[test]
fn cycle_or_unknown_dependency_is_reported_with_path() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    for name in ["load", "clean", "own", "typo", "tail", "confused"] {
        test_db.create_job(name, "sql", "select 1");
    }
    create_dataset(&test_db, "feed", "sql", "select 1", ", after = '{clean}'");
    create_dataset(&test_db, "view", "sql", "select 1", ", sources = '{feed}'");
    create_dataset(&test_db, "wrong", "sql", "select 1", ", sources = '{tail}'");
    test_db.query(
        "update job set after = e.after from (values
             ('clean', '{load}'::text[]), ('load', '{view}'), ('own', '{own}'), ('typo', '{laod}'), ('tail', '{load}')
         ) e (name, after) where job.name = e.name;
         update job set sources = '{feed}' where name = 'confused'",
    );
    let get_problem = |job: &str| test_db.query(&format!("select problem from job_status where name = '{job}'"));
    assert_eq!(get_problem("load"), "it depends on itself: load -> view -> feed -> clean -> load");
    assert_eq!(get_problem("own"), "it depends on itself: own -> own");
    assert_eq!(get_problem("typo"), r#"it depends on a job that does not exist: typo -> laod (did you mean "load"?)"#);
    assert!(get_problem("wrong").contains("is not a dataset: wrong -> tail"));
    assert!(get_problem("confused").contains("has sources but is not a dataset"));
    assert_eq!(get_problem("tail"), "");
    test_db.assert_query_fails("select subscribe('wrong')", "wrong -> tail");

    let run = test_db.query("select submit('load')");
    test_db.wait_for_rows("select waiting_for like '%load -> view%' from run", "t");
    test_db.query("update job set after = '{}' where name = 'load'");
    assert_eq!(test_db.wait_for_run(&run, "state"), "succeeded");
    assert_eq!(get_problem("clean"), "");
}

/// Creates the jobs `1` to `job_count` in shuffled order. `after_sql` computes the dependencies of job number `i`.
fn create_graph(test_db: &TestDatabase, job_count: u32, after_sql: &str) {
    test_db.query(&format!(
        "delete from job; insert into textresource (name, type, value) values ('text', 'sql', 'select') on conflict do nothing;
         insert into job (name, type, resource, after)
         select i, 'sql', 'text', ({after_sql})::text[] from generate_series(1, {job_count}) i order by md5(i::text)"
    ));
}

#[test]
fn listing_chain_reads_linear_number_of_rows() {
    let test_db = TestDatabase::new();
    create_graph(&test_db, 300, "array[case i when 1 then 2 else i - 1 end]");
    let rows_read_sql = "select idx_tup_fetch + seq_tup_read from pg_stat_xact_user_tables where relname = 'job'";
    let rows_read_before: u32 = test_db.query(&format!("begin; {rows_read_sql}")).parse().unwrap();
    assert_eq!(test_db.query("select name from job_status where problem like '%itself%' order by 1"), "1\n2");
    let rows_read = test_db.query(rows_read_sql).parse::<u32>().unwrap() - rows_read_before;
    assert!(rows_read < 30 * 300, "{rows_read} rows were read");
}

#[test]
fn listed_problem_matches_blocking_problem_for_random_graphs() {
    let test_db = TestDatabase::new();
    test_db.query("select setseed(0.5)");
    for edge_density in 1..=20 {
        create_graph(
            &test_db,
            25,
            &format!("array(select u from generate_series(1, 25) u where random() < {edge_density} / 200.0 and i > 0)"),
        );
        assert_eq!(test_db.query("select name, problem from _job where problem is distinct from listed_problem"), "");
    }
    assert_ne!(test_db.query("select count(problem) from _job"), "0");
}

#[test]
fn after_and_sources_form_one_graph() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    test_db.query("create table t as select 0 as n");
    test_db.create_job("load", "sql", "update t set n = (pgjobd.params() -> 'n')::int");
    create_dataset(&test_db, "feed", "sql", "table t", ", after = '{load}'");
    test_db.create_job("report", "sql", "select 1");
    test_db.query("update job set after = '{feed}' where name = 'report'");
    let feed = create_subscription(&test_db, "feed", "{}");
    wait_until_idle(&test_db);
    for (n, expected_report_count) in [(1, "2"), (1, "2"), (2, "3")] {
        test_db.query(&format!(r#"select submit('load', '{{"n": {n}}}')"#));
        wait_until_idle(&test_db);
        assert_eq!(
            test_db.query(&format!("select data({feed}) -> 'n', ({REPORT_COUNT_SQL})")),
            format!("{n}|{expected_report_count}")
        );
    }
}

#[test]
fn retention_keeps_result_that_downstream_job_has_not_read() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&["--retention", "1s"]);
    create_report_with_two_upstreams(&test_db);
    let run_a = refresh_job(&test_db, "a", "id");
    test_db.create_job("a", "sql", "select 1 / 0");
    let [_, failed_run] = [0; 2].map(|_| refresh_job(&test_db, "a", "id"));
    test_db.wait_for_rows("select id from run order by id", &format!("{run_a}\n{failed_run}"));
    refresh_job(&test_db, "b", "id");
    assert_eq!(test_db.query("select result -> 0 -> 'a' from run where job = 'report'"), run_a);
}

#[test]
fn reload_detects_dependencies_written_with_triggers_disabled() {
    let test_db = TestDatabase::new();
    let daemon = test_db.start_daemon(&[]);
    create_report_with_two_upstreams(&test_db);
    test_db.superuser.query("set session_replication_role = replica; update job set after = '{a}' where name = 'b'");
    daemon.reload();
    refresh_job(&test_db, "a", "1");
    assert_eq!(test_db.query("select job from run order by id"), "a\nb\nreport");
}
