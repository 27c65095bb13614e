//! A test's own database and non-superuser daemon role, and the SQL client that tests query it with.

use std::cell::RefCell;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use postgres::error::SqlState;
use postgres::{Client, NoTls, SimpleQueryMessage};

use super::daemon::Daemon;
use super::postgres::{Postgres, run_process};
use super::wait_until;

/// A lazy connection whose `search_path` ends with `pgjobd`. It reconnects after the connection is closed.
pub struct SqlClient {
    url: String,
    client: RefCell<Option<Client>>,
}

impl SqlClient {
    pub fn new(url: String) -> SqlClient {
        SqlClient { url, client: RefCell::default() }
    }

    /// Returns the rows of the last statement in psql's unaligned format: one line per row, with `|` between columns.
    pub fn try_query(&self, sql: &str) -> Result<String, String> {
        self.fetch_rows(sql).map_err(format_error)
    }

    /// Like `try_query`, for use inside `wait_until`. Panics on a syntax error or an undefined column, which no retry
    /// can fix. An undefined table or function is an ordinary error, because a daemon may yet install the schema.
    #[track_caller]
    pub fn poll_query(&self, sql: &str) -> Result<String, String> {
        match self.fetch_rows(sql) {
            Err(error) if matches!(error.code(), Some(&SqlState::SYNTAX_ERROR | &SqlState::UNDEFINED_COLUMN)) => {
                panic!("invalid query {sql}: {}", format_error(error))
            }
            result => result.map_err(format_error),
        }
    }

    fn fetch_rows(&self, sql: &str) -> Result<String, postgres::Error> {
        let mut client = self.client.borrow_mut();
        if client.as_ref().is_none_or(Client::is_closed) {
            let mut config: postgres::Config = self.url.parse().unwrap();
            *client = Some(config.options("-csearch_path=public,pgjobd").connect(NoTls)?);
        }
        let mut rows = Vec::new();
        for message in client.as_mut().unwrap().simple_query(sql)? {
            match message {
                SimpleQueryMessage::RowDescription(_) => rows.clear(),
                SimpleQueryMessage::Row(row) => {
                    rows.push(
                        (0..row.len()).map(|index| row.get(index).unwrap_or_default()).collect::<Vec<_>>().join("|"),
                    );
                }
                _ => {}
            }
        }
        Ok(rows.join("\n"))
    }

    #[track_caller]
    pub fn query(&self, sql: &str) -> String {
        match self.try_query(sql) {
            Ok(rows) => rows,
            Err(error) => panic!("{sql}: {error}"),
        }
    }

    /// Asserts that `sql` fails with an error that contains `expected_error`.
    #[track_caller]
    pub fn assert_query_fails(&self, sql: &str, expected_error: &str) {
        let result = self.try_query(sql);
        assert!(
            result.as_ref().is_err_and(|error| error.contains(expected_error)),
            "{sql}: expected {expected_error:?}, got {result:?}"
        );
    }

    /// Waits until `sql` returns `expected`. See `poll_query` for the errors that end the wait.
    #[track_caller]
    pub fn wait_for_rows(&self, sql: &str, expected: &str) {
        wait_until(|| match self.poll_query(sql) {
            Ok(rows) if rows == expected => Ok(()),
            other => Err(format!("{sql}: expected {expected:?}, got {other:?}")),
        });
    }

    /// Creates or replaces a job that has no schedule.
    #[track_caller]
    pub fn create_job(&self, name: &str, job_type: &str, text: &str) {
        self.query(&format!("select schedule({}, null, {}, '{job_type}')", quote_literal(name), quote_literal(text)));
    }

    /// Waits until `run_id` has finished, and returns `columns` of its row in the view `run`.
    #[track_caller]
    pub fn wait_for_run(&self, run_id: &str, columns: &str) -> String {
        wait_until(|| match self.query(&format!("select state, waiting_for from run where id = {run_id}")) {
            state if state.starts_with("waiting") || state.starts_with("running") => {
                Err(format!("run {run_id} is {state}"))
            }
            _ => Ok(()),
        });
        self.query(&format!("select {columns} from run where id = {run_id}"))
    }

