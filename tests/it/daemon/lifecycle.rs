//! The lifecycle of one daemon: database outages, signals, the admin port and logging.

use std::os::unix::net::UnixDatagram;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use rustix::process::{Signal, geteuid};
use serde_json::Value;

use crate::jobs::ticks::{assert_ticks_contiguous, wait_for_ticks};
use crate::support::daemon::Daemon;
use crate::support::database::{SqlClient, TestDatabase};
use crate::support::postgres::{Postgres, find_free_port, run_process};

const RELOAD_PATH: &str = "/tasks/startjob?JOB_NAME=RegisterJobsJob";

#[test]
fn admin_port_returns_expected_statuses() {
    let test_db = TestDatabase::new();
    let daemon = test_db.start_daemon(&[]);
    assert_eq!(daemon.send_request("GET", "/ping").unwrap(), (200, "pong\n".into()));
    let health: Value = serde_json::from_str(&daemon.send_request("GET", "/healthcheck").unwrap().1).unwrap();
    assert_eq!(health["healthy"], true);
    for (method, path, status) in
        [("POST", "/tasks/startjob", 400), ("POST", "/tasks/startjob?JOB_NAME=", 400), ("GET", RELOAD_PATH, 405)]
    {
        assert_eq!(daemon.send_request(method, path).unwrap().0, status, "{method} {path}");
    }
    test_db.query(
        "select schedule('good', 'every day', 'select 1'), schedule('secret-name', 'every fortnight', 'select 1')",
    );
    assert_eq!(daemon.reload(), "reloaded: 2 jobs, 1 problems, 0 failed modules\n");

    let address = daemon.build_url("").replace("http://", "");
    let second_output =
        test_db.build_command(&test_db.name).args(["serve", "--admin-addr", &address]).output().unwrap();
    assert!(!second_output.status.success() && String::from_utf8_lossy(&second_output.stderr).contains("--admin-addr"));
}

