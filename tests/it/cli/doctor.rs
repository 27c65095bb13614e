//! `pgjobd doctor`.

use super::{CommandOutput, run_pgjobd, run_pgjobd_as};
use crate::support::database::TestDatabase;
use crate::support::postgres::{Postgres, find_free_port};

#[test]
fn doctor_reports_each_problem_with_its_fix() {
    let test_db = TestDatabase::create_empty(Postgres::get_shared());
    let closed_port_command = format!("doctor --database-url postgres://x@127.0.0.1:{}/x", find_free_port());
    run_pgjobd(&test_db, &closed_port_command).assert_exit(4, "fault connection");
    let unprivileged_role = test_db.create_role("unprivileged");
    run_pgjobd_as(&test_db, &unprivileged_role, "doctor")
        .assert_exit(1, "pgjobd migrate")
        .assert_exit(1, "grant it CREATE");
    run_pgjobd(&test_db, "migrate").assert_exit(0, "");
    run_pgjobd_as(&test_db, &unprivileged_role, "doctor")
        .assert_exit(1, &format!("select pgjobd.grant_access('{unprivileged_role}')"));

    test_db.query(
        "select schedule('odd', 'cron:99 * * * *', 'select'); insert into job (name, type) values ('bare', 'sql')",
    );
    test_db.create_job("fine", "sql", "select 1 / 0");
    let output = run_pgjobd(&test_db, "doctor")
        .assert_exit(1, "start pgjobd serve")
        .assert_exit(1, "bare: its text is missing")
        .assert_exit(1, "minute field");
    assert!(!output.stdout.contains("fine"), "{output:#?}");

    let _daemon = test_db.start_daemon(&[]);
    test_db.query("delete from job where name <> 'fine'");
    run_pgjobd(&test_db, "doctor")
        .assert_exit(0, "ok    listen")
        .assert_exit(0, "ok    clock")
        .assert_exit(0, "1 job, none with a problem");
    run_pgjobd(&test_db, "submit fine --wait").assert_exit(1, "zero");
    test_db.query("select pause('backup')");
    run_pgjobd(&test_db, "doctor").assert_exit(0, "fine: the last run failed").assert_exit(0, "paused (backup)");
    assert_eq!(run_pgjobd(&test_db, "doctor --json").parse_json()["healthy"], true);

    test_db.query(&format!("alter role {} set default_transaction_read_only = on", test_db.name));
    run_pgjobd(&test_db, "doctor").assert_exit(4, "the server is read-only");
}

#[test]
fn doctor_reports_clock_skew() {
    let test_db = TestDatabase::new();
    let mut skewed_command = std::process::Command::new("faketime");
    skewed_command.args([
        "-f",
        "-2h",
        env!("CARGO_BIN_EXE_pgjobd"),
        "doctor",
        "--database-url",
        &test_db.build_url(&test_db.name),
    ]);
    CommandOutput::from(skewed_command.env("FAKETIME_DONT_FAKE_MONOTONIC", "1").output().unwrap())
        .assert_exit(1, "ahead of this host");
}
