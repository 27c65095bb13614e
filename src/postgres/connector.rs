//! [`NodeConnector`]: the settings, `application_name` and invalidation token that all connections of a node share.

use std::sync::{Arc, Mutex};

use tokio_postgres::Client;
use tokio_util::sync::CancellationToken;

use super::config::settings::Settings;
use super::error::Error;

/// Session settings of internal connections, which override the role's and the database's.
/// `sql/internal/queue/claim.sql` depends on the planner settings.
const SESSION_SETTINGS_SQL: &str = "
    set search_path = pgjobd, pg_temp;
    set default_transaction_isolation = 'read committed';
    set statement_timeout = 0;
    set idle_session_timeout = 0;
    set row_security = on;
    set standard_conforming_strings = on;
    set pgjobd.notify = on;
    set client_min_messages = warning;
    set work_mem = '32MB';
    set jit = off;
    set max_parallel_workers_per_gather = 0;
    set plan_cache_mode = force_generic_plan;
    set enable_seqscan = off;
    set enable_bitmapscan = off;";

/// A node's connection settings. All of its connections have the same `application_name`, by which another node finds
/// and terminates them.
#[derive(Clone)]
pub struct NodeConnector {
    pub settings: Settings,
    pub application_name: String,
    invalidation_token: Arc<Mutex<CancellationToken>>,
}

pub fn format_application_name(node_name: &str) -> String {
    format!("pgjobd {node_name}")
}

impl NodeConnector {
    pub fn new(settings: Settings, node_name: &str) -> NodeConnector {
        NodeConnector {
            settings,
            application_name: format_application_name(node_name),
            invalidation_token: Arc::default(),
        }
    }

    /// Returns a token that is canceled when the currently open connections are invalidated.
    pub(super) fn get_invalidation_token(&self) -> CancellationToken {
        self.invalidation_token.lock().expect("no panic under this lock").clone()
    }

    /// Closes all internal connections and idle job connections. Called after a connection has timed out or the primary
    /// has changed.
    pub fn invalidate_connections(&self) {
        std::mem::take(&mut *self.invalidation_token.lock().expect("no panic under this lock")).cancel();
    }

    /// Applies `SESSION_SETTINGS_SQL` and the node's `application_name` to `client`, and then runs `extra_sql`.
    pub(super) async fn configure_session(&self, client: &Client, extra_sql: &str) -> Result<(), Error> {
        let name_literal = postgres_protocol::escape::escape_literal(&self.application_name);
        let sql = format!("{SESSION_SETTINGS_SQL} set application_name = {name_literal}; {extra_sql}");
        client.batch_execute(&sql).await?;
        // The server rejects this setting on platforms that do not support it.
        let _ = client.batch_execute("set client_connection_check_interval = '1s'").await;
        Ok(())
    }
}