#[test]
fn each_reload_method_detects_changes_made_with_triggers_disabled() {
    let test_db = TestDatabase::new();
    let daemon = test_db.start_daemon(&[]);
    let reload_methods: [&dyn Fn(); 3] =
        [&|| drop(daemon.reload()), &|| drop(test_db.query("notify pgjobd_reload")), &|| {
            daemon.send_signal(Signal::HUP)
        }];
    test_db.create_job("quiet", "sql", "select 1");
    test_db.superuser.query("set session_replication_role = replica");
    for (year, reload) in (2090..).zip(reload_methods) {
        test_db.superuser.query(&format!("update job set interval = 'cron:0 0 0 1 6 ? {year}'"));
        reload();
        test_db.wait_for_rows("select extract(year from next_run) from job_status", &year.to_string());
    }
    test_db.superuser.query("update textresource set value = 'select 2 as n'");
    daemon.reload();
    assert_eq!(test_db.wait_for_run(&test_db.query("select submit('quiet')"), "result"), r#"[{"n": 2}]"#);
}

#[test]
fn daemon_reconnects_after_outage_at_startup_or_later() {
    let mut postgres = Postgres::start_private();
    let test_db = TestDatabase::create_empty(&postgres);
    postgres.stop();
    let daemon = test_db.spawn_daemon(&[]);
    let assert_unhealthy = || {
        daemon.wait_for_health(false);
        assert_eq!(daemon.send_request("GET", "/ping").unwrap().0, 200);
        assert_eq!(daemon.send_request("POST", RELOAD_PATH).unwrap().0, 503);
    };
    assert_unhealthy();
    postgres.start();
    daemon.wait_for_health(true);
    test_db.query("select schedule('steady', 'every 1 second', 'select 1')");
    wait_for_ticks(&test_db, "steady", 1);

    postgres.stop();
    assert_unhealthy();
    std::thread::sleep(Duration::from_secs(1));
    let outage_time = chrono::Utc::now();
    std::thread::sleep(Duration::from_secs(2));
    postgres.start();
    daemon.wait_for_health(true);
    test_db.wait_for_rows("select 1", "1");
    wait_for_ticks(&test_db, "steady", 2);
    assert_ticks_contiguous(&test_db, "steady");
    assert!(daemon.read_log().lines().count() < 15);
    let reason = test_db
        .query(&format!("select error from run where scheduled <= '{outage_time}' order by scheduled desc limit 1"));
    assert!(reason.starts_with("missed while"), "{reason}");
}

#[test]
fn daemon_waits_for_standby_promotion() {
    let primary = Postgres::start_private();
    let test_db = TestDatabase::create_empty(&primary);
    run_process(test_db.build_command(&test_db.name).arg("migrate"));
    test_db.query("select schedule('steady', 'every 1 second', 'select 1')");
    let standby = primary.start_standby();
    let url = standby.build_url(&test_db.name, &test_db.name);
    let daemon = Daemon::spawn(test_db.build_command(&test_db.name).args(["serve", "--database-url", &url]));
    daemon.wait_for_log("no database");
    daemon.wait_for_health(false);
    assert!(daemon.read_log().contains("standby") || daemon.read_log().contains("read-only"));
    standby.promote();
    daemon.wait_for_health(true);
    SqlClient::new(url).wait_for_rows("select last_state from job_status", "succeeded");
}

#[test]
fn sigterm_stops_daemon_during_database_outage() {
    let mut postgres = Postgres::start_private();
    let test_db = TestDatabase::create_empty(&postgres);
    let mut daemon = test_db.start_daemon(&["--grace", "1s", "--lease", "10min"]);
    test_db.query(
        "select submit_text('sql', 'select pg_sleep(600)'), submit_text('script', 'function run() { job.sleep(6e5) }')",
    );
    test_db.wait_for_rows("select state from run", "running\nrunning");
    postgres.crash();
    daemon.wait_for_health(false);
    daemon.send_signal(Signal::TERM);
    assert!(daemon.wait_for_exit().success());

    let mut daemon = test_db.spawn_daemon(&["--grace", "10min"]);
    daemon.wait_for_log("no database");
    daemon.send_signal(Signal::TERM);
    assert!(daemon.wait_for_exit().success());
}

#[test]
fn first_signal_drains_runs_and_second_releases_them() {
    let test_db = TestDatabase::new();
    let mut daemon = test_db.start_daemon(&["--grace", "10min"]);
    test_db.superuser.query("select pg_advisory_lock(1)");
    let script_run =
        test_db.query("select submit_text('script', $$function run() { db.query('select pg_advisory_lock(1)') }$$)");
    let long_run = test_db.query("select submit_text('sql', 'select pg_sleep(600)')");
    test_db.wait_for_rows("select state from run", "running\nrunning");
    daemon.send_signal(Signal::TERM);
    daemon.wait_for_log("stopping");
    // A separate job has its own lane, which no claim that started before the signal can be reading.
    test_db.create_job("late", "sql", "select 1");
    let late_run = test_db.query("select submit('late')");
    test_db.superuser.query("select pg_advisory_unlock(1)");
    assert_eq!(test_db.wait_for_run(&script_run, "state"), "succeeded");
    daemon.send_signal(Signal::INT);
    assert!(daemon.wait_for_exit().success());
    assert_eq!(
        test_db.query(&format!("select state from run where id in ({long_run}, {late_run})")),
        "waiting\nwaiting"
    );
    assert_eq!(test_db.query("select count(*) from node"), "0");
}

#[test]
fn systemd_receives_ready_watchdog_and_stopping() {
    let test_db = TestDatabase::new();
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("notify");
    let socket = UnixDatagram::bind(&path).unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(90))).unwrap();
    // WATCHDOG_PID must be the daemon's pid, so a shell sets it to its own pid and then execs the daemon.
    let mut command = Command::new("/bin/sh");
    command.args(["-c", r#"WATCHDOG_PID=$$ exec "$0" serve"#, env!("CARGO_BIN_EXE_pgjobd")]).env_clear();
    command
        .env("DATABASE_URL", test_db.build_url(&test_db.name))
        .env("NOTIFY_SOCKET", &path)
        .env("WATCHDOG_USEC", "300000");
    let mut daemon = Daemon::spawn(&mut command);
    let wait_for_notification = |state: &str| {
        let mut buffer = [0; 256];
        while !socket.recv(&mut buffer).map(|byte_count| buffer[..byte_count].starts_with(state.as_bytes())).unwrap() {}
    };
    ["READY=1", "WATCHDOG=1", "WATCHDOG=1"].into_iter().for_each(wait_for_notification);
    daemon.send_signal(Signal::TERM);
    wait_for_notification("STOPPING=1");
    drop(socket);
    assert!(daemon.wait_for_exit().success());
}

#[test]
fn json_logs_include_job_and_run_but_no_password() {
    const PASSWORD: &str = "open-sesame";
    let postgres = Postgres::start_private();
    let test_db = TestDatabase::create_empty(&postgres);
    test_db.query(&format!("alter role {} password '{PASSWORD}'", test_db.name));
    postgres.set_hba("host all all 127.0.0.1/32 password");
    let spawn_serve = |password: &str| {
        let mut command = test_db.build_command(&format!("{}:{password}", test_db.name));
        Daemon::spawn(command.args(["serve", "--log-format", "JSON", "--log", "trace"]))
    };
    let parse_log = |daemon: &Daemon| -> Vec<Value> {
        assert!(!daemon.read_log().contains(PASSWORD));
        daemon.read_log().lines().map(|line| serde_json::from_str(line).unwrap_or_else(|_| panic!("{line}"))).collect()
    };
    let mut rejected_daemon = spawn_serve(&format!("{PASSWORD}-not"));
    assert!(!rejected_daemon.wait_for_exit().success());
    // The admin server's thread may log TRACE lines about its shutdown after the error.
    let last_line = parse_log(&rejected_daemon).into_iter().rfind(|line| line["level"] != "TRACE").unwrap();
    assert!(last_line["message"].as_str().unwrap().contains("password authentication failed"));

    let mut daemon = spawn_serve(PASSWORD);
    daemon.wait_for_health(true);
    test_db.create_job("good", "sql", "select pgjobd.params()");
    test_db.create_job("bad", "script", "function run() { throw new Error('two\\nlines') }");
    let run_ids =
        ["good", "bad"].map(|job| test_db.query(&format!("select submit('{job}', '{{\"key\": \"{PASSWORD}\"}}')")));
    run_ids.iter().for_each(|run| drop(test_db.wait_for_run(run, "state")));
    daemon.send_signal(Signal::TERM);
    daemon.wait_for_exit();
    let lines = parse_log(&daemon);
    for (run, (job, message)) in run_ids.iter().zip([("good", "succeeded"), ("bad", "failed")]) {
        let line = lines.iter().find(|line| line["job"] == job).unwrap();
        assert_eq!((&line["run"].to_string(), line["message"].as_str().unwrap()), (run, message));
    }
    let help = run_process(test_db.build_command(&format!("{}:{PASSWORD}", test_db.name)).args(["serve", "--help"]));
    assert!(help.contains("PGJOBD_DATABASE_URL") && !help.contains(PASSWORD));
}

#[test]
fn empty_environment_variable_is_ignored() {
    let test_db = TestDatabase::new();
    let mut command = test_db.build_command(&test_db.name);
    command.arg("serve").env("PGJOBD_MODULES", "").env("PGJOBD_WORKERS", "").env("PGJOBD_LOG", "pgjobd::run=debug");
    Daemon::spawn(&mut command).wait_for_log("connected to");
}

#[test]
fn invalid_log_level_is_rejected() {
    let test_db = TestDatabase::new();
    let mut daemon = test_db.spawn_daemon(&["--log", "warning"]);
    assert!(!daemon.wait_for_exit().success() && daemon.read_log().contains("is not a level"));
}

#[test]
fn daemon_survives_closed_stderr() {
    let test_db = TestDatabase::new();
    let mut command = test_db.build_command(&test_db.name);
    command.args(["serve", "--admin-addr", "127.0.0.1:0", "--log", "debug"]).stderr(Stdio::piped());
    let mut daemon = ChildGuard(command.spawn().unwrap());
    drop(daemon.0.stderr.take());
    test_db.query("select schedule('steady', 'every 1 second', 'select 1')");
    wait_for_ticks(&test_db, "steady", 2);
}

#[test]
fn migrate_is_idempotent() {
    let test_db = TestDatabase::create_empty(Postgres::get_shared());
    let run_migrate = || run_process(test_db.build_command(&test_db.name).arg("migrate"));
    assert!(run_migrate().contains("is now at version") && run_migrate().contains("is already at version"));
    test_db.create_job("kept", "sql", "select 1");
    test_db.query("update _schema set digest = ''");
    assert!(run_migrate().contains("is now at version"));
    assert_eq!(test_db.query("select name from job"), "kept");
}

#[test]
fn daemon_rejects_newer_schema_at_startup() {
    let test_db = TestDatabase::new();
    test_db.query("update _schema set version = version + 1");
    let mut daemon = test_db.spawn_daemon(&[]);
    assert!(!daemon.wait_for_exit().success() && daemon.read_log().contains("upgrade it"));
}

/// A child process that is killed on drop.
struct ChildGuard(Child);

impl Drop for ChildGuard {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[test]
fn daemon_accepts_pgbouncer_only_in_session_mode() {
    let test_db = TestDatabase::new();
    let (name, server_port, port) = (&test_db.name, Postgres::get_shared().port(), find_free_port());
    let modes = ["session", "transaction", "statement"];
    let databases = modes
        .map(|mode| format!("{mode} = host=127.0.0.1 port={server_port} dbname={name} user={name} pool_mode={mode}\n"));
    let settings = format!("listen_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\n");
    let config_file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&config_file, format!("[databases]\n{}[pgbouncer]\n{settings}", databases.concat())).unwrap();
    let mut command = Command::new("pgbouncer");
    command
        .env("PATH", format!("{}:/usr/sbin", std::env::var("PATH").unwrap()))
        .arg(config_file.path())
        .stderr(Stdio::null());
    // PgBouncer refuses to run as root.
    if geteuid().is_root() {
        std::os::unix::fs::chown(&config_file, Some(65534), None).unwrap();
        command.uid(65534).gid(65534);
    }
    let _pgbouncer = ChildGuard(command.spawn().unwrap());
    let spawn_serve = |mode: &str| {
        let url = format!("postgres://{name}@127.0.0.1:{port}/{mode}");
        Daemon::spawn(test_db.build_command(name).args(["serve", "--database-url", &url]))
    };
    for mode in &modes[1..] {
        let mut daemon = spawn_serve(mode);
        assert!(
            !daemon.wait_for_exit().success() && daemon.read_log().contains("pooler in transaction mode"),
            "{mode}"
        );
    }
    let _daemon = spawn_serve("session");
    test_db.query("select schedule('steady', 'every 1 second', 'select 1')");
    wait_for_ticks(&test_db, "steady", 2);
    assert_eq!(test_db.run_text("script", "function run() { return db.query('select 1 n')[0].n }", "result"), "1");
}
