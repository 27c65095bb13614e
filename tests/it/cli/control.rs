//! The commands that change state: submit, cancel, restart, enable, pause and token.

use std::io::Write;
use std::process::Stdio;

use super::{build_command, read_line, run_pgjobd, run_pgjobd_as, spawn_pgjobd, wait_for_output};
use crate::support::database::TestDatabase;
use crate::support::postgres::Postgres;
use crate::support::synchronization::{GATE_SQL, Gate};
use crate::support::tenants::Role;

#[test]
fn submit_passes_options_and_preserves_number_precision() {
    let test_db = TestDatabase::new();
    test_db.create_job("echo", "sql", "select");
    let arguments =
        r#"submit echo -p '{"n": 12345678901234567890.10}' --key k --priority -2 --description d --run-at 2040-01-02"#;
    assert_eq!(run_pgjobd(&test_db, arguments).stdout, "1\n");
    assert_eq!(run_pgjobd(&test_db, &format!("{arguments} --json")).parse_json()["id"], 1);
    assert_eq!(
        test_db.query("select params, key, priority, description, scheduled = '2040-01-02Z' from run"),
        r#"{"n": 12345678901234567890.10}|k|-2|d|t"#
    );
    let mut stdin_submit = build_command(&test_db, &test_db.name, "submit echo --params -");
    let mut stdin_submit = stdin_submit.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    stdin_submit.stdin.take().unwrap().write_all("\u{feff}{\r\n\"a\": 1}\r\n".as_bytes()).unwrap();
    assert_eq!(
        test_db.query(&format!("select params from run where id = {}", wait_for_output(stdin_submit).stdout)),
        r#"{"a": 1}"#
    );
}

