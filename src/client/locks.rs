//! Lists the nodes' blocked connections and the locks on pgjobd's tables. A backend is not mapped to its run, since
//! recording that would add a cost to every run.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::error::Result;
use super::handle::Client;
use crate::postgres::pool::internal::format_application_name;
use crate::postgres::protocol::build_node_connection_filter;
use crate::store::lock_holders::{LOCK_HOLDERS_QUERY, LockHolder, LockMonitor};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LockWait {
    pub pid: i32,
    pub node: String,
    pub role: String,
    /// The backends that hold the lock, or are ahead in its queue.
    pub blocked_by: Vec<i32>,
    /// The first 200 characters of the statement, if the role may see it.
    pub statement: Option<String>,
}

impl fmt::Display for LockWait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let LockWait { pid, node, role, blocked_by, statement } = self;
        let describe_blocker =
            |pid: &i32| if *pid == 0 { "a prepared transaction".into() } else { format!("backend {pid}") };
        let blockers = blocked_by.iter().map(describe_blocker).collect::<Vec<_>>().join(", ");
        write!(f, "backend {pid} (\"{role}\" on {node}) waits for a lock, blocked by {blockers}")?;
        statement.iter().try_for_each(|statement| write!(f, ": {statement}"))
    }
}

impl Client {
    /// Returns the locks on pgjobd's tables that block the nodes or belong to a write, and that are held for
    /// `duration`. The query takes no lock on those tables.
    pub async fn list_long_locks(&self, duration: Duration) -> Result<Vec<LockHolder>> {
        let mut monitor = LockMonitor::default();
        let mut sample_holders = async || {
            let mut holders: Vec<LockHolder> = self.query_rows(LOCK_HOLDERS_QUERY, &[]).await?;
            holders.retain(|holder| holder.blocks_nodes || (holder.mode == "ROW EXCLUSIVE" && !holder.is_node));
            Result::Ok(monitor.update_hold_durations(holders))
        };
        if sample_holders().await?.is_empty() {
            return Ok(Vec::new());
        }
        tokio::time::sleep(duration).await;
        Ok(sample_holders().await?.into_iter().filter(|holder| holder.held_for >= duration).collect())
    }

    /// Returns the lock waits longer than 1 second of the roles that this role acts for. Uses `pg_locks`, which is
    /// readable even where `wait_event` is hidden.
    pub async fn list_lock_waits(&self) -> Result<Vec<LockWait>> {
        let sql = format!(
            "select pid, n.name as node, usename as role, blocked_by,
                     case when state is not null then left(regexp_replace(query, '[[:space:]]+', ' ', 'g'), 200) end as statement
              from (select pid, pg_blocking_pids(pid) as blocked_by from pg_locks
                    where not granted and waitstart < clock_timestamp() - interval '1 second') blocked
              join pg_stat_activity using (pid), pgjobd.node n
              where blocked_by <> '{{}}' and pgjobd._acts_for(current_user, usename) and {}
              order by pid",
            build_node_connection_filter("($1 || n.name)")
        );
        self.query_rows(&sql, &[&format_application_name("")]).await
    }
}
