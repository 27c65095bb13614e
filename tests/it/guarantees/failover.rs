//! Node behaviour during a failover to a streaming standby.

use crate::support::database::{SqlClient, TestDatabase};
use crate::support::postgres::Postgres;
use crate::support::proxy::Proxy;
use crate::support::synchronization::{
    GATE_SQL, Gate, assert_ticks_exactly_once, create_tick_job, start_daemon_with_ports, wait_until_drained,
};

const SUBMIT_SQL: &str = "select submit_many('work', array_fill('{}'::jsonb, '{3000}'))";
const EFFECT_SQL: &str = "insert into effect select current_setting('pgjobd.run')::bigint";

fn start_synchronous_standby(primary: &Postgres) -> Postgres {
    let standby = primary.start_standby();
    primary.run_psql("postgres", "alter system set synchronous_standby_names = '*'");
    primary.reload();
    SqlClient::new(primary.build_url("postgres", "postgres"))
        .wait_for_rows("select sync_state from pg_stat_replication", "sync");
    standby
}

#[test]
fn failover_under_load_loses_no_run() {
    let mut primary = Postgres::start_private();
    let test_db = TestDatabase::create_empty(&primary);
    let standby = start_synchronous_standby(&primary);
    let ports = [primary.port(), standby.port()];
    let nodes =
        [start_daemon_with_ports(&test_db, &ports, &[]), start_daemon_with_ports(&test_db, &[ports[1], ports[0]], &[])];
    test_db.query("create table effect (run bigint)");
    test_db.create_job("work", "sql", EFFECT_SQL);
    test_db.create_job("gated", "sql", &format!("{EFFECT_SQL}; {GATE_SQL}"));
    create_tick_job(&test_db, "tick");
    let gate = Gate::close(&test_db);
    let gated_run = test_db.query("select submit('gated', key => 'k')");
    gate.wait_for_waiters(1);
    test_db.wait_for_rows("select count(*) > 0 from tick", "t");
    test_db.query(SUBMIT_SQL);
    test_db.wait_for_rows("select count(*) > 100 from effect", "t");

    primary.crash();
    nodes.iter().for_each(|node| node.wait_for_health(false));
    standby.promote();
    let standby_client = SqlClient::new(standby.build_url(&test_db.name, &test_db.name));
    assert_eq!(standby_client.query("select submit('gated', key => 'k')"), gated_run);
    standby_client.query(SUBMIT_SQL);
    wait_until_drained(&standby_client);
    assert_eq!(
        standby_client.query("select state, count(*) from run where trigger = 'submit' group by 1"),
        "succeeded|6001"
    );
    assert_eq!(standby_client.query("select count(*), count(distinct run) from effect"), "6001|6001");
    assert_eq!(standby_client.wait_for_run(&gated_run, "attempt"), "2");
    assert_ticks_exactly_once(&standby_client);
    nodes.iter().for_each(|node| node.wait_for_health(true));
}

#[test]
fn node_fails_over_from_unresponsive_host() {
    let mut primary = Postgres::start_private();
    let test_db = TestDatabase::create_empty(&primary);
    let standby = start_synchronous_standby(&primary);
    let proxy = Proxy::start(primary.port());
    // Two connect timeouts exceed the query timeout, so the node must cache which host is reachable.
    let daemon = start_daemon_with_ports(&test_db, &[proxy.port(), proxy.port(), standby.port()], &[]);
    test_db.query("create table effect (run bigint)");
    test_db.create_job("gated", "sql", &format!("{EFFECT_SQL}; {GATE_SQL}"));
    let gate = Gate::close(&test_db);
    let run_id = test_db.query("select submit('gated')");
    gate.wait_for_waiters(1);

    proxy.blackhole_all();
    primary.crash();
    standby.promote();
    let standby_client = SqlClient::new(standby.build_url(&test_db.name, &test_db.name));
    assert_eq!(standby_client.wait_for_run(&run_id, "state, (select count(*) from effect)"), "succeeded|1");
    daemon.wait_for_health(true);
}

#[test]
fn run_whose_completion_was_not_replicated_is_taken_over() {
    let mut primary = Postgres::start_private();
    let test_db = TestDatabase::create_empty(&primary);
    let mut standby = primary.start_standby();
    // The lease outlasts the failover, so only the node itself can detect the lost completion.
    let _daemon = start_daemon_with_ports(&test_db, &[primary.port(), standby.port()], &["--lease", "10min"]);
    test_db.query("create table effect (run bigint)");
    test_db.create_job("gated", "sql", &format!("{EFFECT_SQL}; {GATE_SQL}"));
    test_db.create_job("long-running", "script", "function run() { logger.info('in'); job.sleep(1e6) }");
    let script_run = test_db.query("select submit('long-running')");
    test_db.wait_for_rows("select count(*) from run_log", "1");
    let gate = Gate::close(&test_db);
    let run_id = test_db.query("select submit('gated')");
    let standby_client = SqlClient::new(standby.build_url(&test_db.name, &test_db.name));
    standby_client.wait_for_rows("select count(*) from run where state = 'running'", "2");
    standby.stop();
    gate.open();
    assert_eq!(test_db.wait_for_run(&run_id, "state, attempt"), "succeeded|1");

    primary.crash();
    standby.start();
    standby.promote();
    standby_client.wait_for_rows("select count(*) from effect", "1");
    assert_eq!(standby_client.wait_for_run(&run_id, "state, attempt, (select count(*) from effect)"), "succeeded|2|1");
    assert_eq!(standby_client.query(&format!("select state, attempt from run where id = {script_run}")), "running|1");
}

#[test]
fn text_id_reused_after_failover_does_not_hit_stale_cache() {
    let mut primary = Postgres::start_private();
    let test_db = TestDatabase::create_empty(&primary);
    let mut standby = primary.start_standby();
    let _daemon = start_daemon_with_ports(&test_db, &[primary.port(), standby.port()], &[]);
    let standby_client = SqlClient::new(standby.build_url(&test_db.name, &test_db.name));
    standby_client.wait_for_rows("select count(*) from node", "1");
    standby.stop();
    assert_eq!(test_db.run_text("sql", "select 'lost' as text", "result"), r#"[{"text": "lost"}]"#);

    primary.crash();
    standby.start();
    standby.promote();
    standby_client.wait_for_rows("select 1", "1");
    assert_eq!(standby_client.run_text("sql", "select 'later' as text", "result"), r#"[{"text": "later"}]"#);
}
