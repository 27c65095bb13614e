//! Multiple daemons on one database, and takeover of the runs of a node that stops, crashes or is suspended.

use rustix::process::Signal;

use crate::support::database::TestDatabase;
use crate::support::postgres::Postgres;
use crate::support::synchronization::{
    GATE_SQL, Gate, SHORT_LEASE_ARGS, assert_ticks_exactly_once, create_tick_job, expire_lease, get_node_name,
    kill_node, wait_until_drained,
};

/// Creates a database with the job `gated`, which counts its attempts in the sequence `starts`, increments `effect.n`,
/// and then blocks on the gate while holding that row's lock.
fn create_database() -> TestDatabase {
    let test_db = TestDatabase::new();
    test_db.query("create sequence starts; create table effect as select 0 as n");
    test_db.create_job("gated", "sql", &format!("select nextval('starts'); update effect set n = n + 1; {GATE_SQL}"));
    test_db
}

const COUNT_COLUMNS: &str = "(select last_value from starts), (select n from effect)";

#[test]
fn concurrent_daemons_migrate_once_and_share_runs() {
    let test_db = TestDatabase::create_empty(Postgres::get_shared());
    let nodes = [0; 3].map(|_| test_db.spawn_daemon(&["--workers", "2"]));
    nodes.iter().for_each(|node| node.wait_for_health(true));
    assert_eq!(nodes.iter().filter(|node| node.read_log().contains("installed the schema")).count(), 1);
    let gate = Gate::close(&test_db);
    test_db.query("create table effect (params jsonb)");
    test_db.create_job("work", "sql", &format!("{GATE_SQL}; insert into effect values (pgjobd.params())"));
    test_db.query("select submit('work', jsonb_build_object('n', n)) from generate_series(1, 1000) n");
    gate.wait_for_waiters(6);
    gate.open();
    wait_until_drained(&test_db);
    assert_eq!(test_db.query("select count(*), count(distinct params) from effect"), "1000|1000");
    assert_eq!(test_db.query("select count(distinct node), max(attempt) from run"), "3|1");
}

#[test]
fn daemon_exits_whenever_it_detects_newer_schema() {
    let test_db = create_database();
    let (mut running_node, mut reconnecting_node) = (test_db.start_daemon(&[]), test_db.start_daemon(&[]));
    let application_name = format!("pgjobd {}", get_node_name(&reconnecting_node));
    reconnecting_node.send_signal(Signal::STOP);
    test_db.query(&format!(
        "select pg_terminate_backend(pid) from pg_stat_activity where application_name = '{application_name}'"
    ));
    test_db.query("update _schema set version = version + 1");
    reconnecting_node.send_signal(Signal::CONT);
    for daemon in [&mut running_node, &mut reconnecting_node, &mut test_db.spawn_daemon(&[])] {
        assert_eq!(daemon.wait_for_exit().code(), Some(1));
        assert!(daemon.read_log().contains("this pgjobd knows only up to"));
    }
}

#[test]
fn rejected_login_is_fatal_only_at_startup() {
    let test_db = create_database();
    let running_node = test_db.start_daemon(&[]);
    test_db.superuser.query(&format!("alter role {} nologin", test_db.name));
    test_db
        .superuser
        .query(&format!("select pg_terminate_backend(pid) from pg_stat_activity where usename = '{}'", test_db.name));
    let mut starting_node = test_db.spawn_daemon(&[]);
    assert_eq!(starting_node.wait_for_exit().code(), Some(1));
    assert!(starting_node.read_log().contains("not permitted to log in"));
    running_node.wait_for_health(false);
    test_db.superuser.query(&format!("alter role {} login", test_db.name));
    running_node.wait_for_health(true);
}

#[test]
fn takeover_from_killed_node_follows_on_crash() {
    let test_db = create_database();
    let killed_node = test_db.start_daemon(&SHORT_LEASE_ARGS);
    let gate = Gate::close(&test_db);
    test_db.create_job("once", "script", &format!("function run() {{ db.query('{GATE_SQL}') }}"));
    test_db.query("update job set on_crash = 'fail', retries = 3 where name = 'once'");
    let [run_id, fail_on_crash_run] = ["gated", "once"].map(|job| test_db.query(&format!("select submit('{job}')")));
    gate.wait_for_waiters(2);
    let successor = test_db.start_daemon(&[]);
    let name = get_node_name(&killed_node);
    drop(killed_node);
    assert_eq!(
        test_db.wait_for_run(&fail_on_crash_run, "state, attempt, error"),
        format!("failed|1|node {name} crashed or lost its database connection, and on_crash is fail")
    );
    gate.open();
    assert_eq!(
        test_db.wait_for_run(&run_id, &format!("state, attempt, node, {COUNT_COLUMNS}")),
        format!("succeeded|2|{}|2|1", get_node_name(&successor))
    );
    assert_eq!(test_db.query("select name from node"), get_node_name(&successor));
}

