//! The warnings and hints that commands print about misconfiguration, lock waits and duplicate keys.

use serde_json::json;

use super::{run_pgjobd, run_pgjobd_as};
use crate::support::database::TestDatabase;
use crate::support::tenants::MultiTenantFixture;
use crate::support::wait_until;

#[test]
fn doctor_reports_missing_default_handler_and_modules_directory() {
    let (test_db, parent_directory) = (TestDatabase::new(), tempfile::tempdir().unwrap());
    let directory = parent_directory.path().join("mods");
    test_db.create_job("page-me", "sql", "select");
    let daemon = test_db.start_daemon(&["--on-failure", "page-mee", "--modules", directory.to_str().unwrap()]);
    daemon.reload();
    daemon.wait_for_log("--on-failure names no job");
    run_pgjobd(&test_db, "doctor")
        .assert_exit(1, r#""page-mee" (did you mean "page-me"?)"#)
        .assert_exit(1, "cannot read the modules");

    std::fs::create_dir(&directory).unwrap();
    test_db.create_job("page-mee", "sql", "select");
    daemon.reload();
    run_pgjobd(&test_db, "doctor").assert_exit(0, "ok    modules");
}

#[test]
fn default_handler_from_module_logs_no_warning() {
    let modules = concat!(env!("CARGO_MANIFEST_DIR"), "/modules/webhook-alert");
    let test_db = TestDatabase::new();
    let daemon = test_db.start_daemon(&["--on-failure", "webhook-alert", "--modules", modules]);
    daemon.reload();
    assert!(!daemon.read_log().contains("--on-failure"));
}

#[test]
fn lock_wait_is_shown_only_to_owner_and_administrators() {
    let MultiTenantFixture { test_db, shop, bank, .. } = MultiTenantFixture::new();
    let _daemon = test_db.start_daemon(&[]);
    let lock_holder = test_db.connect(&test_db.name);
    let pid = lock_holder.query("select pg_backend_pid() from pg_advisory_lock(4711)");
    shop.create_job("stuck", "sql", "select pg_advisory_xact_lock(4711)");
    let run = shop.query("select submit('stuck')");
    let (show_command, lock_wait_message) =
        (format!("show {run}"), format!("waits for a lock, blocked by backend {pid}"));
    wait_until(|| match run_pgjobd_as(&test_db, &shop.to_string(), &show_command).stdout {
        stdout if stdout.contains(&format!("{lock_wait_message}: select pg_advisory_xact_lock(4711)")) => Ok(()),
        stdout => Err(stdout),
    });
    assert_eq!(
        run_pgjobd(&test_db, &format!("{show_command} --json")).parse_json()["lock_waits"][0]["blocked_by"][0]
            .to_string(),
        pid
    );
    assert!(!run_pgjobd(&test_db, "doctor").assert_exit(0, &lock_wait_message).stdout.contains("xact_lock(4711)"));
    assert!(
        !run_pgjobd_as(&test_db, &bank.to_string(), "doctor")
            .assert_exit(0, "is a tenant")
            .stdout
            .contains("waits for a lock")
    );

    lock_holder.query("select pg_advisory_unlock(4711)");
    assert_eq!(shop.wait_for_run(&run, "state"), "succeeded");
    assert!(!run_pgjobd(&test_db, &show_command).assert_exit(0, "succeeded").stdout.contains("waits for a lock"));
}

#[test]
fn submit_with_duplicate_key_reports_existing_run() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    test_db.create_job("invoice", "sql", "select");
    let submit_invoice =
        |day: u8| run_pgjobd(&test_db, &format!(r#"submit invoice --key k -p '{{"d": {day}}}' --wait"#));
    assert!(!submit_invoice(1).assert_exit(0, "run 1 succeeded").stderr.contains("key"));
    assert!(
        submit_invoice(0)
            .assert_exit(0, "run 1 succeeded")
            .stderr
            .starts_with("run 1 already has this key, so nothing was queued")
    );
}

#[test]
fn jobs_callable_lists_jobs_of_caller() {
    let MultiTenantFixture { test_db, shop, caller, .. } = MultiTenantFixture::new();
    ["open", "closed"].iter().for_each(|job| shop.create_job(job, "sql", "select"));
    shop.query(&format!("update job set callers = '{{{caller}}}' where name = 'open'"));
    let list_jobs = |flags: &str| run_pgjobd_as(&test_db, &caller.to_string(), &format!("jobs {flags}"));
    let expected_job = json!({ "name": "open", "owner": shop.to_string(), "own": false });
    assert_eq!(list_jobs("--callable --json").parse_json(), json!({ "items": [expected_job], "next": null }));
    list_jobs("--callable").assert_exit(0, "open");
    list_jobs("").assert_exit(0, &format!("as a caller you may submit: {shop}/open\n"));
}

#[test]
fn large_params_are_read_from_file_and_shown_truncated() {
    let (test_db, directory) = (TestDatabase::new(), tempfile::tempdir().unwrap());
    test_db.create_job("load", "sql", "select");
    let (file, params) = (directory.path().join("big.json"), json!({ "text": "é".repeat(100_000) }));
    std::fs::write(&file, params.to_string()).unwrap();
    run_pgjobd(&test_db, &format!("submit load --params {}", file.display()))
        .assert_exit(1, &format!("@{}", file.display()));
    run_pgjobd(&test_db, &format!("submit load --params @{}", file.display())).assert_exit(0, "1");
    assert!(run_pgjobd(&test_db, "show 1").assert_exit(0, "--json").stdout.len() < 4_000);
    assert_eq!(run_pgjobd(&test_db, "show 1 --json").parse_json()["params"], params);
}

#[test]
fn submit_wait_prints_wait_reason_once() {
    let test_db = TestDatabase::new();
    test_db.create_job("idle", "sql", "select");
    // On a slow machine the timeout expires first, and the timeout message then contains the wait reason.
    let output = run_pgjobd(&test_db, "submit idle --wait --timeout 3s").assert_exit(7, "timed out");
    assert_eq!(output.stderr.matches("waiting for a node").count(), 1, "{output:#?}");
}

#[test]
fn psql_meta_command_error_has_hint() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    let error = test_db.run_text("sql", "select 'analyze' \\gexec", "error");
    assert!(error.contains("none of psql's backslash commands"), "{error}");
}