    /// Submits `text` as a one-off run, waits until it has finished, and returns `columns` of its row in the view
    /// `run`.
    #[track_caller]
    pub fn run_text(&self, job_type: &str, text: &str, columns: &str) -> String {
        self.wait_for_run(&self.query(&format!("select submit_text('{job_type}', {})", quote_literal(text))), columns)
    }
}

fn format_error(error: postgres::Error) -> String {
    error.as_db_error().map_or(format!("{error:?}"), ToString::to_string)
}

pub fn quote_literal(text: &str) -> String {
    postgres_protocol::escape::escape_literal(text)
}

/// A database owned by its own daemon role. Dereferences to a connection as that role.
pub struct TestDatabase {
    /// The name of both the database and the daemon role.
    pub name: String,
    pub superuser: SqlClient,
    daemon_client: SqlClient,
    port: u16,
}

impl std::ops::Deref for TestDatabase {
    type Target = SqlClient;

    fn deref(&self) -> &SqlClient {
        &self.daemon_client
    }
}

impl TestDatabase {
    /// Creates a database on the shared server, in the state that `pgjobd migrate` leaves. Starts no daemon.
    pub fn new() -> TestDatabase {
        static TEMPLATE: LazyLock<String> = LazyLock::new(create_template);
        let test_db = TestDatabase::create(generate_database_name(), Postgres::get_shared(), &TEMPLATE);
        let reset_sql = format!("reassign owned by {} to {}; {RESET_IDENTITY_SQL}", *TEMPLATE, test_db.name);
        // Use a temporary connection, so that no extra backend stays in the test's database.
        test_db.connect("postgres").query(&reset_sql);
        test_db
    }

    /// Creates a database on `postgres` without the pgjobd schema.
    pub fn create_empty(postgres: &Postgres) -> TestDatabase {
        TestDatabase::create(generate_database_name(), postgres, "template1")
    }

    /// Creates an empty database and a role with the same name on another server.
    pub fn create_empty_on_other_server(&self, postgres: &Postgres) -> TestDatabase {
        TestDatabase::create(self.name.clone(), postgres, "template1")
    }

    fn create(name: String, postgres: &Postgres, template: &str) -> TestDatabase {
        let server = SqlClient::new(postgres.build_url("postgres", "postgres"));
        server.query(&format!("create role {name} login"));
        server.query(&format!("create database {name} owner {name} template {template}"));
        let [superuser, daemon_client] =
            ["postgres", &name].map(|role| SqlClient::new(postgres.build_url(role, &name)));
        TestDatabase { name, superuser, daemon_client, port: postgres.port() }
    }

    pub fn build_url(&self, role: &str) -> String {
        format!("postgres://{role}@127.0.0.1:{}/{}", self.port, self.name)
    }

    pub fn connect(&self, role: &str) -> SqlClient {
        SqlClient::new(self.build_url(role))
    }

    /// Creates a login role without access to pgjobd. Returns its name, prefixed to be unique on the server.
    pub fn create_role(&self, name: &str) -> String {
        let role = format!("{}_{name}", self.name);
        self.superuser.query(&format!("create role {role} login"));
        role
    }

    /// Returns a pgjobd command whose environment has only the database URL for `role` and a connect timeout long
    /// enough for a loaded server.
    pub fn build_command(&self, role: &str) -> std::process::Command {
        let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_pgjobd"));
        command.env_clear().env("PGJOBD_DATABASE_URL", self.build_url(role)).env("PGCONNECT_TIMEOUT", "60");
        command
    }

    /// Starts `pgjobd serve`, and waits until it is healthy.
    pub fn start_daemon(&self, args: &[&str]) -> Daemon {
        let daemon = self.spawn_daemon(args);
        daemon.wait_for_health(true);
        daemon
    }

    pub fn spawn_daemon(&self, args: &[&str]) -> Daemon {
        Daemon::spawn(self.build_command(&self.name).arg("serve").args(args))
    }
}