#[test]
fn run_committed_before_node_crash_is_not_repeated() {
    let test_db = create_database();
    let killed_node = test_db.start_daemon(&[]);
    let gate = Gate::close(&test_db);
    // The statement, commit marker and COMMIT are pipelined, so the server has received all three while the run is
    // blocked.
    test_db.create_job(
        "whole",
        "sql",
        &format!("update effect set n = n + nextval('starts') where ({GATE_SQL}) is not null"),
    );
    let run_id = test_db.query("select submit('whole')");
    gate.wait_for_waiters(1);
    killed_node.send_signal(Signal::STOP);
    gate.open();
    test_db.wait_for_rows("select n from effect", "1");
    kill_node(&test_db, &killed_node);
    assert_eq!(test_db.query(&format!("select cancel({run_id})")), "f");
    let _successor = test_db.start_daemon(&[]);
    assert_eq!(
        test_db.wait_for_run(&run_id, &format!("state, attempt, exactly_once, row_count, {COUNT_COLUMNS}")),
        "succeeded|1|t||1|1"
    );
}

#[test]
fn node_suspended_past_lease_duplicates_no_effect() {
    let test_db = create_database();
    let suspended_node = test_db.start_daemon(&SHORT_LEASE_ARGS);
    let gate = Gate::close(&test_db);
    create_tick_job(&test_db, "tick");
    let text = "function run() { logger.info('began'); if (job.attempt === 1) db.query('GATE'); logger.info('ended'); return job.attempt }";
    test_db.create_job("script", "script", &text.replace("GATE", GATE_SQL));
    test_db.create_job("canceled", "sql", GATE_SQL);
    let [run_id, script_run, canceled_run] =
        ["gated", "script", "canceled"].map(|job| test_db.query(&format!("select submit('{job}')")));
    gate.wait_for_waiters(3);
    test_db.wait_for_rows("select count(*) from run_log", "1");
    let mut successor = test_db.start_daemon(&[]);
    suspended_node.send_signal(Signal::STOP);
    assert_eq!(test_db.query(&format!("select cancel({canceled_run})")), "t");
    // The suspended node's transaction becomes idle while holding the row lock, so the successor must terminate it.
    gate.open();
    assert_eq!(test_db.wait_for_run(&run_id, "state, attempt"), "succeeded|2");
    assert_eq!(test_db.wait_for_run(&script_run, "result"), "2");
    assert_eq!(test_db.wait_for_run(&canceled_run, "state, attempt"), "canceled|1");

    suspended_node.send_signal(Signal::CONT);
    test_db.wait_for_rows("select count(*) from node where alive", "2");
    successor.send_signal(Signal::TERM);
    assert!(successor.wait_for_exit().success());
    assert_ticks_exactly_once(&test_db);
    assert_eq!(test_db.query(&format!("select {COUNT_COLUMNS}")), "2|1");
    assert_eq!(test_db.query("select attempt, message from run_log order by id"), "1|began\n2|began\n2|ended");
}

#[test]
fn takeover_terminates_backend_with_changed_application_name() {
    let test_db = create_database();
    let suspended_node = test_db.start_daemon(&[]);
    let gate = Gate::close(&test_db);
    test_db.create_job(
        "renamed",
        "sql",
        &format!("set application_name = 'mine'; update effect set n = n + 1; {GATE_SQL}"),
    );
    let run_id = test_db.query("select submit('renamed')");
    gate.wait_for_waiters(1);
    suspended_node.send_signal(Signal::STOP);
    gate.open();
    expire_lease(&test_db, &suspended_node);
    let _successor = test_db.start_daemon(&[]);
    assert_eq!(test_db.wait_for_run(&run_id, "state, attempt, (select n from effect)"), "succeeded|2|1");
}

#[test]
fn draining_node_renews_lease_until_run_finishes() {
    let test_db = create_database();
    let mut draining_node = test_db.start_daemon(&[SHORT_LEASE_ARGS, ["--grace", "10min"]].concat());
    let gate = Gate::close(&test_db);
    let run_id = test_db.query("select submit('gated')");
    gate.wait_for_waiters(1);
    let remaining_node = test_db.start_daemon(&[]);
    draining_node.send_signal(Signal::TERM);
    draining_node.wait_for_log("stopping");
    assert_eq!(test_db.run_text("sql", "select 1", "node"), get_node_name(&remaining_node));
    test_db.wait_for_rows(&format!("select now() > started + interval '12 s' from run where id = {run_id}"), "t");
    gate.open();
    assert!(draining_node.wait_for_exit().success());
    assert_eq!(
        test_db.wait_for_run(&run_id, &format!("state, node, {COUNT_COLUMNS}")),
        format!("succeeded|{}|1|1", get_node_name(&draining_node))
    );
    assert_eq!(test_db.query("select name from node"), get_node_name(&remaining_node));
}

