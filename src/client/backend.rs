//! A client's server connection, and the scope of the settings that the client's queries need.

use std::time::{Duration, Instant};

use deadpool_postgres::ClientWrapper;
use tokio_postgres::error::SqlState;

use super::error::{Error, ErrorKind, Result};
use super::parameter::{Parameters, encode_untyped};
use crate::postgres::config::settings::Settings;
use crate::postgres::connect;

/// These settings override the defaults of the role and of the database.
const REQUIRED_SETTINGS: [&str; 6] = [
    "search_path = pgjobd, pg_temp",
    "row_security = on",
    "timezone = 'UTC'",
    "intervalstyle = 'postgres'",
    "jit = off",
    "max_parallel_workers_per_gather = 0",
];

/// How long settings, prepared statements and cursors may live.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum StateScope {
    /// Used by the daemon, which rejects a pooler in transaction mode.
    Session,
    /// Used by the command line. Each call is an explicit transaction, and leaves no state for a pooler's next client.
    Transaction,
}

pub(super) struct Backend {
    pub client: ClientWrapper,
    pub scope: StateScope,
    /// Whether `default_transaction_read_only` was on at login.
    pub is_read_only: bool,
    /// The SET LOCAL statements that follow each BEGIN. Empty in `StateScope::Session`.
    pub local_settings: String,
    pub opened_at: Instant,
}

impl Backend {
    pub async fn open(settings: &Settings, scope: StateScope, statement_timeout: Option<Duration>) -> Result<Backend> {
        let (client, connection) = connect::open_user_client(settings).await?;
        let is_read_only = connection.parameter("default_transaction_read_only") == Some("on");
        let client = ClientWrapper::new(client, tokio::spawn(async { drop(connection.await) }));

        let mut assignments = REQUIRED_SETTINGS.map(str::to_owned).to_vec();
        assignments.extend(statement_timeout.map(|timeout| format!("statement_timeout = {}", timeout.as_millis())));
        // A server rejects this setting on platforms that do not support it.
        let probe_sql = "select pg_catalog.set_config('client_connection_check_interval', '1s', true)";
        if client.batch_execute(probe_sql).await.is_ok() {
            assignments.push("client_connection_check_interval = '1s'".into());
        }
        let build_statements =
            |command: &str| assignments.iter().map(|setting| format!("{command} {setting};")).collect();
        let mut local_settings = String::new();
        match scope {
            StateScope::Transaction => local_settings = build_statements("set local"),
            StateScope::Session => {
                let statements: String = build_statements("set");
                client.batch_execute(&(statements + "set default_transaction_isolation = 'read committed'")).await?;
            }
        }
        Ok(Backend { client, scope, is_read_only, local_settings, opened_at: Instant::now() })
    }

    /// Runs an unnamed statement, and returns the number of rows that it changed or returned.
    pub async fn execute(&self, sql: &str, parameters: Parameters<'_>) -> Result<u64> {
        let values = encode_untyped(parameters);
        let values: Vec<_> = values.iter().map(|(value, value_type)| (value as _, value_type.clone())).collect();
        self.client.execute_typed(sql, &values).await.map_err(|error| self.convert_error(error))
    }

    /// A refused write is `Forbidden` for a read-only role. Otherwise the server has been demoted since the login, and
    /// the error stays `Unavailable`.
    pub fn convert_error(&self, error: tokio_postgres::Error) -> Error {
        let is_forbidden = self.is_read_only && error.code() == Some(&SqlState::READ_ONLY_SQL_TRANSACTION);
        let error = Error::from(error);
        if is_forbidden { Error { kind: ErrorKind::Forbidden, ..error } } else { error }
    }
}