#[test]
fn submit_wait_streams_log_and_exits_with_run_outcome() {
    let test_db = TestDatabase::new();
    test_db.create_job(
        "work",
        "sql",
        &format!("do $$begin raise notice 'begun'; end$$; {GATE_SQL}; select 6 / (pgjobd.params() ->> 'by')::int as n"),
    );
    run_pgjobd(&test_db, "submit work --wait --timeout 100ms")
        .assert_exit(7, "run 1 is still waiting, and continues (waiting for a node");
    run_pgjobd(&test_db, "cancel 1").assert_exit(0, "run 1 is canceled");
    let _daemon = test_db.start_daemon(&[]);

    let gate = Gate::close(&test_db);
    let [succeeding_run, failing_run, canceled_run] = [2, 0, 1].map(|divisor| {
        let mut waiter =
            spawn_pgjobd(&test_db, &test_db.name, &format!(r#"submit work --wait -p '{{"by": {divisor}}}'"#));
        while !read_line(&mut waiter.stderr).ends_with("info  begun") {
            assert!(waiter.try_wait().unwrap().is_none());
        }
        waiter
    });
    run_pgjobd(&test_db, "restart 4").assert_exit(1, "has not ended");
    run_pgjobd(&test_db, "cancel 4").assert_exit(0, "run 4 is");
    wait_for_output(canceled_run).assert_exit(6, "run 4 canceled");
    gate.open();
    assert_eq!(wait_for_output(succeeding_run).assert_exit(0, "run 2 succeeded").stdout, "n\n3\n");
    wait_for_output(failing_run).assert_exit(1, "division by zero");

    run_pgjobd(&test_db, "cancel 2").assert_exit(1, "run 2 has already succeeded");
    assert_eq!(run_pgjobd(&test_db, "restart 4 --wait").assert_exit(0, "run 4 succeeded").stdout, "n\n6\n");
    let new_run = run_pgjobd(&test_db, "restart 2 --as-new --wait --json").parse_json();
    assert_eq!((new_run["id"].as_i64(), new_run["result"][0]["n"].as_i64()), (Some(5), Some(3)));
}

#[test]
fn submit_wait_survives_database_restart() {
    let mut postgres = Postgres::start_private();
    let test_db = TestDatabase::create_empty(&postgres);
    run_pgjobd(&test_db, "migrate").assert_exit(0, "");
    test_db.create_job("late", "sql", "select 7 as n");
    let mut waiter = spawn_pgjobd(&test_db, &test_db.name, "submit late --wait");
    assert!(read_line(&mut waiter.stderr).contains("no daemon is running"));
    postgres.stop();
    assert!(read_line(&mut waiter.stderr).contains("still waiting for run 1"));
    postgres.start();
    let _daemon = test_db.start_daemon(&[]);
    assert_eq!(wait_for_output(waiter).assert_exit(0, "succeeded").stdout, "n\n7\n");
}

#[test]
fn pause_wait_blocks_until_no_run_is_running() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    test_db.create_job("slow", "sql", GATE_SQL);
    let gate = Gate::close(&test_db);
    test_db.query("select submit('slow')");
    gate.wait_for_waiters(1);
    run_pgjobd_as(&test_db, &Role::create_tenant(&test_db, "shop").to_string(), "pause")
        .assert_exit(5, "permission denied");
    run_pgjobd(&test_db, "pause upgrade --wait --timeout 0s").assert_exit(7, "1 run running");
    let mut waiter = spawn_pgjobd(&test_db, &test_db.name, "pause upgrade --wait --until 1h");
    assert_eq!(read_line(&mut waiter.stderr), "waiting for 1 run to end");
    test_db.query("select submit('slow')");
    gate.open();
    wait_for_output(waiter).assert_exit(0, "0 runs running");
    assert_eq!(
        test_db.query("select state, left(waiting_for, 16) from run order by id"),
        "succeeded|\nwaiting|paused (upgrade)"
    );

    run_pgjobd(&test_db, "disable slow").assert_exit(0, "slow is disabled");
    run_pgjobd(&test_db, "resume").assert_exit(0, "resumed");
    assert_eq!(test_db.query("select waiting_for from run where id = 2"), "its job to be enabled");
    run_pgjobd(&test_db, "enable slow").assert_exit(0, "slow is enabled");
    assert_eq!(test_db.wait_for_run("2", "state"), "succeeded");
}

#[test]
fn token_is_printed_once_and_can_be_revoked() {
    let test_db = TestDatabase::new();
    let secret =
        run_pgjobd(&test_db, "token create ci --valid-for 2days").assert_exit(0, "cannot be shown again").stdout;
    let validity_sql = format!("select expires - created from _token where hash = sha256('{}')", secret.trim());
    assert_eq!(test_db.query(&validity_sql), "2 days");
    assert!(!run_pgjobd(&test_db, "token list").assert_exit(0, "ci").stdout.contains(secret.trim()));
    run_pgjobd(&test_db, "token create ci").assert_exit(1, "already has a token");
    run_pgjobd(&test_db, "token revoke ci").assert_exit(0, "revoked");
    run_pgjobd(&test_db, "token revoke ci").assert_exit(3, "there is no token");
    assert_eq!(test_db.query(&validity_sql), "");
}

#[test]
fn job_name_instead_of_run_id_changes_nothing_and_suggests_commands() {
    let test_db = TestDatabase::new();
    test_db.create_job("mail", "sql", "select");
    run_pgjobd(&test_db, "cancel mail").assert_exit(2, "no unfinished run").assert_exit(2, "pgjobd disable mail");
    run_pgjobd(&test_db, "restart mail").assert_exit(2, "pgjobd submit mail");
    run_pgjobd(&test_db, "cancel maill").assert_exit(3, "did you mean \"mail\"");
    test_db.query("select submit('mail') from generate_series(1, 3); select cancel(1)");
    run_pgjobd(&test_db, "cancel 2 mail").assert_exit(2, "pgjobd cancel 3 2 stops");
    run_pgjobd(&test_db, "restart mail").assert_exit(2, "pgjobd restart 1 repeats its last run (canceled)");
    assert_eq!(test_db.query("select state from run order by id"), "canceled\nwaiting\nwaiting");
    test_db.query("select submit('mail') from generate_series(1, 9)");
    run_pgjobd(&test_db, "cancel mail").assert_exit(2, "pgjobd runs mail --state waiting,running");
}
