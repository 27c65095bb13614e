//! [`InternalPool`]: connections for the daemon's own queries, which never wait for a job.
//!
//! Every query has a timeout. A connection whose query did not complete is closed, so an unresponsive connection fails
//! only one query.

use std::time::Duration;

use deadpool::managed::{self, Metrics, Object, Pool, PoolError, RecycleError, RecycleResult};
use deadpool_postgres::ClientWrapper;
use tokio::time::timeout;
use tokio_postgres::Row;
use tokio_postgres::types::ToSql;

use crate::postgres::connect;
pub use crate::postgres::connector::{NodeConnector, format_application_name};
use crate::postgres::error::Error;

const QUERY_TIMEOUT: Duration = Duration::from_secs(10);
const LONG_QUERY_TIMEOUT: Duration = Duration::from_secs(3_600);

pub type QueryParams<'a> = &'a [&'a (dyn ToSql + Sync)];

/// Whether a commit waits for the WAL flush and for a synchronous standby.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum CommitMode {
    Synchronous,
    /// `synchronous_commit = off`, for writes that are repeated if a crash loses them.
    Asynchronous,
}

struct ConnectionManager {
    connector: NodeConnector,
    settings_sql: String,
}

impl managed::Manager for ConnectionManager {
    type Type = ClientWrapper;
    type Error = Error;

    async fn create(&self) -> Result<ClientWrapper, Error> {
        let invalidation_token = self.connector.get_invalidation_token();
        let (client, connection) = connect::open_writable_client(&self.connector.settings).await?;
        let driver = tokio::spawn(async move { drop(invalidation_token.run_until_cancelled(connection).await) });
        let client = ClientWrapper::new(client, driver);
        self.connector.configure_session(&client, &self.settings_sql).await?;
        Ok(client)
    }

    async fn recycle(&self, client: &mut ClientWrapper, _: &Metrics) -> RecycleResult<Error> {
        if client.is_closed() { Err(RecycleError::message("the connection is closed")) } else { Ok(()) }
    }
}

/// Closes the connection on drop, unless the connection has been returned to the pool.
struct DiscardGuard(Option<Object<ConnectionManager>>);

impl Drop for DiscardGuard {
    fn drop(&mut self) {
        drop(self.0.take().map(Object::take));
    }
}

#[derive(Clone)]
pub struct InternalPool {
    pool: Pool<ConnectionManager>,
}

impl InternalPool {
    pub(super) fn new(
        connector: &NodeConnector,
        max_connections: usize,
        commit_mode: CommitMode,
        lock_timeout: Duration,
    ) -> InternalPool {
        let mut settings_sql = format!("set lock_timeout = {};", lock_timeout.as_millis());
        if commit_mode == CommitMode::Asynchronous {
            settings_sql.push_str("set synchronous_commit = off;");
        }
        let pool =
            Pool::builder(ConnectionManager { connector: connector.clone(), settings_sql }).max_size(max_connections);
        InternalPool { pool: pool.queue_mode(managed::QueueMode::Lifo).build().expect("the pool has no timeouts") }
    }

    pub async fn query(&self, sql: &str, params: QueryParams<'_>) -> Result<Vec<Row>, Error> {
        self.query_with_timeout(QUERY_TIMEOUT, sql, params).await
    }

    /// Runs a query that returns exactly one row.
    pub async fn query_one(&self, sql: &str, params: QueryParams<'_>) -> Result<Row, Error> {
        Ok(self.query(sql, params).await?.swap_remove(0))
    }

    /// Runs a query whose duration grows with the user's data, under `LONG_QUERY_TIMEOUT`.
    pub async fn query_with_long_timeout(&self, sql: &str, params: QueryParams<'_>) -> Result<Vec<Row>, Error> {
        self.query_with_timeout(LONG_QUERY_TIMEOUT, sql, params).await
    }

    async fn query_with_timeout(
        &self,
        query_timeout: Duration,
        sql: &str,
        params: QueryParams<'_>,
    ) -> Result<Vec<Row>, Error> {
        let query = async {
            let mut guard = DiscardGuard(None);
            let client = guard.0.insert(self.pool.get().await.map_err(|error| match error {
                PoolError::Backend(error) => error,
                other => Error::Unavailable(other.to_string()),
            })?);
            let rows = match client.prepare_cached(sql).await {
                Ok(statement) => client.query(&statement, params).await,
                Err(error) => Err(error),
            };
            let rows = rows.map_err(Error::from);
            if rows.as_ref().err().is_none_or(Error::is_connection_reusable) {
                guard.0 = None;
            }
            rows
        };
        timeout(query_timeout, query)
            .await
            .unwrap_or_else(|_| Err(Error::ConnectionLost(format!("query timed out after {query_timeout:?}"))))
    }
}
