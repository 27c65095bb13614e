//! Connections that drop all traffic without closing, as when a firewall expires their state.

use crate::support::database::TestDatabase;
use crate::support::postgres::Postgres;
use crate::support::proxy::Proxy;
use crate::support::synchronization::{GATE_SQL, GATE_WAITERS_SQL, Gate, SHORT_LEASE_ARGS, start_daemon_with_ports};

/// Creates two jobs that each increment a row, and a proxy. `whole` is pipelined with its COMMIT, and `halves` needs a
/// second round trip to commit.
fn create_database_and_proxy() -> (TestDatabase, Proxy) {
    let test_db = TestDatabase::new();
    test_db.query("create table effect as select job, 0 as n from unnest('{whole,halves}'::text[]) job");
    test_db.create_job(
        "whole",
        "sql",
        &format!("update effect set n = n + 1 where job = 'whole' and ({GATE_SQL}) is not null"),
    );
    test_db.create_job("halves", "sql", &format!("update effect set n = n + 1 where job = 'halves'; {GATE_SQL}"));
    (test_db, Proxy::start(Postgres::get_shared().port()))
}

fn list_client_ports(test_db: &TestDatabase, condition: &str) -> String {
    test_db.query(&format!(
        "select client_port from pg_stat_activity
         where datname = current_database() and application_name like 'pgjobd%' and {condition}"
    ))
}

const OUTCOMES_SQL: &str = "select job, state, attempt, n from run join effect using (job) order by job";

#[test]
fn blackholed_listen_connection_is_replaced_with_full_reload() {
    let (test_db, proxy) = create_database_and_proxy();
    let daemon = start_daemon_with_ports(&test_db, &[proxy.port()], &[]);
    // Wait for the initial reload to complete.
    daemon.reload();
    let listener_condition = "(query like 'select _renew_lease%' or query like 'select _is_any_table_locked%')";
    let blackholed_port = list_client_ports(&test_db, listener_condition);
    proxy.blackhole_connection(&blackholed_port);
    // With triggers disabled, only a full reload detects this change.
    test_db.superuser.query(
        "set session_replication_role = replica; update job set interval = 'every 1 second' where name = 'whole'",
    );
    daemon.wait_for_log("no database, trying again");
    test_db.wait_for_rows("select n > 0 from effect where job = 'whole'", "t");
    assert_eq!(
        list_client_ports(&test_db, listener_condition).lines().filter(|port| *port != blackholed_port).count(),
        1
    );

    test_db.superuser.query("update job set interval = 'every 1 second' where name = 'halves'; notify pgjobd_reload");
    test_db.wait_for_rows("select n > 0 from effect where job = 'halves'", "t");
}

#[test]
fn blackholed_job_connection_is_abandoned_and_its_locks_released() {
    let (test_db, proxy) = create_database_and_proxy();
    let _daemon = start_daemon_with_ports(&test_db, &[proxy.port()], &[]);
    let gate = Gate::close(&test_db);
    test_db.query("select submit(name) from job");
    gate.wait_for_waiters(2);
    list_client_ports(&test_db, &format!("pid in ({GATE_WAITERS_SQL})"))
        .lines()
        .for_each(|port| proxy.blackhole_connection(port));
    gate.open();
    test_db.wait_for_rows(OUTCOMES_SQL, "halves|succeeded|2|1\nwhole|succeeded|1|1");
}

#[test]
fn single_node_recovers_runs_after_partition_longer_than_lease() {
    let (test_db, proxy) = create_database_and_proxy();
    let daemon = start_daemon_with_ports(&test_db, &[proxy.port()], &SHORT_LEASE_ARGS);
    let gate = Gate::close(&test_db);
    test_db.query("select submit(name) from job");
    gate.wait_for_waiters(2);
    proxy.blackhole_all();
    gate.open();
    daemon.wait_for_health(false);
    test_db.wait_for_rows("select alive from node", "f");
    proxy.resume_forwarding();
    test_db.wait_for_rows(OUTCOMES_SQL, "halves|succeeded|2|1\nwhole|succeeded|1|1");
}

#[test]
fn partitioned_node_kills_its_script_process() {
    let (test_db, proxy) = create_database_and_proxy();
    let partitioned_node = start_daemon_with_ports(&test_db, &[proxy.port()], &SHORT_LEASE_ARGS);
    test_db.create_job(
        "sleeps",
        "script",
        "function run() { logger.info('in'); if (job.attempt === 1) job.sleep(1e6) }",
    );
    crate::support::synchronization::wait_for_syntax_checks(&test_db);
    let run_id = test_db.query("select submit('sleeps')");
    test_db.wait_for_rows("select count(*) from run_log", "1");
    let read_child_pids =
        || std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", partitioned_node.pid())).unwrap();
    let cmdline_path = format!("/proc/{}/cmdline", read_child_pids().split_whitespace().next().unwrap());
    let _successor = test_db.start_daemon(&[]);
    proxy.blackhole_all();
    assert_eq!(test_db.wait_for_run(&run_id, "state, attempt"), "succeeded|2");
    crate::support::wait_until(|| match std::fs::read(&cmdline_path) {
        Ok(command) if !command.is_empty() => Err("the first attempt's process is still running".into()),
        _ => Ok(()),
    });
}

#[test]
fn unacknowledged_log_write_is_stored_once() {
    let (test_db, proxy) = create_database_and_proxy();
    test_db.query(&format!(
        "create function hold() returns trigger language plpgsql as $$ begin perform ({GATE_SQL}); return null; end $$;
         create trigger hold after insert on _log execute function hold();
         alter function hold set lock_timeout = 0"
    ));
    let _daemon = start_daemon_with_ports(&test_db, &[proxy.port()], &[]);
    let gate = Gate::close(&test_db);
    let run_id = test_db.query("select submit_text('script', 'function run() { logger.info(`only once`) }')");
    gate.wait_for_waiters(1);
    proxy.blackhole_connection(&list_client_ports(&test_db, &format!("pid in ({GATE_WAITERS_SQL})")));
    gate.open();
    assert_eq!(test_db.wait_for_run(&run_id, "state, attempt"), "succeeded|1");
    assert_eq!(test_db.query("select message from run_log"), "only once");
}
