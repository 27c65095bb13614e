//! An explicit transaction with the client's required settings. All of its statements are unnamed.

use futures_util::TryStreamExt;
use tokio_postgres::Row;

use super::backend::{Backend, StateScope};
use super::error::{Error, Result};
use super::parameter::{Parameters, encode_untyped};

/// An uncommitted transaction is rolled back when its `Connection` is dropped, which closes the connection.
pub struct Transaction<'a> {
    backend: &'a Backend,
}

impl<'a> Transaction<'a> {
    pub(super) async fn begin(backend: &'a Backend, isolation_level: &str) -> Result<Transaction<'a>> {
        let sql = format!("begin isolation level {isolation_level}; {}", backend.local_settings);
        backend.client.batch_execute(&sql).await?;
        Ok(Transaction { backend })
    }

    pub async fn query(&self, sql: &str, parameters: Parameters<'_>) -> Result<Vec<Row>> {
        let query =
            async { self.backend.client.query_typed_raw(sql, encode_untyped(parameters)).await?.try_collect().await };
        query.await.map_err(|error| self.backend.convert_error(error))
    }

    pub async fn query_one(&self, sql: &str, parameters: Parameters<'_>) -> Result<Row> {
        self.query(sql, parameters).await?.pop().ok_or_else(Error::missing_row)
    }

    /// Returns the number of rows that the statement changed or returned.
    pub async fn execute(&self, sql: &str, parameters: Parameters<'_>) -> Result<u64> {
        self.backend.execute(sql, parameters).await
    }

    pub async fn commit(self) -> Result<()> {
        Ok(self.backend.client.batch_execute("commit").await?)
    }

    /// Commits so that a cursor WITH HOLD stays reachable. In `StateScope::Transaction` the same message begins another
    /// transaction, which has no snapshot, so that a pooler does not release the backend. The pooler closes the
    /// backend if the connection is dropped before [`close_cursors`].
    pub(super) async fn commit_keeping_cursors(self) -> Result<()> {
        if self.backend.scope == StateScope::Session {
            return self.commit().await;
        }
        // `transaction_timeout` exists since PostgreSQL 17.
        let sql = "commit; begin isolation level read committed;
                   select pg_catalog.set_config(name, '0', true) from pg_catalog.pg_settings
                   where name in ('idle_in_transaction_session_timeout', 'transaction_timeout')";
        Ok(self.backend.client.batch_execute(sql).await?)
    }
}

/// Ends the transaction that [`Transaction::commit_keeping_cursors`] may have begun, so that a pooler can reuse the
/// backend and the server logs no disconnect within a transaction.
pub(super) async fn close_cursors(backend: &Backend) -> Result<()> {
    if backend.scope == StateScope::Transaction {
        backend.client.batch_execute("close all; commit").await?;
    }
    Ok(())
}
