//! Roles with `default_transaction_read_only = on`, and distinguishing them from a demoted primary.

use pgjobd::postgres::config::settings::Settings;
use pgjobd::postgres::{Error, connect};

use crate::connections::login::{parse_settings, query_value};
use crate::support::database::TestDatabase;
use crate::support::postgres::Postgres;
use crate::support::requests::{assert_contains, call_api, run_cli};
use crate::support::tenants::Role;

const READ_ONLY_ERROR: &str = "in a read-only transaction";

/// The returned role's connection predates the read-only setting, so the test can still write through it.
fn create_read_only_tenant(test_db: &TestDatabase) -> Role {
    let tenant = Role::create_tenant(test_db, "reader");
    test_db
        .superuser
        .query(&format!("create table public.stock as select 7 as n; grant all on public.stock to {tenant}"));
    tenant.query("alter role current_user set default_transaction_read_only = on");
    tenant
}

#[test]
fn queries_of_a_read_only_role_run_and_its_writes_fail() {
    let test_db = TestDatabase::new();
    let tenant = create_read_only_tenant(&test_db);
    let _daemon = test_db.start_daemon(&[]);
    assert_eq!(tenant.run_text("sql", "select n from stock", "state, result"), r#"succeeded|[{"n": 7}]"#);
    let script = "function run() { job.save({step: 1}); job.emit(1); return db.query('select n from stock')[0].n }";
    assert_eq!(tenant.run_text("script", script, "state, result"), "succeeded|7");
    for (kind, text) in [
        ("sql", "insert into stock values (8)"),
        ("script", "function run() { db.query('insert into stock values (8)') }"),
    ] {
        let outcome = tenant.run_text(kind, text, "state, attempt, error");
        assert!(outcome.starts_with("failed|1|") && outcome.contains(READ_ONLY_ERROR), "{outcome}");
    }
    let explicit_write = "set transaction read write; insert into stock values (9)";
    assert_eq!(tenant.run_text("sql", explicit_write, "state, exactly_once"), "succeeded|t");
    assert_eq!(tenant.query("select n from stock order by n"), "7\n9");
}

#[test]
fn read_only_role_reads_through_the_command_line_and_the_api() {
    let test_db = TestDatabase::new();
    let tenant = create_read_only_tenant(&test_db);
    let daemon = test_db.start_daemon(&[]);
    tenant.create_job("report", "script", "function run() { logger.info('counted'); job.emit({n: 7}) }");
    let run = tenant.wait_for_run(&tenant.query("select submit('report')"), "id");
    let mut query = tempfile::Builder::new().suffix(".sql").tempfile().unwrap();
    std::io::Write::write_all(&mut query, b"select n * 6 as n from stock").unwrap();

    for (arguments, expected_code, expected_text) in [
        ("jobs", 0, "report"),
        ("runs --search counted", 0, "succeeded"),
        (&format!("show {run}"), 0, "succeeded"),
        (&format!("logs {run}"), 0, "counted"),
        (&format!("output {run}"), 0, "n\n7\n"),
        (&format!("try {}", query.path().display()), 0, "42"),
        ("doctor", 0, "ok    connection"),
        ("submit report", 5, READ_ONLY_ERROR),
        ("disable report", 5, READ_ONLY_ERROR),
    ] {
        assert_contains(&run_cli(test_db.build_command(&tenant.to_string()), arguments, expected_code), expected_text);
    }

    let token = tenant.query("select create_token('api')");
    for (method, path, body, expected_status, expected_text) in [
        ("GET", "/api/runs", "", 200, "succeeded"),
        ("GET", &format!("/api/runs/{run}/output"), "", 200, "n\n7\n"),
        ("POST", "/api/runs", r#"{"job": "report"}"#, 403, READ_ONLY_ERROR),
    ] {
        let (status, text) = call_api(&daemon, &token, method, path, body);
        assert_eq!(status, expected_status, "{path}: {text}");
        assert_contains(&text, expected_text);
    }
}

/// Two servers, neither a standby, with a role `reader` that is read-only and a role `writer` that never is.
fn start_two_servers() -> ([Postgres; 2], String) {
    let servers = [Postgres::start_private(), Postgres::start_private()];
    for server in &servers {
        server.run_psql(
            "postgres",
            "create role reader login; alter role reader set default_transaction_read_only = on;
             create role writer login; alter role writer set default_transaction_read_only = off",
        );
    }
    let conninfo = format!("host=127.0.0.1,127.0.0.1 port={},{} dbname=postgres", servers[0].port(), servers[1].port());
    (servers, conninfo)
}

fn demote_server(server: &Postgres) {
    server.run_psql("postgres", "alter system set default_transaction_read_only = on");
    server.reload();
}

async fn get_server_port(login: &Settings) -> Result<u16, Error> {
    let (client, connection) = connect::open_user_client(login).await?;
    tokio::spawn(connection);
    Ok(client.query_one("select inet_server_port()", &[]).await?.get::<_, i32>(0) as u16)
}

#[tokio::test]
async fn other_roles_connect_to_server_that_is_writable_for_daemon() {
    let ([first_server, mut second_server], conninfo) = start_two_servers();
    let daemon = parse_settings(&format!("{conninfo} user=postgres target_session_attrs=read-write"));
    let reader = daemon.with_login("reader", None);
    assert_eq!(query_value(&daemon, "inet_server_port()").await, first_server.port().to_string());
    assert_eq!(get_server_port(&reader).await.unwrap(), first_server.port());

    // The daemon has not reconnected, so `first_server` is still the last known primary.
    demote_server(&first_server);
    assert_eq!(get_server_port(&reader).await.unwrap(), second_server.port());
    assert_eq!(query_value(&daemon, "inet_server_port()").await, second_server.port().to_string());

    second_server.stop();
    for login in [reader, daemon.with_login("writer", None), daemon.with_login("postgres", Some("template1")), daemon] {
        let error = connect::open_raw_stream(&login).await.err();
        assert!(
            matches!(&error, Some(Error::Unavailable(reason)) if reason.contains("the server is read-only")),
            "{login}: {error:?}"
        );
    }
}

#[tokio::test]
async fn user_login_prefers_writable_server() {
    let ([first_server, second_server], conninfo) = start_two_servers();
    assert_eq!(
        get_server_port(&parse_settings(&format!("{conninfo} user=reader"))).await.unwrap(),
        first_server.port()
    );
    let error =
        get_server_port(&parse_settings(&format!("{conninfo} user=reader target_session_attrs=read-write"))).await;
    assert_contains(&error.unwrap_err().to_string(), "the server is read-only");
    demote_server(&first_server);
    assert_eq!(
        get_server_port(&parse_settings(&format!("{conninfo} user=postgres"))).await.unwrap(),
        second_server.port()
    );
}
