//! Authentication against real servers: passwords, sockets, multiple hosts, and which errors are retryable.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use bytes::BytesMut;
use pgjobd::postgres::config::settings::Settings;
use pgjobd::postgres::{Error, connect};
use postgres_protocol::message::{backend::Message, frontend};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::support::WAIT_TIMEOUT;
use crate::support::postgres::{Postgres, find_free_port};

pub fn parse_settings(url: &str) -> Settings {
    Settings::with_environment(Some(url), [("PGCONNECT_TIMEOUT".into(), "60".into())]).unwrap()
}

pub async fn query_value(settings: &Settings, expression: &str) -> String {
    let (client, connection) = connect::open_writable_client(settings).await.unwrap();
    tokio::spawn(connection);
    client.query_one(&format!("select ({expression})::text"), &[]).await.unwrap().get(0)
}

pub async fn assert_refused(settings: &Settings, expected_message: &str) {
    let error = connect::open_writable_client(settings).await.err();
    assert!(
        matches!(&error, Some(Error::Refused(message)) if message.contains(expected_message)),
        "{expected_message}: {error:?}"
    );
}

async fn assert_unavailable(settings: &Settings, expected_message: &str) {
    let error = connect::open_writable_client(settings).await.err();
    assert!(
        matches!(&error, Some(Error::Unavailable(message)) if message.contains(expected_message)),
        "{expected_message}: {error:?}"
    );
}

