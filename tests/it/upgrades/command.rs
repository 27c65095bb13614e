//! `pgjobd migrate` and its flags.

use super::{dump_catalog, install_0_1_0, register_0_1_0_node};
use crate::support::database::TestDatabase;
use crate::support::postgres::{Postgres, run_process};

fn run_migrate(test_db: &TestDatabase, flags: &[&str]) -> String {
    run_process(test_db.build_command(&test_db.name).arg("migrate").args(flags))
}

#[track_caller]
fn assert_has_lines(output: &str, expected: &[&str]) {
    let lines: Vec<String> = output.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    for start in expected {
        assert!(lines.iter().any(|line| line.starts_with(start)), "no line starts with {start:?}:\n{output}");
    }
}

#[test]
fn status_and_dry_run_describe_the_upgrade_and_change_nothing() {
    let test_db = install_0_1_0();
    register_0_1_0_node(&test_db);
    let reader = test_db.connect(&test_db.name);
    let pid = reader.query("begin; select from job; select pg_backend_pid()");
    let catalog = dump_catalog(&test_db);

    let status_lines = [
        "installed schema version 1, release 0.1.0",
        "pending migration 2; older nodes must stop first",
        "pending index _history_run_as",
        "waits for node old (0.1.0) to stop",
        &format!("waits for a lock: backend {pid} holds a lock on pgjobd.job in ACCESS SHARE mode"),
    ];
    let status_output = run_migrate(&test_db, &["--status"]);
    assert_has_lines(&status_output, &status_lines);
    assert!(!status_output.contains("would"), "{status_output}");
    let dry_run = run_migrate(&test_db, &["--dry-run"]);
    assert_has_lines(&dry_run, &status_lines);
    assert_has_lines(&dry_run, &["would lock every table", "would replace view run", "would drop routine _heartbeat("]);
    assert_eq!(dump_catalog(&test_db), catalog);
}

#[test]
fn status_reports_missing_and_current_schema() {
    let test_db = TestDatabase::create_empty(Postgres::get_shared());
    assert_has_lines(&run_migrate(&test_db, &["--dry-run"]), &["installed nothing", "would create routine submit"]);
    assert_eq!(test_db.query("select to_regnamespace('pgjobd')"), "");
    run_migrate(&test_db, &[]);
    assert_has_lines(&run_migrate(&test_db, &["--status"]), &["pending nothing"]);
}

#[test]
fn migrate_is_deferred_while_older_node_is_live() {
    let test_db = install_0_1_0();
    let node = register_0_1_0_node(&test_db);
    assert_has_lines(&run_migrate(&test_db, &[]), &["deferred: the schema upgrade waits for these nodes to stop: old"]);
    assert_eq!(test_db.query("select version from _schema"), "1");
    test_db.query(&format!("select _retire({node}, true)"));
    assert_has_lines(&run_migrate(&test_db, &[]), &["the schema pgjobd is now at version", "building _history_run_as"]);
    assert_has_lines(&run_migrate(&test_db, &["--status"]), &["pending nothing"]);
}

#[test]
fn migrate_times_out_and_names_the_lock_holder() {
    let test_db = install_0_1_0();
    let reader = test_db.connect(&test_db.name);
    let pid = reader.query("begin; select from run; select pg_backend_pid()");
    let output = test_db.build_command(&test_db.name).args(["migrate", "--timeout", "1s"]).output().unwrap();
    let error = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(error.contains("nothing was changed within 1s") && error.contains(&format!("backend {pid}")), "{error}");
}
