//! The command line through PgBouncer in transaction mode.

use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::support::database::{SqlClient, TestDatabase};
use crate::support::postgres::{Postgres, find_free_port};
use crate::support::requests::{assert_contains, run_cli};

/// Selects the session state that the pooler's next client would inherit. PgBouncer itself sets the excluded
/// parameters.
const SESSION_STATE_SQL: &str = "
    select name from pg_settings
    where source = 'session'
      and name not in ('application_name', 'client_encoding', 'DateStyle', 'TimeZone', 'standard_conforming_strings')
    union all select name from pg_prepared_statements
    union all select name from pg_cursors
    union all select 'LISTEN ' || pg_listening_channels()
    union all select 'advisory lock' from pg_locks where locktype = 'advisory' and pid = pg_backend_pid()";

/// PgBouncer in front of one test database, with the pools `single` (one backend) and `rotating` (three, round-robin).
pub struct PgBouncer {
    process: Child,
    port: u16,
    _config: NamedTempFile,
}

impl PgBouncer {
    pub fn start(server_port: u16, database: &str, role: &str) -> PgBouncer {
        let (port, config) = (find_free_port(), NamedTempFile::new().unwrap());
        let server = format!("host=127.0.0.1 port={server_port} dbname={database} user={role}");
        let text = format!(
            "[databases]\nsingle = {server} pool_size=1\nrotating = {server} pool_size=3\n\
             {database} = {server} pool_size=1\n\
             [pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\n\
             pool_mode = transaction\nserver_round_robin = 1\nignore_startup_parameters = options\n"
        );
        std::fs::write(&config, text).unwrap();
        let mut command = Command::new("pgbouncer");
        command.env("PATH", std::env::var("PATH").unwrap() + ":/usr/sbin").arg(config.path()).stderr(Stdio::null());
        // PgBouncer refuses to run as root.
        if rustix::process::geteuid().is_root() {
            std::os::unix::fs::chown(&config, Some(65534), None).unwrap();
            command.uid(65534).gid(65534);
        }
        let pgbouncer = PgBouncer { process: command.spawn().unwrap(), port, _config: config };
        pgbouncer.connect("single").wait_for_rows("select 1", "1");
        pgbouncer
    }

    pub fn get_url(&self, database: &str) -> String {
        format!("postgres://anyone@127.0.0.1:{}/{database}", self.port)
    }

    fn connect(&self, database: &str) -> SqlClient {
        SqlClient::new(self.get_url(database))
    }

    /// Makes the pool `rotating` open all of its backends, so that consecutive transactions get different ones.
    fn fill_rotating_pool(&self) {
        let clients = [(); 3].map(|()| self.connect("rotating"));
        for statement in ["begin", "commit"] {
            clients.iter().for_each(|client| drop(client.query(statement)));
        }
    }
}

impl Drop for PgBouncer {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

#[test]
fn every_command_works_repeatedly_and_leaves_no_session_state() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    let pgbouncer = PgBouncer::start(Postgres::get_shared().port(), &test_db.name, &test_db.name);
    test_db.create_job(
        "export",
        "script",
        "function run() { logger.info('exporting'); for (let n = 1; n <= 12000; n++) job.emit({n}) }",
    );
    test_db.query("create table public.tried (n integer)");
    let directory = tempfile::tempdir().unwrap();
    let module = json!({
        "jobs": { "00000000-0000-4000-8000-000000000001": { "name": "hello", "type": "sql", "module": "shop-1.0" } },
        "textresources": {
            "00000000-0000-4000-8000-000000000002":
                { "name": "hello", "type": "sql", "module": "shop-1.0", "value": "select 1" }
        },
    });
    for (file, text) in [
        ("shop.json", module.to_string().as_str()),
        ("write.sql", "prepare leaked as select; insert into tried values (1); select pgjobd.params() ->> 'x' as x"),
        (
            "write.js",
            "function run() { db.query('insert into tried values (1)'); return db.query('select 77 n')[0].n }",
        ),
        ("fail.sql", "select pg_advisory_lock(1); select 1 / 0"),
    ] {
        std::fs::write(directory.path().join(file), text).unwrap();
    }

