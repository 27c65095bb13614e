//! Modules through the daemon: installing, upgrading and removing them as their files change.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::jobs::ticks::wait_for_ticks;
use crate::support::daemon::Daemon;
use crate::support::database::TestDatabase;

pub const INSTALLED_MODULES_SQL: &str = "select name, version, error from module order by 1";
pub const JOB_NAMES_SQL: &str = "select name from job order by 1";

/// Builds a module. Each element of `jobs` is a uuid suffix, a job name, and the file that contains the job's text.
pub fn build_module(module: &str, jobs: &[(u8, &str, &str)]) -> Value {
    let mut manifest = json!({ "jobs": {}, "textresources": {} });
    for (number, name, url) in jobs {
        manifest["jobs"][build_uuid(*number)] = json!({ "name": name, "type": "sql", "module": module });
        manifest["textresources"][build_uuid(number + 100)] =
            json!({ "name": name, "type": "sql", "method": "url", "value": url, "module": module });
    }
    manifest
}

fn build_uuid(number: u8) -> String {
    format!("00000000-0000-4000-8000-{number:012}")
}

pub struct ModulesDirectory(tempfile::TempDir);

impl ModulesDirectory {
    /// Creates a directory with `one.sql` and `two.sql`, which return 1 and 2.
    pub fn new() -> ModulesDirectory {
        let directory = ModulesDirectory(tempfile::tempdir().unwrap());
        directory.save_file("one.sql", "select 1 as n");
        directory.save_file("two.sql", "select 2 as n");
        directory
    }

    fn with_shop(version: &str, url: &str) -> ModulesDirectory {
        let directory = ModulesDirectory::new();
        directory.save_file("shop.json", build_module(&format!("shop-{version}"), &[(1, "a", url)]));
        directory
    }

    pub fn get_path(&self, name: &str) -> PathBuf {
        self.0.path().join("modules").join(name)
    }

    /// Writes a temporary file and renames it to `name`, as an editor does.
    pub fn save_file(&self, name: &str, content: impl ToString) {
        let path = self.get_path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path.with_extension("tmp"), content.to_string()).unwrap();
        fs::rename(path.with_extension("tmp"), path).unwrap();
    }

    pub fn start_daemon(&self, test_db: &TestDatabase) -> Daemon {
        test_db.start_daemon(&["--modules", self.0.path().join("modules").to_str().unwrap()])
    }
}

fn wait_for_job_result(test_db: &TestDatabase, job: &str, expected: &str) {
    crate::support::wait_until(|| {
        let run = test_db.try_query(&format!("select submit('{job}')"))?;
        let actual = test_db.wait_for_run(&run, "result -> 0 ->> 'n'");
        if actual == expected { Ok(()) } else { Err(format!("{job} returns {actual:?}")) }
    });
}

pub fn stop_daemon(mut daemon: Daemon) {
    daemon.send_signal(Signal::TERM);
    daemon.wait_for_exit();
}

