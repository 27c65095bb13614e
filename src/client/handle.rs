//! [`Client`] and its generic query methods. The other modules each add the methods for one subject.

use std::sync::Arc;

use serde::de::DeserializeOwned;

use super::backend::StateScope;
use super::connection::Connection;
use super::error::Result;
use super::parameter::Parameters;
use super::pool::{ClientPools, PoolLimits, RoleState};
use crate::postgres::config::settings::Settings;

/// A handle for one role. It is cheap to clone, and holds a connection only during a call.
#[derive(Clone)]
pub struct Client(pub(super) Arc<RoleState>);

impl ClientPools {
    pub fn get_client(&self, role: &str, oid: u32) -> Client {
        Client(self.get_role_state(role, oid))
    }
}

impl Client {
    /// Creates a client for the user's own process, with one connection at a time and no timeouts. The client connects
    /// on the first call, and works through a pooler in transaction mode.
    pub fn new(settings: Settings) -> Client {
        let role = settings.user().to_owned();
        ClientPools::with_scope(
            settings,
            PoolLimits::COMMAND_LINE_POOL,
            PoolLimits::COMMAND_LINE_POOL,
            StateScope::Transaction,
        )
        .get_client(&role, 0)
    }

    pub fn role(&self) -> &str {
        self.0.settings.user()
    }

    /// Checks out a connection for exclusive use, as for a transaction.
    pub async fn acquire_connection(&self) -> Result<Connection> {
        Ok(Connection {
            pooled: self.0.short_call_pool.acquire_connection(&self.0.settings).await?,
            _role: self.0.clone(),
        })
    }

    /// Checks out a connection from the long-call pool, so that work proportional to the user's data does not block
    /// other calls.
    pub async fn acquire_long_call_connection(&self) -> Result<Connection> {
        Ok(Connection {
            pooled: self.0.long_call_pool.acquire_connection(&self.0.settings).await?,
            _role: self.0.clone(),
        })
    }

    /// Deserializes each row of `sql` as a `T`, whose field names must match the column names.
    pub(crate) async fn query_rows<T: DeserializeOwned>(&self, sql: &str, params: Parameters<'_>) -> Result<Vec<T>> {
        Ok(self.acquire_connection().await?.query_rows(sql, params, usize::MAX).await?.0)
    }

    pub(crate) async fn query_optional_row<T: DeserializeOwned>(
        &self,
        sql: &str,
        params: Parameters<'_>,
    ) -> Result<Option<T>> {
        Ok(self.query_rows(sql, params).await?.pop())
    }

    /// Evaluates one SQL expression. In the daemon the statement stays prepared, so `expression` must be a constant.
    pub(crate) async fn query_value<T: DeserializeOwned>(
        &self,
        expression: &'static str,
        params: Parameters<'_>,
    ) -> Result<T> {
        self.acquire_connection().await?.query_value(expression, params).await
    }
}
