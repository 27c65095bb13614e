//! Connects to the database, and renews the node's lease with heartbeats.
//!
//! On each connection the node checks the schema, then executes LISTEN, then requests a full reload, so that it misses
//! no change from the time when it was not listening.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::SetOnce;
use tokio::time::{sleep, timeout};

use super::handle::Node;
use super::listener::{open_listener, wake_after_reconnect};
use super::periodic_task::POLL_INTERVAL;
use super::startup::upgrade_schema;
use super::table_locks::check_table_locks;
use crate::domain::time::Lease;
use crate::postgres::listen::Listener;
use crate::postgres::{Error, pooler};
use crate::store::lock_holders::LockMonitor;
use crate::store::migrate::Release;
use crate::store::{events, nodes};

const MAX_BACKOFF: Duration = Duration::from_secs(2);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
const LOG_INTERVAL: Duration = Duration::from_secs(60);

pub struct Heartbeat {
    pub node: Arc<Node>,
    pub worker_count: usize,
    /// How long after this node's last heartbeat the other nodes take over its runs.
    pub lease_duration: Duration,
    pub max_text_bytes: u64,
    pub max_params_bytes: u64,
    pub default_failure_handler: Option<String>,
    pub release: Release,
    /// Set to make the daemon stop. Heartbeats continue, so that running attempts keep the lease for the grace period.
    pub newer_schema_error: Arc<SetOnce<Error>>,
}

impl Heartbeat {
    /// Returns only a fatal error: a rejected login before the first lease, or a newer schema.
    pub async fn run(self) -> Error {
        let mut lease = None;
        let mut backoff = Duration::ZERO;
        let mut last_logged_at: Option<Instant> = None;
        loop {
            let error = match self.connect().await {
                Ok(listener) => self.send_heartbeats(listener, &mut lease).await,
                Err(error) => error,
            };
            if matches!((&error, &lease), (Error::NewerSchema { .. }, _) | (Error::Refused(_), None)) {
                return error;
            }
            self.node.blocked_reason.send_replace(None);
            if self.node.lease_state.send_replace(Err(error.to_string())).is_ok() {
                (backoff, last_logged_at) = (Duration::ZERO, None);
            }
            if last_logged_at.is_none_or(|logged_at| logged_at.elapsed() > LOG_INTERVAL) {
                last_logged_at = Some(Instant::now());
                tracing::warn!("no database, trying again: {error}");
            }
            sleep(backoff.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
            backoff = (backoff * 2).clamp(Duration::from_millis(100), MAX_BACKOFF);
        }
    }

    /// Returns the timeout of one heartbeat, which is short enough to reconnect before the lease expires.
    fn get_heartbeat_timeout(&self) -> Duration {
        self.lease_duration / 3
    }

    async fn connect(&self) -> Result<Listener, Error> {
        let settings = &self.node.server.settings;
        let to_timeout_error = |_| Error::ConnectionLost(format!("connecting timed out after {CONNECT_TIMEOUT:?}"));
        timeout(CONNECT_TIMEOUT, pooler::reject_transaction_pooler(settings)).await.map_err(to_timeout_error)??;
        upgrade_schema(&self.node, &self.release).await?;
        if nodes::pause_if_copy(&self.node.db).await? {
            tracing::warn!("this database is a restored or template copy, so it is paused; pgjobd resume starts it");
        }
        // Reconcile before the first claim, so that no run logs in as a different role that has taken its role's name.
        // `RoleReconciler` repeats this periodically.
        let _ = nodes::reconcile_roles(&self.node.db).await;
        timeout(CONNECT_TIMEOUT, open_listener(&self.node)).await.map_err(to_timeout_error)?
    }

    /// Sends heartbeats until one fails, and returns the error.
    async fn send_heartbeats(&self, mut listener: Listener, lease: &mut Option<Arc<Lease>>) -> Error {
        let (mut statement, mut lock_monitor) = (None, LockMonitor::default());
        let digest = self.release.compute_digest();
        loop {
            let (sent_at, is_first_heartbeat) = (Instant::now(), statement.is_none());
            let heartbeat = async {
                if lease.is_none() {
                    nodes::publish_limits(&self.node.db, self.max_text_bytes, self.max_params_bytes).await?;
                }
                let statement = match &statement {
                    Some(statement) => statement,
                    None => statement.insert(nodes::prepare_heartbeat(&listener.client).await?),
                };
                let is_new_lease = lease.as_ref().is_none_or(|lease| lease.is_expired());
                let registration = nodes::Registration {
                    name: &self.node.name,
                    worker_count: self.worker_count,
                    lease_duration: self.lease_duration,
                    schema_version: self.release.get_schema_version(),
                    sql_digest: &digest,
                };
                let (node_id, schema) =
                    nodes::renew_lease(&listener.client, statement, &registration, is_new_lease).await?;
                // Publish the handler before the lease, so that it applies to the first run that fails.
                if let Some(job) = self.default_failure_handler.as_ref().filter(|_| is_first_heartbeat) {
                    events::publish_default_handler(&self.node.db, node_id, job).await?;
                }
                check_table_locks(&self.node, &listener.client, &mut lock_monitor).await?;
                Ok::<_, Error>((node_id, schema))
            };
            let (node_id, schema) = match timeout(self.get_heartbeat_timeout(), heartbeat).await {
                Ok(Ok(response)) => response,
                Ok(Err(error)) if !error.is_read_only() => return error,
                // The other connections are probably unresponsive too, or connected to the former primary.
                failure => {
                    self.node.server.invalidate_connections();
                    let message = format!("heartbeat timed out after {:?}", self.get_heartbeat_timeout());
                    return failure.ok().and_then(Result::err).unwrap_or(Error::ConnectionLost(message));
                }
            };
            match schema.get_requirement(&self.release, &digest) {
                Ok(requirement) if requirement.is_satisfied() => {}
                Ok(_) => return Error::Unavailable("the schema pgjobd was replaced by another build's".into()),
                Err(error) if lease.is_none() => return error,
                Err(error) => drop(self.newer_schema_error.set(error)),
            }

            // The local deadline is early, so that the node aborts its runs before other nodes may take them over.
            let deadline = sent_at + self.lease_duration.mul_f64(0.9);
            if !lease.as_ref().is_some_and(|lease| lease.node_id == node_id && lease.extend(deadline)) {
                *lease = Some(Arc::new(Lease::new(node_id, deadline)));
            } else if !is_first_heartbeat {
                tokio::select! {
                    () = sleep(POLL_INTERVAL.min(self.lease_duration / 6)) => continue,
                    () = listener.wait_until_closed() => return Error::ConnectionLost("the server closed the heartbeat connection".into()),
                }
            }
            if let Some(lease) = lease
                && self.node.lease_state.send_replace(Ok(lease.clone())).is_err()
            {
                tracing::info!(node = self.node.name, "connected to {}", self.node.server.settings);
            }
            wake_after_reconnect(&self.node);
        }
    }
}
