//! Finds the transactions that hold locks on the relations of the schema pgjobd, and each lock's age.
//!
//! `pg_stat_activity` hides the start of another role's transaction, so the time is measured between samples.

use std::collections::HashMap;
use std::fmt;
use std::time::{Duration, Instant};

use serde::Deserialize;
use tokio_postgres::GenericClient;

use crate::postgres::Error;

/// This query takes no lock on pgjobd's relations. Each row has the fields of a [`LockHolder`], and a transaction's
/// strongest lock is first.
pub const LOCK_HOLDERS_QUERY: &str = "
    select l.virtualtransaction as transaction, l.pid, c.relname::text as relation, m.name as mode,
           l.granted, effect.blocks_nodes,
           coalesce(a.application_name like 'pgjobd %', false) as is_node
    from pg_catalog.pg_locks l
    join pg_catalog.pg_class c on c.oid = l.relation
    join pg_catalog.unnest(array[
        'ACCESS SHARE', 'ROW SHARE', 'ROW EXCLUSIVE', 'SHARE UPDATE EXCLUSIVE', 'SHARE', 'SHARE ROW EXCLUSIVE',
        'EXCLUSIVE', 'ACCESS EXCLUSIVE'
    ]) with ordinality m (name, strength) on pg_catalog.replace(pg_catalog.initcap(m.name), ' ', '') || 'Lock' = l.mode
    left join pg_catalog.pg_stat_activity a on a.pid = l.pid,
    lateral (
        select m.strength = 8 or (m.strength >= 5 and c.relname::text <> all ('{job, textresource, _module}'))
    ) effect (blocks_nodes)
    where (l.granted or effect.blocks_nodes) and l.pid is distinct from pg_catalog.pg_backend_pid() and c.relkind in ('r', 'v')
      and c.relnamespace = pg_catalog.to_regnamespace('pgjobd')
      and l.database = (select oid from pg_catalog.pg_database where datname = pg_catalog.current_database())
    order by m.strength desc, c.relname desc";

#[derive(Debug, Clone, Deserialize)]
pub struct LockHolder {
    /// The virtual transaction id.
    pub transaction: String,
    /// `None` for a prepared transaction.
    pub pid: Option<i32>,
    pub relation: String,
    /// The lock mode, in the syntax of the LOCK command.
    pub mode: String,
    /// A request that is not yet granted blocks later queries as the lock itself would.
    pub granted: bool,
    /// Whether the lock conflicts with claiming or completing runs.
    pub blocks_nodes: bool,
    pub is_node: bool,
    /// The time since the first sample that contained this lock.
    #[serde(skip)]
    pub held_for: Duration,
}

impl LockHolder {
    /// Whether this is the lock of VACUUM, ANALYZE or a concurrent index build, which blocks no query.
    pub fn is_vacuum(&self) -> bool {
        self.mode == "SHARE UPDATE EXCLUSIVE"
    }
}

impl fmt::Display for LockHolder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let holder = self.pid.map_or("a prepared transaction".into(), |pid| format!("backend {pid}"));
        let verb = if self.granted { "holds" } else { "has requested" };
        write!(f, "{holder} {verb} a lock on pgjobd.{} in {} mode", self.relation, self.mode)
    }
}

/// Describes each transaction in `holders` by its first lock.
pub fn describe_lock_holders(holders: &[LockHolder]) -> String {
    let mut by_transaction = indexmap::IndexMap::new();
    for holder in holders {
        by_transaction.entry(&holder.transaction).or_insert_with(|| holder.to_string());
    }
    by_transaction.into_values().collect::<Vec<_>>().join("; ")
}

#[derive(Default)]
pub struct LockMonitor {
    first_seen_at: HashMap<(String, String, String), Instant>,
}

impl LockMonitor {
    pub async fn sample_holders(&mut self, client: &impl GenericClient) -> Result<Vec<LockHolder>, Error> {
        let rows = client.query(LOCK_HOLDERS_QUERY, &[]).await?;
        let holders = rows.iter().map(|row| LockHolder {
            transaction: row.get("transaction"),
            pid: row.get("pid"),
            relation: row.get("relation"),
            mode: row.get("mode"),
            granted: row.get("granted"),
            blocks_nodes: row.get("blocks_nodes"),
            is_node: row.get("is_node"),
            held_for: Duration::ZERO,
        });
        Ok(self.update_hold_durations(holders.collect()))
    }

    /// Sets `held_for` in a new sample, and stops tracking the locks that are absent from it.
    pub fn update_hold_durations(&mut self, mut holders: Vec<LockHolder>) -> Vec<LockHolder> {
        let (now, previous_first_seen_at) = (Instant::now(), std::mem::take(&mut self.first_seen_at));
        for holder in &mut holders {
            let key = (holder.transaction.clone(), holder.relation.clone(), holder.mode.clone());
            let first_seen_at = previous_first_seen_at.get(&key).copied().unwrap_or(now);
            holder.held_for = now - first_seen_at;
            self.first_seen_at.insert(key, first_seen_at);
        }
        holders
    }
}