#[test]
fn module_is_installed_upgraded_and_removed() {
    let (test_db, directory) = (TestDatabase::new(), ModulesDirectory::new());
    let daemon = directory.start_daemon(&test_db);
    test_db.create_job("by-hand", "sql", "select 1");
    let mut first_version =
        build_module("shop-1.0.0", &[(1, "a", "one.sql"), (2, "b", "classpath:/one.sql"), (3, "c", "one.sql")]);
    first_version["jobs"][build_uuid(1)]["interval"] = json!("every 1 second");
    first_version["jobs"][build_uuid(1)]["timeout"] = json!("90 seconds");
    first_version["jobs"][build_uuid(1)]["params"] = json!({ "id": 9007199254740993u64 });
    first_version["permissions"] = json!({});
    directory.save_file("shop/shop.json", first_version);
    wait_for_ticks(&test_db, "a", 1);
    assert_eq!(test_db.query("select name, version, source, error from module"), "shop|1.0.0|shop/shop.json|");
    let columns = test_db.query("select module, timeout, params from job where name = 'a'");
    assert_eq!(columns, r#"shop-1.0.0|00:01:30|{"id": 9007199254740993}"#);
    daemon.wait_for_log("permissions");

    test_db.query("update job set enabled = false where name = 'b'");
    let second_version =
        build_module("shop-1.1.0", &[(1, "renamed", "two.sql"), (2, "b", "two.sql"), (4, "c", "two.sql")]);
    directory.save_file("shop/shop.json", second_version);
    test_db.wait_for_rows(INSTALLED_MODULES_SQL, "shop|1.1.0|");
    let jobs_sql =
        "select right(uuid::text, 1), name, interval, enabled from job where module = 'shop-1.1.0' order by 1";
    assert_eq!(test_db.query(jobs_sql), "1|renamed||t\n2|b||f\n4|c||t");
    wait_for_job_result(&test_db, "renamed", "2");
    fs::write(directory.get_path("two.sql"), "select 22 as n").unwrap();
    wait_for_job_result(&test_db, "renamed", "22");

    fs::remove_dir_all(directory.get_path("shop")).unwrap();
    test_db.wait_for_rows("select name from job union all select name from textresource", "by-hand\nby-hand");
    assert_eq!(test_db.query(INSTALLED_MODULES_SQL), "");
}

#[test]
fn new_version_can_swap_job_names() {
    let (test_db, directory) = (TestDatabase::new(), ModulesDirectory::new());
    directory.save_file("shop.json", build_module("shop-1.0", &[(1, "a", "one.sql"), (2, "b", "two.sql")]));
    let _daemon = directory.start_daemon(&test_db);
    wait_for_job_result(&test_db, "a", "1");
    directory.save_file("shop.json", build_module("shop-2.0", &[(1, "b", "one.sql"), (2, "a", "two.sql")]));
    test_db.wait_for_rows("select version = '2.0' or error is not null, error from module", "t|");
    wait_for_job_result(&test_db, "a", "2");
    wait_for_job_result(&test_db, "b", "1");
}

#[test]
fn job_moved_to_another_module_stays_disabled() {
    let (test_db, directory) = (TestDatabase::new(), ModulesDirectory::with_shop("1.0", "one.sql"));
    let daemon = directory.start_daemon(&test_db);
    test_db.wait_for_rows(JOB_NAMES_SQL, "a");
    test_db.query("update job set enabled = false");
    stop_daemon(daemon);
    directory.save_file("shop.json", build_module("shop-2.0", &[(2, "b", "one.sql")]));
    directory.save_file("tax.json", build_module("tax-1.0", &[(1, "a", "two.sql")]));
    directory.start_daemon(&test_db).reload();
    assert_eq!(test_db.query("select name, module, enabled from job order by 1"), "a|tax-1.0|f\nb|shop-2.0|t");
}

#[test]
fn invalid_edit_keeps_last_valid_version_running() {
    let (test_db, directory) = (TestDatabase::new(), ModulesDirectory::with_shop("1.0", "one.sql"));
    let mut daemon = directory.start_daemon(&test_db);
    wait_for_job_result(&test_db, "a", "1");
    test_db.create_job("taken", "sql", "select 1");
    let mut misspelled_module = build_module("shop-2.0", &[(1, "archive", "two.sql")]);
    misspelled_module["jobs"][build_uuid(1)]["name"] = json!("archiv");
    for (content, expected_error) in [
        ("{\n  \"jobs\": {,\n}".to_owned(), "shop.json:2:12"),
        (String::new(), "shop.json"),
        (misspelled_module.to_string(), "did you mean \"archive\""),
        (build_module("shop-2.0", &[(1, "a", "lost.sql")]).to_string(), "lost.sql"),
        (build_module("shop-2.0", &[(1, "a", "two.sql"), (2, "taken", "two.sql")]).to_string(), "taken"),
    ] {
        directory.save_file("shop.json", content);
        assert_eq!(daemon.reload(), "reloaded: 2 jobs, 0 problems, 1 failed modules\n");
        let module = test_db.query(INSTALLED_MODULES_SQL);
        assert!(module.starts_with("shop|1.0|") && module.contains(expected_error), "{module}");
        wait_for_job_result(&test_db, "a", "1");
    }
    stop_daemon(daemon);
    daemon = directory.start_daemon(&test_db);
    daemon.reload();
    wait_for_job_result(&test_db, "a", "1");

    test_db.query("delete from job where name = 'taken'; delete from textresource where name = 'taken'");
    assert_eq!(daemon.reload(), "reloaded: 2 jobs, 0 problems, 0 failed modules\n");
    wait_for_job_result(&test_db, "a", "2");
}

#[test]
fn bom_and_crlf_do_not_change_module() {
    let (test_db, directory) = (TestDatabase::new(), ModulesDirectory::new());
    let module = format!("{:#}", build_module("läden-1.0", &[(1, "größe 📦", "größe.sql")]));
    let text = "select length('é\n') as n";
    directory.save_file("läden/größe.sql", text);
    directory.save_file("läden/Läden.JSON", &module);
    let daemon = directory.start_daemon(&test_db);
    wait_for_job_result(&test_db, "größe 📦", "2");
    let row_versions_sql = "select m.*, j.xmin from module m, job j";
    let row_versions_before = test_db.query(row_versions_sql);
    let to_windows_text = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    directory.save_file("läden/größe.sql", to_windows_text(text));
    directory.save_file("läden/Läden.JSON", to_windows_text(&module));
    daemon.reload();
    assert_eq!(test_db.query(row_versions_sql), row_versions_before);
    wait_for_job_result(&test_db, "größe 📦", "2");
}

#[test]
fn kubernetes_volume_symlink_swaps_are_detected() {
    let (test_db, directory) = (TestDatabase::new(), ModulesDirectory::new());
    let publish_version = |version: u8| {
        directory.save_file(
            &format!("..v{version}/shop.json"),
            build_module(&format!("shop-{version}.0"), &[(1, "a", "a.sql")]),
        );
        directory.save_file(&format!("..v{version}/a.sql"), format!("select {version} as n"));
        symlink(format!("..v{version}"), directory.get_path("..data_tmp")).unwrap();
        fs::rename(directory.get_path("..data_tmp"), directory.get_path("..data")).unwrap();
    };
    publish_version(1);
    for name in ["shop.json", "a.sql"] {
        symlink(Path::new("..data").join(name), directory.get_path(name)).unwrap();
    }
    let daemon = directory.start_daemon(&test_db);
    wait_for_job_result(&test_db, "a", "1");
    for version in 2..=3 {
        publish_version(version);
        fs::remove_dir_all(directory.get_path(&format!("..v{}", version - 1))).unwrap();
        wait_for_job_result(&test_db, "a", &version.to_string());
    }
    assert!(!daemon.read_log().contains("removed"));
}

#[test]
fn nodes_with_different_module_versions_do_not_flap() {
    let test_db = TestDatabase::new();
    let (old_directory, new_directory) =
        (ModulesDirectory::with_shop("1.0", "one.sql"), ModulesDirectory::with_shop("2.0", "two.sql"));
    let old_node = old_directory.start_daemon(&test_db);
    test_db.wait_for_rows(INSTALLED_MODULES_SQL, "shop|1.0|");
    let new_node = new_directory.start_daemon(&test_db);
    test_db.wait_for_rows(INSTALLED_MODULES_SQL, "shop|2.0|");
    for daemon in [&old_node, &new_node, &old_node] {
        daemon.reload();
        assert_eq!(test_db.query(INSTALLED_MODULES_SQL), "shop|2.0|");
    }
    assert_eq!([&old_node, &new_node].map(|daemon| daemon.read_log().matches("installed").count()), [1, 1]);

    // The rollout is abandoned.
    stop_daemon(new_node);
    test_db.query("update _node set stopped = stopped - interval '15 minutes'");
    test_db.wait_for_rows(INSTALLED_MODULES_SQL, "shop|1.0|");
    let new_node = new_directory.start_daemon(&test_db);
    test_db.wait_for_rows(INSTALLED_MODULES_SQL, "shop|2.0|");
    // A reload does not wait for the stopped node to restart.
    stop_daemon(new_node);
    old_node.reload();
    assert_eq!(test_db.query(INSTALLED_MODULES_SQL), "shop|1.0|");
    let new_node = new_directory.start_daemon(&test_db);
    test_db.wait_for_rows(INSTALLED_MODULES_SQL, "shop|2.0|");
    fs::remove_file(old_directory.get_path("shop.json")).unwrap();
    old_node.reload();
    assert_eq!(test_db.query(JOB_NAMES_SQL), "a");
    fs::remove_file(new_directory.get_path("shop.json")).unwrap();
    test_db.wait_for_rows(JOB_NAMES_SQL, "");
    drop(new_node);
}

#[test]
fn unreadable_or_initially_empty_directory_removes_no_module() {
    let (test_db, directory) = (TestDatabase::new(), ModulesDirectory::with_shop("1.0", "one.sql"));
    let daemon = directory.start_daemon(&test_db);
    test_db.wait_for_rows(JOB_NAMES_SQL, "a");
    let (modules, moved_path) = (directory.0.path().join("modules"), directory.0.path().join("away"));
    fs::rename(&modules, &moved_path).unwrap();
    daemon.reload();
    daemon.wait_for_log("cannot read the modules");
    stop_daemon(daemon);
    directory.start_daemon(&test_db).reload();
    test_db.start_daemon(&[]).reload();
    fs::create_dir(&modules).unwrap();
    let daemon = directory.start_daemon(&test_db);
    daemon.reload();
    wait_for_job_result(&test_db, "a", "1");

    fs::rename(&moved_path, &modules).unwrap();
    directory.save_file("shop.json", build_module("shop-2.0", &[(1, "a", "two.sql")]));
    test_db.wait_for_rows(INSTALLED_MODULES_SQL, "shop|2.0|");
}

#[test]
fn manually_inserted_url_resource_is_read_from_modules_directory() {
    let (test_db, directory) = (TestDatabase::new(), ModulesDirectory::new());
    fs::write(directory.0.path().join("outside.sql"), "select 0 as n").unwrap();
    let _daemon = directory.start_daemon(&test_db);
    test_db.query(
        "insert into textresource (name, type, method, value) values
             ('here', 'sql', 'url', 'classpath:/one.sql'), ('late', 'sql', 'url', 'late.sql'),
             ('out', 'sql', 'url', '../outside.sql');
         insert into job (name, type) select name, type from textresource",
    );
    wait_for_job_result(&test_db, "here", "1");
    test_db.wait_for_rows("select name from job_status where problem like '%.sql%' order by 1", "late\nout");
    directory.save_file("late.sql", "select 3 as n");
    wait_for_job_result(&test_db, "late", "3");
    directory.save_file("one.sql", "select 11 as n");
    wait_for_job_result(&test_db, "here", "11");
    test_db.query("update textresource set value = 'two.sql' where name = 'here'");
    wait_for_job_result(&test_db, "here", "2");
    assert_eq!(test_db.query("select name from job_status where problem is not null"), "out");
}

/// Disables `shop`'s job `a`, submits a run of it, and starts a second node that has only the module `tax`.
fn start_peer_node(test_db: &TestDatabase) -> (ModulesDirectory, Daemon) {
    test_db.wait_for_rows(JOB_NAMES_SQL, "a");
    test_db.query("update job set enabled = false; select submit('a')");
    let peer_directory = ModulesDirectory::new();
    peer_directory.save_file("tax.json", build_module("tax-1.0", &[(2, "b", "two.sql")]));
    let daemon = peer_directory.start_daemon(test_db);
    test_db.wait_for_rows(JOB_NAMES_SQL, "a\nb");
    (peer_directory, daemon)
}

const JOB_STATE_SQL: &str = "select enabled, state from job, run where name = 'a'";
const ADVANCE_ONE_HOUR_SQL: &str =
    "update _node set joined = joined - interval '1 hour', stopped = stopped - interval '1 hour',
                              heartbeat = heartbeat - interval '1 hour' * (stopped is not null)::integer";

#[test]
fn single_node_module_survives_restart_and_crash_until_file_is_deleted() {
    let (test_db, directory) = (TestDatabase::new(), ModulesDirectory::with_shop("1.0", "one.sql"));
    let module_node = directory.start_daemon(&test_db);
    let (_peer_directory, peer_node) = start_peer_node(&test_db);
    stop_daemon(module_node);
    test_db.wait_for_rows("select count(*) from node", "1");
    peer_node.reload();
    assert_eq!(test_db.query(JOB_STATE_SQL), "f|waiting");

    // The node restarts with another modules path, and crashes long after the peer node has started.
    let moved_directory = ModulesDirectory::with_shop("1.0", "one.sql");
    let module_node =
        test_db.start_daemon(&["--modules", moved_directory.get_path("").to_str().unwrap(), "--lease", "3s"]);
    module_node.wait_for_log("installed module");
    test_db.query(ADVANCE_ONE_HOUR_SQL);
    drop(module_node);
    test_db.wait_for_rows("select count(*) from node", "1");
    test_db.query(ADVANCE_ONE_HOUR_SQL);
    peer_node.reload();
    assert_eq!(test_db.query(JOB_STATE_SQL), "f|waiting");

    let moved_directory = ModulesDirectory::with_shop("1.0", "one.sql");
    let module_node = moved_directory.start_daemon(&test_db);
    module_node.reload();
    assert_eq!(test_db.query(JOB_STATE_SQL), "f|waiting");
    fs::remove_file(moved_directory.get_path("shop.json")).unwrap();
    test_db.wait_for_rows(JOB_NAMES_SQL, "b");
}

#[test]
fn module_is_removed_when_replacement_node_lacks_it() {
    let (test_db, directory) = (TestDatabase::new(), ModulesDirectory::with_shop("1.0", "one.sql"));
    let module_node = directory.start_daemon(&test_db);
    let (peer_directory, peer_node) = start_peer_node(&test_db);
    stop_daemon(module_node);
    test_db.wait_for_rows("select count(*) from node", "1");
    test_db.query(ADVANCE_ONE_HOUR_SQL);
    test_db.wait_for_rows(JOB_NAMES_SQL, "b");

    stop_daemon(peer_node);
    peer_directory.save_file("tax.json", build_module("vat-1.0", &[(3, "c", "two.sql")]));
    let _replacement_node = peer_directory.start_daemon(&test_db);
    test_db.wait_for_rows(JOB_NAMES_SQL, "c");
}

#[test]
fn deleted_module_is_removed_after_five_seconds_and_stays_disabled_when_restored() {
    let (test_db, directory) = (TestDatabase::new(), ModulesDirectory::with_shop("1.0", "one.sql"));
    let _daemon = directory.start_daemon(&test_db);
    test_db.wait_for_rows(JOB_NAMES_SQL, "a");
    test_db.query("update job set enabled = false; select submit('a')");
    // Only the minimum delay is asserted, because load cannot shorten it.
    let deleted_at = Instant::now();
    fs::remove_file(directory.get_path("shop.json")).unwrap();
    test_db.wait_for_rows(JOB_NAMES_SQL, "");
    assert!(deleted_at.elapsed() >= Duration::from_secs(5), "removed after {:?}", deleted_at.elapsed());

    directory.save_file("shop.json", build_module("shop-1.0", &[(1, "a", "one.sql")]));
    test_db.wait_for_rows("select name, enabled from job", "a|f");
}
