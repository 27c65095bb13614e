//! [`BackendProcess`]: inspects and terminates the server process of a job connection through a second connection, for
//! when the job connection itself is unresponsive.

use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::reset::build_node_connection_filter;
use super::wire_client::{Reply, WireClient};
use crate::postgres::config::settings::Settings;
use crate::postgres::connect;
use crate::postgres::error::Error;

/// The timeout for a reply to a statement that does no user work.
pub(super) const READ_TIMEOUT: Duration = Duration::from_secs(10);
const TERMINATE_RETRY_DELAY: Duration = Duration::from_secs(2);

pub(super) struct BackendProcess {
    pub login: Settings,
    pub application_name: String,
    pub pid: String,
    /// When the process had `pid`, in epoch seconds by the server's clock. A backend that started later has reused the
    /// pid.
    pub observed_at: String,
}

impl BackendProcess {
    /// Returns whether the process has exited or is waiting for the client. Returns false if the query fails.
    pub async fn is_idle(&self) -> bool {
        matches!(self.query_activity("wait_event_type is distinct from 'Client'", &[], "").await, Ok(Some(0)))
    }

    /// Terminates the process. The server may never detect that the connection was closed, and would then hold its
    /// transaction's locks indefinitely. A pooler may have reassigned the process to another client, so it is
    /// terminated only if it still belongs to this node.
    pub async fn terminate(self) {
        let args = [Some(self.application_name.as_str())];
        while let Err(Error::Unavailable(_) | Error::ConnectionLost(_)) = self
            .query_activity(&build_node_connection_filter("$3"), &args, "pg_catalog.pg_terminate_backend(pid)")
            .await
        {
            sleep(TERMINATE_RETRY_DELAY).await;
        }
    }

    /// Selects `columns` from this process's row of `pg_stat_activity` if `condition` holds, and returns the row count.
    async fn query_activity(
        &self,
        condition: &str,
        args: &[Option<&str>],
        columns: &str,
    ) -> Result<Option<i64>, Error> {
        let sql = format!(
            "select {columns} from pg_catalog.pg_stat_activity
             where pid = $1::integer and extract(epoch from backend_start) <= $2::numeric and {condition}"
        );
        let mut wire = WireClient::new(connect::open_raw_stream(&self.login).await?.0);
        wire.push_statement(&sql, &[&[Some(self.pid.as_str()), Some(self.observed_at.as_str())], args].concat())?;
        wire.sync();
        let mut row_count = None;
        while wire.count_pending_segments() > 0 {
            let reply = timeout(READ_TIMEOUT, wire.read_reply()).await.map_err(|_| {
                Error::ConnectionLost(format!("query on pg_stat_activity timed out after {READ_TIMEOUT:?}"))
            })??;
            if let Reply::Complete(rows) = reply {
                row_count = rows;
            }
        }
        wire.send_terminate();
        Ok(row_count)
    }
}