/// Gives a clone of the template the rows that sql/migrations/0002/identity.sql writes in a fresh install. Without
/// this, a daemon would detect the copy and pause it.
const RESET_IDENTITY_SQL: &str = "
    update _setting set notification_channel = default;
    update _origin
    set database_oid = (select oid from pg_database where datname = current_database()),
        row_xmin = pg_current_xact_id()::xid;
    delete from _role;
    insert into _role (name, id)
    select rolname, oid from pg_roles
    where has_schema_privilege(oid, 'pgjobd', 'usage') and not starts_with(rolname, 'pg_')";

fn generate_database_name() -> String {
    static NEXT_INDEX: AtomicUsize = AtomicUsize::new(0);
    format!("site{}", NEXT_INDEX.fetch_add(1, Ordering::Relaxed))
}

/// Installs the schema in a template database on the shared server. Returns the name of both that database and the
/// role that owns the schema.
fn create_template() -> String {
    let template = TestDatabase::create("schema_template".into(), Postgres::get_shared(), "template1");
    let name = &template.name;
    run_process(template.build_command(name).arg("migrate"));
    let server = SqlClient::new(Postgres::get_shared().build_url("postgres", "postgres"));
    // REASSIGN OWNED in a clone also reassigns the role's databases, so the role must own none.
    server.query(&format!("alter database {name} owner to postgres; alter database {name} allow_connections false"));
    // CREATE DATABASE fails while a client is connected to its template.
    server.wait_for_rows(&format!("select count(*) from pg_stat_activity where datname = '{name}'"), "0");
    template.name
}

/// Returns the definitions, owners, privileges and rows of `test_db`, without the values that identify the database.
fn dump_normalized(test_db: &TestDatabase) -> Vec<String> {
    let mut pg_dump = Postgres::get_shared().build_client_command("pg_dump");
    pg_dump.args(["--create", "--exclude-table-data=pgjobd._origin", "--exclude-table-data=pgjobd._role"]);
    let dump = run_process(pg_dump.args(["--dbname", &test_db.build_url("postgres")]));
    let dump = dump.replace(&test_db.query("select notification_channel from _setting"), "").replace(&test_db.name, "");
    // The key of `\restrict` and `\unrestrict` is random.
    dump.lines().filter(|line| !(line.starts_with('\\') && line.contains("restrict "))).map(str::to_owned).collect()
}

#[test]
fn template_clone_equals_fresh_install() {
    let (cloned_db, fresh_db) = (TestDatabase::new(), TestDatabase::create_empty(Postgres::get_shared()));
    run_process(fresh_db.build_command(&fresh_db.name).arg("migrate"));
    let [clone_dump, fresh_dump] = [&cloned_db, &fresh_db].map(dump_normalized);
    assert_eq!(clone_dump.iter().zip(&fresh_dump).find(|(actual, expected)| actual != expected), None);
    assert_eq!(clone_dump.len(), fresh_dump.len());

    for test_db in [&cloned_db, &fresh_db] {
        assert_eq!(test_db.query("select is_copy, has_new_system_id from _origin_state"), "f|f");
        assert_eq!(test_db.query("select row_xmin = xmin from _origin"), "t");
        assert_eq!(test_db.query("select id = to_regrole(name) from _role where name = current_user"), "t");
        assert_eq!(test_db.query("select name from _role where name = 'schema_template'"), "");
    }
    let channel_sql = "select notification_channel from _setting";
    assert_ne!(cloned_db.query(channel_sql), TestDatabase::new().query(channel_sql));
}

#[test]
fn poll_query_panics_only_on_syntax_error_or_undefined_column() {
    let client = SqlClient::new(Postgres::get_shared().build_url("postgres", "postgres"));
    for (sql, expects_panic) in
        [("selec 1", true), ("select missing", true), ("select from missing", false), ("select missing()", false)]
    {
        let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| client.poll_query(sql).is_err()));
        assert_eq!(result.ok(), (!expects_panic).then_some(true), "{sql}");
    }
}
