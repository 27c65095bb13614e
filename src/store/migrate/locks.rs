//! Takes an upgrade's exclusive locks without stalling the application.
//!
//! A waiting lock request blocks every later query on its relation. So no request is made while a long transaction
//! holds a lock, and all requests together have one timeout.

use std::time::Duration;

use tokio::time::sleep;
use tokio_postgres::Transaction;

use super::script::run_script;
use crate::postgres::Error;
use crate::store::lock_holders::{LockHolder, LockMonitor};

/// Longer than the default `deadlock_timeout`, after which PostgreSQL cancels an autovacuum that blocks a request.
const AUTOVACUUM_TIMEOUT: Duration = Duration::from_secs(3);
const POLL_INTERVAL: Duration = Duration::from_millis(25);

pub struct Relation {
    pub name: String,
    is_view: bool,
}

/// Returns the existing relations among `names`, or all of pgjobd's tables and views if `names` is `None`, in the order
/// in which queries usually lock them.
pub async fn list_relations(transaction: &Transaction<'_>, names: Option<&[String]>) -> Result<Vec<Relation>, Error> {
    let sql = "select relname::text, relkind = 'v' from pg_class
               where relnamespace = to_regnamespace('pgjobd') and relkind in ('r', 'v') and pg_has_role(relowner, 'usage')
                 and coalesce(relname::text = any ($1), true)
               order by relkind = 'r', array_position('{_observer, job, textresource, _queue}', relname::text), starts_with(relname, '_'), relname";
    let rows = transaction.query(sql, &[&names]).await?;
    Ok(rows.iter().map(|row| Relation { name: row.get(0), is_view: row.get(1) }).collect())
}

/// The transactions that hold a lock on one of `relations` throughout `duration`. Returns as soon as there is none.
pub async fn find_long_lock_holders(
    transaction: &Transaction<'_>,
    relations: &[Relation],
    duration: Duration,
) -> Result<Vec<LockHolder>, Error> {
    let mut monitor = LockMonitor::default();
    let mut initial_holders: Option<Vec<LockHolder>> = None;
    loop {
        let mut holders = monitor.sample_holders(transaction).await?;
        // `lock_relations` waits for VACUUM's lock, since that wait blocks no query.
        holders.retain(|holder| !holder.is_vacuum() && relations.iter().any(|it| it.name == holder.relation));
        let initial_holders = initial_holders.get_or_insert_with(|| holders.clone());
        holders.retain(|holder| initial_holders.iter().any(|first| first.transaction == holder.transaction));
        if holders.is_empty() || holders.iter().any(|holder| holder.held_for >= duration) {
            return Ok(holders);
        }
        sleep(POLL_INTERVAL).await;
    }
}

pub async fn lock_relations(
    transaction: &Transaction<'_>,
    relations: &[Relation],
    timeout: Duration,
) -> Result<(), Error> {
    let (mut weak_locks, mut exclusive_locks) = (String::new(), Vec::new());
    for Relation { name, is_view } in relations {
        let name = postgres_protocol::escape::escape_identifier(name);
        if *is_view {
            // LOCK on a view would also lock every table that the view reads.
            exclusive_locks.push(format!("alter view pgjobd.{name} set schema pgjobd"));
        } else {
            weak_locks += &format!("lock table pgjobd.{name} in share update exclusive mode;");
            exclusive_locks.push(format!("lock table pgjobd.{name} in access exclusive mode"));
        }
    }
    let (autovacuum_millis, millis) = (AUTOVACUUM_TIMEOUT.as_millis(), timeout.as_millis().max(1));
    transaction.batch_execute(&format!("set local lock_timeout = {autovacuum_millis}; {weak_locks}")).await?;
    let script = format!(
        "set local statement_timeout = {millis}; {}; set local statement_timeout = 0; set local lock_timeout = {millis}",
        include_str!("../../../sql/migrator/lock_relations.sql")
    );
    run_script(transaction, &script, exclusive_locks.into()).await
}