#[test]
fn run_exceeding_grace_period_is_released_without_limit() {
    let test_db = create_database();
    let gate = Gate::close(&test_db);
    let run_id = test_db.query("select submit('gated')");
    for attempt in 1..=4 {
        let mut daemon = test_db.start_daemon(&["--grace", "0s", "--lease", "1h"]);
        gate.wait_for_waiters(1);
        daemon.send_signal(Signal::TERM);
        assert!(daemon.wait_for_exit().success());
        assert_eq!(test_db.query("select state, attempt from run"), format!("waiting|{attempt}"));
        gate.wait_for_waiters(0);
    }
    gate.open();
    let _daemon = test_db.start_daemon(&[]);
    assert_eq!(test_db.wait_for_run(&run_id, &format!("state, {COUNT_COLUMNS}")), "succeeded|5|1");
}

#[test]
fn claims_skip_dead_tuples_retained_by_open_transaction() {
    // Use a private server, so that the open transaction does not hold back the xmin horizon of other tests.
    let postgres = Postgres::start_private();
    let test_db = TestDatabase::create_empty(&postgres);
    let _daemon = test_db.start_daemon(&[]);
    // Use a script job, so that only claims update `_queue`.
    test_db.create_job("nothing", "script", "function run() {}");
    let snapshot_holder = test_db.connect(&test_db.name);
    snapshot_holder.query("begin isolation level repeatable read; select pg_current_xact_id()");
    test_db.query("select submit_many('nothing', array_fill('{}'::jsonb, '{10000}'))");
    wait_until_drained(&test_db);

    // Returns the tuples read from `_queue_ready` and the current time in seconds. Backends flush statistics about once
    // a second, and on PostgreSQL 14 only when active, so the notification wakes them.
    let read_index_statistics = || -> [f64; 2] {
        let statistics_flushed_sql = "select _notify_run_ready(0, (select id from job), (select max(id) from run)),
                               n_tup_upd >= (select count(*) from run)
                        from pg_stat_user_tables where relname = '_queue'";
        test_db.wait_for_rows(statistics_flushed_sql, "|t");
        let row = test_db.query("select idx_tup_read, extract(epoch from now()) from pg_stat_user_indexes where indexrelname = '_queue_ready'");
        let (entry_count, time) = row.split_once('|').unwrap();
        [entry_count, time].map(|number| number.parse().unwrap())
    };
    let statistics_before = read_index_statistics();
    for _ in 0..300 {
        let run_id = test_db.query("select submit('nothing')");
        assert!(test_db.query(&format!("call wait({run_id}, '90 s')")).starts_with("succeeded"));
    }
    let statistics_after = read_index_statistics();
    // The queue poller reads all 10,000 dead entries each second. If claims did too, they would read over three
    // million.
    let claim_read_count =
        statistics_after[0] - statistics_before[0] - 10_300.0 * (statistics_after[1] - statistics_before[1] + 2.0);
    assert!(claim_read_count < 1_000_000.0, "claims read {claim_read_count} index entries");
}

#[test]
fn uncommitted_cancel_delays_takeover_of_only_its_run() {
    let test_db = TestDatabase::new();
    test_db.create_job(
        "first-hangs",
        "script",
        "function run() { if (job.attempt === 1) { logger.info('began'); job.sleep(1e6); } }",
    );
    let [locked_run, other_run] = [(); 2].map(|()| test_db.query("select submit('first-hangs')"));
    let killed_node = test_db.start_daemon(&[]);
    test_db.wait_for_rows("select count(distinct run) from run_log", "2");
    let canceler = test_db.connect(&test_db.name);
    assert_eq!(canceler.query(&format!("begin; select cancel({locked_run})")), "t");
    drop(killed_node);
    test_db.query("update _node set lease = interval '0'");
    let _successor = test_db.start_daemon(&[]);
    assert_eq!(test_db.wait_for_run(&other_run, "state, attempt"), "succeeded|2");
    canceler.query("rollback");
    assert_eq!(test_db.wait_for_run(&locked_run, "state, attempt"), "succeeded|2");
    test_db.wait_for_rows("select count(*) from node", "1");
}
