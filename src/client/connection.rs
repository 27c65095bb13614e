//! A connection that is checked out of its pool. The connection is returned only if its last query has completed, so
//! dropping a call midway closes the connection, which makes the server cancel the query.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::TryStreamExt;
use serde::de::DeserializeOwned;

use super::backend::{Backend, StateScope};
use super::error::{Error, ErrorKind, Result};
use super::parameter::{Parameters, encode, encode_untyped};
use super::pool::{PooledConnection, RoleState};
use super::timeout::run_with_timeout;
use super::transaction::Transaction;

pub struct Connection {
    pub(super) pooled: PooledConnection,
    /// Keeps the role's per-role connection limit alive, which is dropped with the last reference to the role.
    pub(super) _role: Arc<RoleState>,
}

impl Connection {
    /// Begins a transaction. The connection is closed on drop, and not returned to the pool.
    pub async fn begin_transaction(&mut self) -> Result<Transaction<'_>> {
        Transaction::begin(self.detach_backend(), "read committed").await
    }

    /// Returns the backend, which is returned to the pool only if `reusable` is set again.
    pub(super) fn detach_backend(&mut self) -> &Backend {
        self.pooled.is_reusable = false;
        self.pooled.get_backend()
    }

    /// Returns the rows, and whether reading stopped early because they reached `max_bytes`.
    pub(super) async fn query_rows<T: DeserializeOwned>(
        mut self,
        sql: &str,
        params: Parameters<'_>,
        max_bytes: usize,
    ) -> Result<(Vec<T>, bool)> {
        let sql = format!("select row_to_json(found)::text from ({sql}) found");
        let (statement_timeout, backend) = (self.pooled.statement_timeout(), self.detach_backend());
        let query = async {
            let convert_error = |error| backend.convert_error(error);
            let stream = backend.client.query_typed_raw(&sql, encode_untyped(params)).await.map_err(convert_error)?;
            let (mut stream, mut rows, mut total_bytes) = (pin!(stream), Vec::new(), 0);
            while let Some(row) = stream.try_next().await.map_err(convert_error)? {
                if total_bytes >= max_bytes {
                    return Ok((rows, true));
                }
                total_bytes += row.raw_size_bytes();
                rows.push(serde_json::from_str(row.get(0))?);
            }
            Ok((rows, false))
        };
        let (result, is_reusable) =
            run_call(backend, statement_timeout, query, |(_, is_truncated)| !is_truncated).await;
        self.pooled.is_reusable = is_reusable;
        result
    }

    pub(super) async fn query_value<T: DeserializeOwned>(
        mut self,
        expression: &str,
        params: Parameters<'_>,
    ) -> Result<T> {
        let sql = format!("select to_json({expression})::text");
        let (statement_timeout, backend) = (self.pooled.statement_timeout(), self.detach_backend());
        let query = async {
            let client = &backend.client;
            let rows = async {
                let stream = match backend.scope {
                    StateScope::Session => client.query_raw(&client.prepare_cached(&sql).await?, encode(params)).await,
                    StateScope::Transaction => client.query_typed_raw(&sql, encode_untyped(params)).await,
                };
                stream?.try_collect::<Vec<_>>().await
            };
            let row = rows.await.map_err(|error| backend.convert_error(error))?.pop().ok_or_else(Error::missing_row)?;
            Ok(serde_json::from_str(row.get::<_, Option<&str>>(0).unwrap_or("null"))?)
        };
        let (result, is_reusable) = run_call(backend, statement_timeout, query, |_| true).await;
        self.pooled.is_reusable = is_reusable;
        result
    }

    /// Returns the number of affected rows.
    pub(super) async fn execute(mut self, sql: &str, params: Parameters<'_>) -> Result<u64> {
        let (statement_timeout, backend) = (self.pooled.statement_timeout(), self.detach_backend());
        let (result, is_reusable) = run_call(backend, statement_timeout, backend.execute(sql, params), |_| true).await;
        self.pooled.is_reusable = is_reusable;
        result
    }
}

/// Runs `query` as a transaction of its own, and returns its result and whether the connection is reusable.
/// `is_complete` tells whether `query` has read all of its rows.
async fn run_call<T>(
    backend: &Backend,
    statement_timeout: Option<Duration>,
    query: impl Future<Output = Result<T>>,
    is_complete: impl Fn(&T) -> bool,
) -> (Result<T>, bool) {
    let is_reusable = |result: &Result<T>| match result {
        Ok(value) => is_complete(value),
        Err(error) => !matches!(error.kind, ErrorKind::Unavailable | ErrorKind::Internal),
    };
    let call = async {
        if backend.scope == StateScope::Session {
            return query.await;
        }
        // Each future sends its request when first polled, so BEGIN and the query share a round trip.
        let (transaction, result) = tokio::join!(biased; Transaction::begin(backend, "read committed"), query);
        let transaction = transaction.map_err(|error| Error { kind: ErrorKind::Unavailable, ..error })?;
        if is_reusable(&result) {
            // After a failed statement, COMMIT rolls back.
            transaction.commit().await?;
        }
        result
    };
    let result = run_with_timeout(statement_timeout, call).await;
    let is_reusable = is_reusable(&result);
    (result, is_reusable)
}
