//! The behaviour of running nodes when a later release, or another build, upgrades the schema.

use pgjobd::store::migrate::{Release, UpgradeOutcome};
use rustix::process::Signal;

use super::{add_migration, derive_release, try_upgrade, upgrade};
use crate::support::database::TestDatabase;
use crate::support::synchronization::{GATE_SQL, Gate, get_node_name};

const CHANGED_MESSAGE: (&str, &str) = ("until is in the past", "until has passed");
const PAUSE_IN_PAST: &str = "select pause(until => now() - interval '1 day')";

#[test]
fn nodes_continue_and_start_after_compatible_migration() {
    let test_db = TestDatabase::new();
    let running_node = test_db.start_daemon(&[]);
    upgrade(&test_db, &add_migration(derive_release(&[CHANGED_MESSAGE]), "alter table _queue add added integer", true));
    let upgraded_at = test_db.query("select clock_timestamp()");
    test_db.wait_for_rows(
        &format!("select heartbeat > '{upgraded_at}'::timestamptz + interval '1 second' from node"),
        "t",
    );
    assert_eq!(test_db.run_text("sql", "select 1", "state"), "succeeded");

    drop(running_node);
    let restarted_node = test_db.start_daemon(&[]);
    assert_eq!(test_db.run_text("sql", "select 1", "node"), get_node_name(&restarted_node));
    test_db.assert_query_fails(PAUSE_IN_PAST, CHANGED_MESSAGE.1);
}

#[test]
fn incompatible_migration_waits_until_older_node_has_stopped() {
    let test_db = TestDatabase::new();
    let mut daemon = test_db.start_daemon(&[]);
    let release = add_migration(derive_release(&[]), "create table _added ()", false);
    let outcome = try_upgrade(&test_db, &release).unwrap().to_string();
    assert!(outcome.contains(&format!("waits for these nodes to stop: {}", get_node_name(&daemon))), "{outcome}");

    daemon.send_signal(Signal::TERM);
    assert!(daemon.wait_for_exit().success());
    upgrade(&test_db, &release);
    let mut older_node = test_db.spawn_daemon(&[]);
    assert!(!older_node.wait_for_exit().success() && older_node.read_log().contains("upgrade it"));
}

#[test]
fn node_that_finds_newer_schema_keeps_its_lease_for_the_grace_period() {
    let test_db = TestDatabase::new();
    let mut daemon = test_db.start_daemon(&["--grace", "10min"]);
    let gate = Gate::close(&test_db);
    test_db.create_job("fragile", "sql", GATE_SQL);
    test_db.query("update job set on_crash = 'fail'");
    let run = test_db.query("select submit('fragile')");
    gate.wait_for_waiters(1);

    test_db.query("update _schema set version = version + 1");
    daemon.wait_for_log("stopping");
    let stopping_at = test_db.query("select clock_timestamp()");
    test_db.wait_for_rows(
        &format!("select heartbeat > '{stopping_at}'::timestamptz + interval '2 seconds' from node"),
        "t",
    );
    gate.open();
    assert_eq!(daemon.wait_for_exit().code(), Some(1));
    assert_eq!(test_db.wait_for_run(&run, "state, attempt"), "succeeded|1");
}

#[test]
fn another_build_of_same_release_replaces_no_function_of_a_live_node() {
    let test_db = TestDatabase::new();
    let mut daemon = test_db.start_daemon(&[]);
    let other_build = Release { number: Release::current().number, ..derive_release(&[CHANGED_MESSAGE]) };
    assert!(matches!(try_upgrade(&test_db, &other_build), Ok(UpgradeOutcome::WaitingForNodes(_))));
    test_db.assert_query_fails(PAUSE_IN_PAST, CHANGED_MESSAGE.0);

    daemon.send_signal(Signal::TERM);
    daemon.wait_for_exit();
    upgrade(&test_db, &other_build);
    let register_sql = "select _renew_lease('other', 'x', 1, '1 hour', true, version, digest) from _schema";
    let other_node = test_db.query(register_sql);
    let daemon = test_db.start_daemon(&[]);
    daemon.wait_for_log("waits for these nodes to stop: other");
    test_db.assert_query_fails(PAUSE_IN_PAST, CHANGED_MESSAGE.1);

    test_db.query(&format!("select _deregister_node({other_node}, true)"));
    assert_eq!(test_db.run_text("sql", "select 1", "state"), "succeeded");
    test_db.assert_query_fails(PAUSE_IN_PAST, CHANGED_MESSAGE.0);
}