    for database in ["single", "single", "rotating"] {
        let other_client = pgbouncer.connect(database);
        let run_command = |arguments: &str, expected_code: i32, expected_text: &str| {
            if database == "rotating" {
                pgbouncer.fill_rotating_pool();
            }
            let mut command = test_db.build_command(&test_db.name);
            command.env("PGJOBD_DATABASE_URL", pgbouncer.get_url(database)).current_dir(&directory);
            let output = run_cli(command, arguments, expected_code);
            assert_contains(&output, expected_text);
            assert_eq!(other_client.query(SESSION_STATE_SQL), "", "after {arguments}");
            output
        };
        run_command("jobs", 0, "export");
        run_command("jobs --callable", 0, "export");
        run_command("submit export --wait", 0, "");
        let run_id = test_db.query("select max(id) from run where job = 'export'");
        run_command("runs export --search exporting --since 2h", 0, "succeeded");
        run_command(&format!("show {run_id}"), 0, "succeeded");
        run_command("show export", 0, "logger.info");
        run_command("show 987654321", 3, "there is no");
        run_command(&format!("logs {run_id} --follow"), 0, "exporting");
        assert_eq!(run_command(&format!("output {run_id}"), 0, "n\n1\n").lines().last(), Some("12000"));
        run_command(&format!("output {run_id} --columns missing"), 1, "no row has the column");
        run_command(&format!("restart {run_id} --wait"), 0, "");
        run_command("disable export", 0, "");
        let waiting_run = test_db.query("select submit('export')");
        run_command(&format!("cancel {waiting_run}"), 0, "");
        assert_eq!(test_db.wait_for_run(&waiting_run, "state"), "canceled");
        run_command("enable export", 0, "");
        run_command("pause upgrade --until 30m", 0, "");
        assert_contains(&test_db.query("select paused from status"), "upgrade");
        run_command("resume", 0, "");
        run_command("deploy shop.json", 0, "deployed");
        run_command("undeploy shop", 0, "");
        run_command("token create ci", 0, "pgjobd_");
        run_command("token list", 0, "ci");
        run_command("token revoke ci", 0, "");
        run_command(r#"try write.sql --params '{"x": "given"}'"#, 0, "given");
        run_command("try write.js", 0, "77");
        run_command("try fail.sql", 1, "division by zero");
        run_command(&format!("import pg_cron --cron-database {database}"), 3, "pg_cron is not in");
        run_command("doctor", 4, "pooler in transaction mode");
        assert_eq!(test_db.query("select count(*) from tried"), "0");
    }
}

#[test]
fn command_settings_apply_on_every_backend() {
    let test_db = TestDatabase::new();
    test_db.query("select schedule('nightly', null, 'select 1'); update job set timeout = '90 minutes'");
    test_db.query(&format!("alter role {} set intervalstyle = 'iso_8601'", test_db.name));
    let pgbouncer = PgBouncer::start(Postgres::get_shared().port(), &test_db.name, &test_db.name);
    pgbouncer.fill_rotating_pool();
    let mut command = test_db.build_command(&test_db.name);
    command.env("PGJOBD_DATABASE_URL", pgbouncer.get_url("rotating"));
    let job: Value = serde_json::from_str(&run_cli(command, "show nightly --json", 0)).unwrap();
    assert_eq!(job["timeout"], "01:30:00");
}

#[test]
fn blocked_output_command_holds_no_snapshot_and_leaks_no_cursor() {
    let test_db = TestDatabase::new();
    let _daemon = test_db.start_daemon(&[]);
    let script = "function run() { for (let n = 0; n < 20000; n++) job.emit({n, padding: 'x'.repeat(10)}) }";
    let run_id = test_db.run_text("script", script, "id");
    let pgbouncer = PgBouncer::start(Postgres::get_shared().port(), &test_db.name, &test_db.name);
    let mut command = test_db.build_command(&test_db.name);
    command.env("PGJOBD_DATABASE_URL", pgbouncer.get_url("single")).args(["output", &run_id]);
    let mut export = command.stdout(Stdio::piped()).spawn().unwrap();

    let backend_sql = "select state, backend_xmin is null from pg_stat_activity
                       where datname = current_database() and query like 'fetch % from output'";
    test_db.superuser.wait_for_rows(backend_sql, "idle in transaction|t");
    export.kill().and_then(|()| export.wait()).unwrap();
    assert_eq!(pgbouncer.connect("single").query(SESSION_STATE_SQL), "");
}
