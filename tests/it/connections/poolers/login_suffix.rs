//! Logins of the form `role.projectref`, through a proxy that routes by that suffix as Supavisor does.

use std::process::Command;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::connections::login::write_with_mode;
use crate::support::daemon::Daemon;
use crate::support::database::TestDatabase;
use crate::support::postgres::Postgres;
use crate::support::requests::{assert_contains, call_api, run_cli};

const SUFFIX: &str = ".projectref";
const PROTOCOL_VERSION: u32 = 3 << 16;
const SSL_REQUEST_CODE: u32 = 80_877_103;

/// Removes `SUFFIX` from the startup message's `user`, and rejects a login that lacks it.
struct SuffixProxy {
    port: u16,
    _shutdown: DropGuard,
}

impl SuffixProxy {
    fn start(server_port: u16) -> SuffixProxy {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let shutdown = CancellationToken::new();
        let proxy =
            SuffixProxy { port: listener.local_addr().unwrap().port(), _shutdown: shutdown.clone().drop_guard() };
        std::thread::spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
            runtime.block_on(shutdown.run_until_cancelled(async {
                let listener = TcpListener::from_std(listener).unwrap();
                while let Ok((client, _)) = listener.accept().await {
                    tokio::spawn(forward_connection(client, server_port));
                }
            }));
        });
        proxy
    }
}

async fn forward_connection(mut client: TcpStream, server_port: u16) -> std::io::Result<()> {
    let (code, mut body) = loop {
        let (length, code) = (client.read_u32().await?, client.read_u32().await?);
        let mut body = vec![0; length as usize - 8];
        client.read_exact(&mut body).await?;
        if code != SSL_REQUEST_CODE {
            break (code, body);
        }
        client.write_all(b"N").await?;
    };
    if code == PROTOCOL_VERSION {
        let mut fields: Vec<_> = str::from_utf8(&body).unwrap().split('\0').collect();
        let user_index = fields.iter().position(|field| *field == "user").unwrap() + 1;
        let Some(role) = fields[user_index].strip_suffix(SUFFIX) else {
            let error = b"SFATAL\0CXX000\0MTenant or user not found\0\0";
            return client.write_all(&[b"E", &(error.len() as u32 + 4).to_be_bytes()[..], error].concat()).await;
        };
        fields[user_index] = role;
        body = fields.join("\0").into_bytes();
    }
    let mut server = TcpStream::connect(("127.0.0.1", server_port)).await?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    server.write_all(&[&(body.len() as u32 + 8).to_be_bytes()[..], &code.to_be_bytes(), &body].concat()).await?;
    tokio::io::copy_bidirectional(&mut client, &mut server).await.map(drop)
}

/// Gives each of `roles` the password `<role>-secret`, and requires a password of all but the superuser.
fn require_passwords(postgres: &Postgres, test_db: &TestDatabase, roles: &[&str]) {
    for role in roles {
        test_db.superuser.query(&format!("alter role \"{role}\" password '{role}-secret'"));
    }
    postgres.set_hba("host all postgres 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 scram-sha-256");
}

/// Returns the result of a one-off text that `role` submits, or its error.
fn run_text_as(test_db: &TestDatabase, role: &str, job_type: &str, text: &str) -> String {
    test_db.superuser.query(&format!("set session authorization \"{role}\""));
    let result = test_db.superuser.run_text(job_type, text, "coalesce(error, result::text)");
    test_db.superuser.query("reset session authorization");
    result
}

#[test]
fn job_and_api_logins_keep_suffix_and_password() {
    let postgres = Postgres::start_private();
    let (test_db, proxy) = (TestDatabase::create_empty(&postgres), SuffixProxy::start(postgres.port()));
    let daemon_role = test_db.name.as_str();
    // The last tenant's name equals the daemon's login name, and must not get the daemon's login.
    let suffixed_name = format!("{daemon_role}{SUFFIX}");
    let tenants = ["shop", "first.last", &suffixed_name];
    test_db.superuser.query(&tenants.map(|role| format!("create role \"{role}\" login;")).concat());
    require_passwords(&postgres, &test_db, &[&tenants[..], &[daemon_role]].concat());

    let directory = tempfile::tempdir().unwrap();
    let (passfile, secrets) = (directory.path().join("pgpass"), directory.path().join("secrets"));
    let lines = format!(
        "*:*:*:shop:shop-secret\n*:*:*:first.last{SUFFIX}:first.last-secret\n*:*:*:{suffixed_name}{SUFFIX}:{suffixed_name}-secret\n"
    );
    write_with_mode(&passfile, lines, 0o600);
    std::fs::create_dir(&secrets).unwrap();
    write_with_mode(&secrets.join("key"), "eleven-long", 0o600);
    let build_command = || -> Command {
        let mut command = test_db.build_command(daemon_role);
        let url = format!("postgres://{suffixed_name}:{daemon_role}-secret@127.0.0.1:{}/{daemon_role}", proxy.port);
        command.env("PGJOBD_DATABASE_URL", url).env("PGPASSFILE", &passfile);
        command
    };
    let daemon = Daemon::spawn(build_command().args(["serve", "--secrets"]).arg(&secrets));
    daemon.wait_for_health(true);
    test_db.superuser.query(&tenants.map(|role| format!("select grant_access('{role}');")).concat());

    for role in tenants.into_iter().chain([daemon_role]) {
        let result = run_text_as(&test_db, role, "sql", "select session_user::text as role");
        assert_eq!(result, format!(r#"[{{"role": "{role}"}}]"#));
        let token = test_db.superuser.query(&format!("select create_token('api', role => '{role}')"));
        let (status, body) = call_api(&daemon, &token, "GET", "/api/runs", "");
        assert_eq!(status, 200, "{body}");
        assert_contains(&body, &format!(r#""run_as":"{role}""#));
    }

    let script = "function run() { return job.secret('key').length + db.query('select 1 n')[0].n }";
    assert_eq!(run_text_as(&test_db, daemon_role, "script", script), "12");
    assert_contains(&run_text_as(&test_db, &suffixed_name, "script", script), "has no secret");
    let file = directory.path().join("secret.js");
    std::fs::write(&file, script).unwrap();
    let output = run_cli(build_command(), &format!("try {} --secrets {}", file.display(), secrets.display()), 0);
    assert!(output.starts_with("12\n"), "{output}");
    assert_contains(&run_cli(build_command(), "doctor", 0), "ok    connection");
}

#[test]
fn dot_in_daemon_role_name_is_not_treated_as_suffix() {
    let postgres = Postgres::start_private();
    let test_db = TestDatabase::create_empty(&postgres);
    test_db.superuser.query(&format!(
        "create role \"jobs.prod\" login; create role jobs login; grant create on database {} to \"jobs.prod\"",
        test_db.name
    ));
    require_passwords(&postgres, &test_db, &["jobs.prod", "jobs"]);
    let passfile = tempfile::NamedTempFile::new().unwrap();
    write_with_mode(passfile.path(), "*:*:*:jobs:jobs-secret\n", 0o600);
    let mut command = test_db.build_command("jobs.prod");
    let daemon =
        Daemon::spawn(command.env("PGPASSWORD", "jobs.prod-secret").env("PGPASSFILE", passfile.path()).arg("serve"));
    daemon.wait_for_health(true);
    test_db.superuser.query("select grant_access('jobs')");
    for role in ["jobs.prod", "jobs"] {
        let result = run_text_as(&test_db, role, "sql", "select session_user::text as role");
        assert_eq!(result, format!(r#"[{{"role": "{role}"}}]"#));
    }
}