async fn wait_until_connectable(settings: &Settings) {
    let start_time = Instant::now();
    while let Err(error) = connect::open_writable_client(settings).await {
        assert!(start_time.elapsed() < WAIT_TIMEOUT, "{error}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

pub fn write_with_mode(file: &Path, text: impl AsRef<[u8]>, mode: u32) {
    fs::write(file, text).unwrap();
    fs::set_permissions(file, Permissions::from_mode(mode)).unwrap();
}

/// Starts a long query on a wire connection, cancels it, and asserts SQLSTATE 57014 (query_canceled).
pub async fn assert_query_cancels(settings: &Settings) {
    let (mut stream, canceller) = connect::open_raw_stream(settings).await.unwrap();
    let mut buffer = BytesMut::new();
    frontend::query("do $$ begin raise notice 'started'; perform pg_sleep(30); end $$", &mut buffer).unwrap();
    stream.write_all_buf(&mut buffer).await.unwrap();
    stream.flush().await.unwrap();
    loop {
        match Message::parse(&mut buffer).unwrap() {
            None => assert_ne!(stream.read_buf(&mut buffer).await.unwrap(), 0, "the server closed the connection"),
            Some(Message::NoticeResponse(_)) => canceller.cancel().await.unwrap(),
            Some(Message::ErrorResponse(error)) => {
                let code =
                    fallible_iterator::FallibleIterator::find(&mut error.fields(), |field| Ok(field.type_() == b'C'));
                return assert_eq!(code.unwrap().unwrap().value_bytes(), b"57014");
            }
            Some(_) => panic!("the query was not canceled"),
        }
    }
}

#[tokio::test]
async fn connects_by_url_pairs_variables_and_socket() {
    let postgres = Postgres::get_shared();
    let connection_info_sql =
        "concat_ws(' ', user, current_database(), inet_server_port(), current_setting('application_name'))";
    let port = postgres.port();
    assert_eq!(
        query_value(&parse_settings(&postgres.build_url("postgres", "postgres")), connection_info_sql).await,
        format!("postgres postgres {port} pgjobd")
    );
    assert_eq!(
        query_value(&parse_settings(&postgres.build_socket_url("postgres", "postgres")), connection_info_sql).await,
        "postgres postgres pgjobd"
    );

    let pairs = format!("host=unused.invalid hostaddr=127.0.0.1 port={port} user=postgres application_name='a b'");
    assert_eq!(
        query_value(&parse_settings(&pairs), connection_info_sql).await,
        format!("postgres postgres {port} a b")
    );

    let variables = [("PGHOST", "localhost"), ("PGPORT", &port.to_string()), ("PGOPTIONS", "-c work_mem=7MB")];
    let variables = variables.map(|(name, value)| (name.to_owned(), value.to_owned()));
    let env_settings = Settings::with_environment(Some("user=postgres"), variables).unwrap();
    assert_eq!(query_value(&env_settings, "current_setting('work_mem')").await, "7MB");
}

#[tokio::test]
async fn wire_connection_runs_and_cancels_query() {
    let postgres = Postgres::get_shared();
    for url in [postgres.build_url("postgres", "postgres"), postgres.build_socket_url("postgres", "postgres")] {
        tokio::spawn(async move { assert_query_cancels(&parse_settings(&url)).await }).await.unwrap();
    }
}

#[tokio::test]
async fn connect_errors_are_classified_as_refused_or_unavailable() {
    let postgres = Postgres::get_shared();
    postgres.run_psql("postgres", "create role conn_outsider login; create role conn_full login connection limit 0");
    postgres.run_psql("postgres", "create database conn_closed template template0");
    postgres.run_psql("postgres", "revoke connect on database conn_closed from public");
    let url = postgres.build_url("postgres", "postgres");
    let daemon_settings = parse_settings(&url);
    assert_refused(&daemon_settings.with_login("conn_nobody", None), "role \"conn_nobody\" does not exist").await;
    assert_refused(
        &daemon_settings.with_login("postgres", Some("conn_nowhere")),
        "database \"conn_nowhere\" does not exist",
    )
    .await;
    assert_refused(&daemon_settings.with_login("conn_outsider", Some("conn_closed")), "CONNECT privilege").await;
    assert_refused(&parse_settings(&format!("{url}?options=-c%20wrok_mem%3D1")), "wrok_mem").await;
    assert_refused(&parse_settings(&format!("{url}?sslmode=require")), "does not offer TLS").await;
    assert_unavailable(&daemon_settings.with_login("conn_full", None), "too many connections").await;
    assert_unavailable(&parse_settings(&format!("{url}?options=-c%20default_transaction_read_only%3Don")), "read-only")
        .await;
}

#[tokio::test]
async fn unresponsive_host_times_out() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let (unresponsive_port, live_port) = (listener.local_addr().unwrap().port(), Postgres::get_shared().port());
    let single_host =
        parse_settings(&format!("host=127.0.0.1 port={unresponsive_port} user=postgres connect_timeout=1"));
    assert_unavailable(&single_host, "connection timed out after 1 s").await;
    let two_hosts = parse_settings(&format!(
        "host=127.0.0.1,127.0.0.1 port={unresponsive_port},{live_port} user=postgres connect_timeout=1"
    ));
    // Retry, because on a loaded machine the live host can also exceed `connect_timeout`.
    wait_until_connectable(&two_hosts).await;
}

#[tokio::test]
async fn each_role_authenticates_with_its_own_password() {
    let postgres = Postgres::start_private();
    postgres.run_psql("postgres", r"create role own login password 'p@ss/1'; create role twin login password 'p@ss/1'");
    postgres.run_psql("postgres", r"create role tenant login password 'a:b\c'");
    postgres.set_hba("host all all 127.0.0.1/32 scram-sha-256");
    let directory = tempfile::tempdir().unwrap();
    let (file, port) = (directory.path().join("pgpass"), postgres.port());
    let daemon_settings =
        parse_settings(&format!("postgres://own:p%40ss%2F1@127.0.0.1:{port}/postgres?passfile={}", file.display()));
    assert_eq!(query_value(&daemon_settings, "user").await, "own");
    assert_eq!(
        query_value(&daemon_settings.with_login("own", Some("template1")), "current_database()").await,
        "template1"
    );
    // `twin` has the same password as the daemon role, so this error proves that the daemon's password is not sent.
    assert_refused(&daemon_settings.with_login("twin", None), "requires a password for role twin").await;

    let tenant_settings = daemon_settings.with_login("tenant", None);
    write_with_mode(&file, "*:*:*:tenant:stale\n", 0o600);
    assert_refused(&tenant_settings, "password authentication failed").await;
    write_with_mode(&file, "\u{feff}*:*:*:twin:p@ss/1\r\n", 0o600);
    assert_eq!(query_value(&daemon_settings.with_login("twin", None), "user").await, "twin");
    assert_refused(&tenant_settings, &format!("no line for 127.0.0.1:{port}:postgres:tenant")).await;
    let lines = format!(
        "# a comment\r\nbroken\r\nelsewhere:*:*:tenant:no\r\n*:1:*:tenant:no\r\n*:*:other:tenant:no\r\n*:*:*:\\*:no\r\n\
         127.0.0.1:{port}:postgres:tenant:a\\:b\\\\c\r\n*:*:*:*:no\r\n"
    );
    write_with_mode(&file, &lines, 0o600);
    assert_eq!(query_value(&tenant_settings, "user").await, "tenant");
    write_with_mode(&file, &lines, 0o644);
    assert_refused(&tenant_settings, "chmod 600").await;
}

#[tokio::test]
async fn password_file_may_be_group_readable_only_if_owned_by_root() {
    let postgres = Postgres::start_private();
    postgres.run_psql("postgres", "alter role postgres password 'sesame'");
    postgres.set_hba("host all all 127.0.0.1/32 scram-sha-256");
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("pgpass");
    let login = parse_settings(&format!("{}?passfile={}", postgres.build_url("postgres", "postgres"), file.display()));
    // Only root can create a file that root owns.
    if rustix::process::geteuid().is_root() {
        for mode in [0o640, 0o440] {
            write_with_mode(&file, "*:*:*:postgres:sesame\n", mode);
            assert_eq!(query_value(&login, "user").await, "postgres");
        }
        for mode in [0o660, 0o644] {
            write_with_mode(&file, "*:*:*:postgres:sesame\n", mode);
            assert_refused(&login, "640 if root owns it").await;
        }
        std::os::unix::fs::chown(&file, Some(65534), None).unwrap();
    }
    write_with_mode(&file, "*:*:*:postgres:sesame\n", 0o640);
    assert_refused(&login, "640 if root owns it").await;
}

#[tokio::test]
async fn requiressl_means_sslmode_require_unless_sslmode_overrides_it() {
    let url = Postgres::get_shared().build_url("postgres", "postgres");
    let build_settings = |query: &str, variables: &[(&str, &str)]| {
        let variables = [("PGCONNECT_TIMEOUT", "60")].iter().chain(variables);
        let variables = variables.map(|(name, value)| (name.to_string(), value.to_string()));
        Settings::with_environment(Some(&format!("{url}?{query}")), variables).unwrap()
    };
    for login in [build_settings("", &[("PGREQUIRESSL", "1")]), build_settings("requiressl=1", &[])] {
        assert_refused(&login, "does not offer TLS").await;
    }
    for login in [
        build_settings("", &[("PGREQUIRESSL", "0")]),
        build_settings("", &[("PGREQUIRESSL", "1"), ("PGSSLMODE", "prefer")]),
        build_settings("sslmode=prefer", &[("PGREQUIRESSL", "1")]),
    ] {
        assert_eq!(query_value(&login, "user").await, "postgres");
    }
}

#[tokio::test]
async fn selects_primary_among_multiple_hosts() {
    let mut primary = Postgres::start_private();
    let standby = primary.start_standby();
    let ports = [find_free_port(), standby.port(), primary.port()];
    let hosts = ports.map(|port| format!("127.0.0.1:{port}")).join(",");
    let all_hosts = parse_settings(&format!("postgres://postgres@{hosts}/postgres"));
    assert_eq!(query_value(&all_hosts, "inet_server_port()").await, primary.port().to_string());
    assert_query_cancels(&all_hosts).await;

    primary.crash();
    assert_unavailable(&all_hosts, &format!("127.0.0.1:{}: the server is a standby", standby.port())).await;
    primary.start();
    assert_eq!(query_value(&all_hosts, "inet_server_port()").await, primary.port().to_string());

    primary.stop();
    standby.promote();
    assert_eq!(query_value(&all_hosts, "inet_server_port()").await, standby.port().to_string());
}

#[tokio::test]
async fn connects_through_pgbouncer() {
    struct PoolerGuard(Child);
    impl Drop for PoolerGuard {
        fn drop(&mut self) {
            let _ = self.0.kill().and_then(|()| self.0.wait());
        }
    }
    let directory = tempfile::tempdir().unwrap();
    let (port, server_port) = (find_free_port(), Postgres::get_shared().port());
    let config = format!(
        "[databases]\npostgres = host=127.0.0.1 port={server_port}\n[pgbouncer]\nlisten_addr = 127.0.0.1\n\
         listen_port = {port}\nunix_socket_dir =\nauth_type = scram-sha-256\nauth_file = users\n"
    );
    fs::write(directory.path().join("pgbouncer.ini"), config).unwrap();
    fs::write(directory.path().join("users"), "\"postgres\" \"sesame\"\n").unwrap();
    let mut command = Command::new("pgbouncer");
    command.env("PATH", std::env::var("PATH").unwrap() + ":/usr/sbin").current_dir(&directory).stderr(Stdio::null());
    if rustix::process::geteuid().is_root() {
        command.args(["--user", "nobody"]);
    }
    let _pooler = PoolerGuard(command.arg("pgbouncer.ini").spawn().unwrap());
    let build_pooler_settings = |extra_options| {
        parse_settings(&format!("host=127.0.0.1 port={port} user=postgres password=sesame {extra_options}"))
    };
    wait_until_connectable(&build_pooler_settings("")).await;

    assert_query_cancels(&build_pooler_settings("")).await;
    assert_refused(&build_pooler_settings("password=wrong"), "authentication failed").await;
    assert_refused(&build_pooler_settings("dbname=nowhere"), "no such database").await;
    assert_refused(&build_pooler_settings("options=-cwork_mem=7MB"), "unsupported startup parameter").await;
}
