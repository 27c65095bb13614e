//! The state that a job keeps when its module's nodes restart, when the module removes it, and when its uuid changes.

use rustix::process::Signal;

use super::installation::{INSTALLED_MODULES_SQL, JOB_NAMES_SQL, ModulesDirectory, build_module, stop_daemon};
use crate::support::database::TestDatabase;
use crate::support::synchronization::expire_lease;

const RUN_STATES_SQL: &str = "select state, count(*) from run group by 1 order by 1";

/// Version 2.0 has the job `b`, and version 1.0 does not.
fn save_version(directory: &ModulesDirectory, version: &str) {
    let jobs = [(1, "a", "one.sql"), (2, "b", "two.sql")];
    directory.save_file(
        "shop.json",
        build_module(&format!("shop-{version}"), &jobs[..if version == "2.0" { 2 } else { 1 }]),
    );
}

/// Leaves `b` disabled, with one succeeded run that has a key and 1,000 waiting runs. Returns the keyed run's id.
fn submit_backlog(test_db: &TestDatabase) -> String {
    test_db.wait_for_rows(JOB_NAMES_SQL, "a\nb");
    let keyed_run = test_db.query("select submit('b', key => 'k')");
    test_db.wait_for_run(&keyed_run, "state");
    test_db.query("update job set enabled = false where name = 'b'; select submit('b') from generate_series(1, 1000)");
    keyed_run
}

#[track_caller]
fn assert_backlog_completes(test_db: &TestDatabase, keyed_run: &str) {
    test_db.query("update job set enabled = true");
    test_db.wait_for_rows(RUN_STATES_SQL, "succeeded|1001");
    assert_eq!(test_db.query("select submit('b', key => 'k')"), keyed_run);
}

#[test]
fn restart_of_either_node_leaves_the_newer_version_installed() {
    let (test_db, older_directory, newer_directory) =
        (TestDatabase::new(), ModulesDirectory::new(), ModulesDirectory::new());
    save_version(&older_directory, "1.0");
    save_version(&newer_directory, "2.0");
    let older_node = older_directory.start_daemon(&test_db);
    test_db.wait_for_rows(INSTALLED_MODULES_SQL, "shop|1.0|");
    let newer_node = newer_directory.start_daemon(&test_db);
    let keyed_run = submit_backlog(&test_db);
    let last_audit_id_sql = "select max(id) from audit";
    let audit_id_before = test_db.query(last_audit_id_sql);
    // A node has compared its files with the database once it has installed a module that is added to them.
    let wait_for_comparison = |name: &str| {
        older_directory
            .save_file(&format!("{name}.json"), build_module(&format!("{name}-1.0"), &[(9, name, "one.sql")]));
        test_db.wait_for_rows(&format!("select count(*) from job where name = '{name}'"), "1");
        std::fs::remove_file(older_directory.get_path(&format!("{name}.json"))).unwrap();
    };

    stop_daemon(newer_node);
    wait_for_comparison("first");
    let newer_node = newer_directory.start_daemon(&test_db);
    stop_daemon(older_node);
    let _older_node = older_directory.start_daemon(&test_db);
    newer_node.send_signal(Signal::KILL);
    expire_lease(&test_db, &newer_node);
    test_db.wait_for_rows("select count(*) from node", "1");
    wait_for_comparison("second");

    assert_eq!(test_db.query("select version from module where name = 'shop'"), "2.0");
    assert_eq!(
        test_db.query(&format!("select count(*) from audit where id > {audit_id_before} and name in ('a', 'b')")),
        "0"
    );
    assert_backlog_completes(&test_db, &keyed_run);
}

#[test]
fn removed_job_that_is_restored_keeps_its_runs_and_keys() {
    let (test_db, directory) = (TestDatabase::new(), ModulesDirectory::new());
    save_version(&directory, "2.0");
    let _daemon = directory.start_daemon(&test_db);
    let keyed_run = submit_backlog(&test_db);

    save_version(&directory, "1.0");
    test_db.wait_for_rows(JOB_NAMES_SQL, "a");
    test_db.wait_for_rows("select count(*) from _schedule_change", "0");
    let reason = test_db.query("select distinct waiting_for from run where state = 'waiting'");
    assert!(reason.contains("a module change has removed it; unless it is back by"), "{reason}");
    assert_eq!(test_db.query(RUN_STATES_SQL), "succeeded|1\nwaiting|1000");

    save_version(&directory, "2.0");
    test_db.wait_for_rows(JOB_NAMES_SQL, "a\nb");
    assert_backlog_completes(&test_db, &keyed_run);
}

#[test]
fn removed_job_has_its_runs_canceled_after_grace_period() {
    let (test_db, directory) = (TestDatabase::new(), ModulesDirectory::new());
    save_version(&directory, "2.0");
    let _daemon = directory.start_daemon(&test_db);
    let keyed_run = submit_backlog(&test_db);
    save_version(&directory, "1.0");
    test_db.wait_for_rows(JOB_NAMES_SQL, "a");
    assert_eq!(test_db.query("select round(extract(epoch from expires - now()) / 300) from _removed_job"), "3");

    test_db.query("update _removed_job set expires = now()");
    test_db.wait_for_rows(RUN_STATES_SQL, "canceled|1000\nsucceeded|1");
    save_version(&directory, "2.0");
    test_db.wait_for_rows(JOB_NAMES_SQL, "a\nb");
    assert_ne!(test_db.query("select submit('b', key => 'k')"), keyed_run);
}

#[test]
fn job_with_new_uuid_and_same_name_is_the_same_job() {
    let (test_db, directory) = (TestDatabase::new(), ModulesDirectory::new());
    save_version(&directory, "2.0");
    let _daemon = directory.start_daemon(&test_db);
    let keyed_run = submit_backlog(&test_db);

    directory.save_file("shop.json", build_module("shop-3.0", &[(1, "a", "one.sql"), (3, "b", "two.sql")]));
    test_db.wait_for_rows(INSTALLED_MODULES_SQL, "shop|3.0|");
    assert_eq!(test_db.query("select right(uuid::text, 1), enabled from job where name = 'b'"), "3|f");
    assert_backlog_completes(&test_db, &keyed_run);
}

#[test]
fn module_with_duplicate_job_name_fails_with_cause() {
    let (test_db, directory) = (TestDatabase::new(), ModulesDirectory::new());
    test_db.query("insert into job (name, type) values ('a', 'sql')");
    save_version(&directory, "1.0");
    let _daemon = directory.start_daemon(&test_db);
    let expected_error = format!("role \"{}\" already has a job named \"a\", which no module installed", test_db.name);
    test_db.wait_for_rows(&format!("select strpos(error, '{expected_error}') > 0 from module"), "t");
}
