//! The `concurrency` limit and the run order, which apply across nodes.

use crate::support::database::TestDatabase;
use crate::support::synchronization::{GATE_SQL, Gate, kill_node, wait_until_drained};

const INSERT_SQL: &str = "insert into seen (n) values ((pgjobd.params() ->> 'n')::integer)";
const EXECUTION_ORDER_SQL: &str = "select string_agg(n::text, ' ' order by position) from seen";

fn create_database(text: &str, concurrency: u32) -> TestDatabase {
    let test_db = TestDatabase::new();
    test_db.query("create table seen (position serial, n integer, began timestamptz default now(), ended timestamptz default clock_timestamp())");
    test_db.create_job("task", "sql", text);
    test_db.query(&format!("update job set concurrency = {concurrency}"));
    test_db
}

fn submit_range(test_db: &TestDatabase, first: u32, last: u32) {
    test_db
        .query(&format!("select submit('task', jsonb_build_object('n', n)) from generate_series({first}, {last}) n"));
}

/// Returns the maximum number of runs that executed concurrently.
fn get_max_concurrency(test_db: &TestDatabase) -> String {
    test_db
        .query("select max((select count(*) from seen b where b.began <= a.began and b.ended > a.began)) from seen a")
}

#[test]
fn sequential_job_runs_serially_in_order_across_nodes() {
    let test_db = create_database(INSERT_SQL, 1);
    let _nodes = [0; 3].map(|_| test_db.start_daemon(&[]));
    (1..=100).for_each(|n| submit_range(&test_db, n, n));
    submit_range(&test_db, 101, 400);
    wait_until_drained(&test_db);
    assert_eq!(test_db.query("select count(*), count(*) filter (where n = position) from seen"), "400|400");
    assert_eq!(get_max_concurrency(&test_db), "1");
}

#[test]
fn concurrency_limit_applies_across_nodes_and_follows_updates() {
    let test_db = create_database(&format!("{GATE_SQL}; select pg_sleep(0.005); {INSERT_SQL}"), 3);
    let _nodes = [0; 2].map(|_| test_db.start_daemon(&["--workers", "2"]));
    let gate = Gate::close(&test_db);
    submit_range(&test_db, 1, 60);
    gate.wait_for_waiters(3);
    gate.open();
    wait_until_drained(&test_db);
    assert_eq!(get_max_concurrency(&test_db), "3");

    let gate = Gate::close(&test_db);
    test_db.query("update job set concurrency = 1");
    submit_range(&test_db, 1, 10);
    gate.wait_for_waiters(1);
    test_db.query("update job set concurrency = null");
    gate.wait_for_waiters(4);
}

#[test]
fn retrying_run_blocks_later_runs_of_sequential_job() {
    let test_db = create_database(
        &format!("select 1 / (count(*) - 1) from broken where n = (pgjobd.params() ->> 'n')::int; {INSERT_SQL}"),
        1,
    );
    test_db.query(
        "create table broken as values (2), (4); alter table broken rename column1 to n; update job set retries = 20",
    );
    let _nodes = [0; 2].map(|_| test_db.start_daemon(&[]));
    submit_range(&test_db, 1, 5);
    let retrying_run_sql =
        "select params -> 'n' from run where attempt >= 2 and waiting_for like 'its retry at%division by zero%'";
    // Skips the delay before a run's second attempt, and leaves the delay before its third.
    let skip_first_delay_sql = "update _queue set due = now() where stage = 'deferred' and failures = 1 and due > now()
                                returning _notify_nodes('due')";
    let retrying_run_sql = &format!("{skip_first_delay_sql}; {retrying_run_sql}");
    test_db.wait_for_rows(retrying_run_sql, "2");
    assert_eq!(test_db.query(EXECUTION_ORDER_SQL), "1");
    assert_eq!(
        test_db.query("select waiting_for from run where params = '{\"n\": 3}'"),
        "a place under the concurrency limit of 1"
    );
    test_db.query(
        "delete from broken where n = 2;
         update _queue set due = now() where stage = 'deferred' returning _notify_nodes('due')",
    );
    test_db.wait_for_rows(retrying_run_sql, "4");
    assert_eq!(test_db.query(EXECUTION_ORDER_SQL), "1 2 3");
    test_db.query("select cancel(id) from run where params = '{\"n\": 4}'");
    test_db.wait_for_rows(EXECUTION_ORDER_SQL, "1 2 3 5");
}

#[test]
fn sequential_job_orders_by_priority_then_id_despite_late_commit() {
    let test_db = create_database(&format!("{GATE_SQL}; {INSERT_SQL}"), 1);
    let _daemon = test_db.start_daemon(&[]);
    let (gate, late_committer) = (Gate::close(&test_db), test_db.connect(&test_db.name));
    late_committer.query("begin; select submit('task', '{\"n\": 0}')");
    submit_range(&test_db, 1, 3);
    gate.wait_for_waiters(1);
    late_committer.query("commit");
    test_db.query("select submit('task', '{\"n\": 9}', priority => 1)");
    // Notifications arrive in commit order, so the node has received both once this run has finished.
    test_db.run_text("sql", "select 1", "state");
    gate.open();
    test_db.wait_for_rows(EXECUTION_ORDER_SQL, "1 9 0 2 3");
}

#[test]
fn takeover_preserves_order_of_sequential_job() {
    let test_db = create_database(&format!("{GATE_SQL}; {INSERT_SQL}"), 1);
    let first_node = test_db.start_daemon(&[]);
    let gate = Gate::close(&test_db);
    submit_range(&test_db, 1, 3);
    gate.wait_for_waiters(1);
    let _second_node = test_db.start_daemon(&[]);
    kill_node(&test_db, &first_node);
    test_db.wait_for_rows("select attempt > 1 from run where state = 'running'", "t");
    gate.open();
    test_db.wait_for_rows(EXECUTION_ORDER_SQL, "1 2 3");
}

#[test]
fn claims_do_not_scan_backlog_of_limited_job() {
    let test_db = create_database(GATE_SQL, 1);
    test_db.create_job("other", "sql", "select 1");
    let gate = Gate::close(&test_db);
    let rows_read_sql = "select seq_tup_read + idx_tup_fetch from pg_stat_user_tables where relname = '_queue'";
    // Soon after it connects, a node scans the whole queue once for orphaned runs. Reads of these 1000 rows indicate
    // that the scan has happened.
    test_db.create_job("idle", "sql", "select 1");
    test_db.query("update job set enabled = false where name = 'idle'");
    test_db.query("select submit_many('idle', array_fill('{}'::jsonb, '{1000}'))");
    let daemon = test_db.start_daemon(&["--workers", "2"]);
    test_db.wait_for_rows(&format!("select ({rows_read_sql}) >= 1000"), "t");

    test_db.query("select submit_many('task', array_fill('{}'::jsonb, '{50000}'))");
    gate.wait_for_waiters(1);
    for _ in 0..30 {
        assert_eq!(test_db.wait_for_run(&test_db.query("select submit('other')"), "state"), "succeeded");
    }
    // A backend flushes its statistics before it exits.
    drop(daemon);
    test_db.wait_for_rows(
        "select count(*) from pg_stat_activity where datname = current_database() and application_name like 'pgjobd%'",
        "0",
    );
    test_db.wait_for_rows("select n_tup_del from pg_stat_user_tables where relname = '_queue'", "30");
    let rows_read = test_db.query(rows_read_sql);
    assert!(rows_read.parse::<u64>().unwrap() < 25_000, "{rows_read} rows of the queue were read");
}
