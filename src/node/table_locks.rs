//! Reports a table lock that stops the nodes, such as a tenant's `LOCK TABLE pgjobd.job`.

use std::time::Duration;

use tokio_postgres::Client;

use super::handle::{BlockedReason, Node};
use crate::postgres::Error;
use crate::store::lock_holders::{LockMonitor, describe_lock_holders};
use crate::store::nodes;

/// A lock that is held for less time, such as an upgrade's, leaves the node healthy.
const MIN_LOCK_AGE: Duration = Duration::from_secs(2);

/// `client` is the heartbeat's connection, because the pooled ones may all be waiting for the lock.
pub(crate) async fn check_table_locks(node: &Node, client: &Client, monitor: &mut LockMonitor) -> Result<(), Error> {
    // Reading pg_locks briefly blocks the server's lock manager, so a cheap probe comes first.
    let mut holders = match nodes::is_any_table_locked(client).await? {
        true => monitor.sample_holders(client).await?,
        false => monitor.update_hold_durations(Vec::new()),
    };
    holders.retain(|holder| holder.blocks_nodes && holder.held_for >= MIN_LOCK_AGE);
    let blocked_reason = (!holders.is_empty()).then(|| BlockedReason::Lock(describe_lock_holders(&holders)));
    if node.blocked_reason.send_replace(blocked_reason.clone()) != blocked_reason
        && let Some(blocked_reason) = blocked_reason
    {
        tracing::warn!("cannot run jobs: {blocked_reason}");
    }
    Ok(())
}
