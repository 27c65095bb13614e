//! Upgrades the schema to this node's release before the node registers, and finishes the upgrade afterwards.

use std::time::{Duration, Instant};

use tokio::time::sleep;

use super::handle::{BlockedReason, Node};
use super::periodic_task::{POLL_INTERVAL, PeriodicTask};
use crate::domain::time::Lease;
use crate::postgres::Error;
use crate::store::lock_holders::{LockMonitor, describe_lock_holders};
use crate::store::migrate::{Migrator, Release, UpgradeOutcome};

/// This interval is short because no node claims runs between the exit of the last older node and the upgrade.
const NODE_POLL_INTERVAL: Duration = Duration::from_millis(200);
const MAX_LOCK_BACKOFF: Duration = Duration::from_secs(30);
/// While the node waits for older nodes, it reports itself unhealthy if a transaction has held a lock on a table of the
/// schema for this long. That halts a rolling restart before the restart stops the last working node.
const LONG_LOCK_AGE: Duration = Duration::from_secs(10);
const LOG_INTERVAL: Duration = Duration::from_secs(60);
const INDEX_CHECK_INTERVAL: Duration = Duration::from_secs(3_600);

/// Returns when `release` can use the schema. Until then, `node.blocked_reason` states what the upgrade waits for.
pub(crate) async fn upgrade_schema(node: &Node, release: &Release) -> Result<(), Error> {
    let upgrade_result = retry_upgrade(node, release).await;
    node.blocked_reason.send_replace(None);
    upgrade_result
}

async fn retry_upgrade(node: &Node, release: &Release) -> Result<(), Error> {
    let mut migrator = Migrator::connect(&node.server.settings, release).await?;
    let (mut monitor, mut backoff, mut logged_at) = (LockMonitor::default(), POLL_INTERVAL / 2, Instant::now());
    loop {
        let (blocked_reason, delay) = match migrator.try_upgrade().await? {
            UpgradeOutcome::Unchanged => return Ok(()),
            UpgradeOutcome::Applied => {
                tracing::info!(version = release.get_schema_version(), "installed the schema pgjobd");
                return Ok(());
            }
            outcome @ UpgradeOutcome::WaitingForNodes(_) => {
                let mut holders = migrator.sample_lock_holders(&mut monitor).await?;
                holders.retain(|holder| !holder.is_node && !holder.is_vacuum() && holder.held_for >= LONG_LOCK_AGE);
                let blocked_reason = if holders.is_empty() {
                    BlockedReason::OlderNodes(outcome.to_string())
                } else {
                    let holders = describe_lock_holders(&holders);
                    BlockedReason::Lock(format!("the schema upgrade would wait for a lock: {holders}"))
                };
                (blocked_reason, NODE_POLL_INTERVAL)
            }
            outcome @ UpgradeOutcome::WaitingForLocks(_) => {
                (BlockedReason::Lock(outcome.to_string()), POLL_INTERVAL / 4)
            }
            // The attempt has blocked other sessions for its whole lock timeout.
            outcome @ UpgradeOutcome::LockTimeout => {
                backoff = (backoff * 2).min(MAX_LOCK_BACKOFF);
                (BlockedReason::Lock(outcome.to_string()), backoff)
            }
        };
        let previous_reason = node.blocked_reason.send_replace(Some(blocked_reason.clone()));
        if previous_reason.as_ref() != Some(&blocked_reason) || logged_at.elapsed() >= LOG_INTERVAL {
            logged_at = Instant::now();
            tracing::warn!("{blocked_reason}");
        }
        sleep(delay).await;
    }
}

/// Drops the obsolete objects and builds the indexes that an upgrade has left for later.
pub struct UpgradeFinisher;

impl PeriodicTask for UpgradeFinisher {
    const OPERATION: &str = "finish the schema upgrade";

    async fn run_once(&mut self, node: &Node, _: &Lease) -> Result<Duration, Error> {
        let release = Release::current();
        let mut migrator = Migrator::connect(&node.server.settings, &release).await?;
        let drop_result = migrator.drop_obsolete_objects().await;
        match migrator.build_indexes().await.and_then(|built| drop_result.map(|()| built)) {
            Ok(Some(built)) => {
                built.iter().for_each(|index| tracing::info!(index, "built an index"));
                Ok(INDEX_CHECK_INTERVAL)
            }
            Ok(None) => Ok(LOG_INTERVAL),
            // A build reads the whole table, so a failed one is not repeated at once.
            Err(error) if error.code().is_some() => {
                tracing::warn!("cannot {}: {error}", Self::OPERATION);
                Ok(LOG_INTERVAL)
            }
            Err(error) => Err(error),
        }
    }
}
