//! The state that a node's services share. Services never import each other, and communicate through [`Node`].

use std::sync::Arc;

use tokio::sync::{mpsc, oneshot, watch};

use super::metrics::NodeMetrics;
use super::wakeups::Wakeups;
use crate::domain::notification::QueueCursor;
use crate::domain::time::Lease;
use crate::postgres::Error;
use crate::postgres::config::settings::Settings;
use crate::postgres::pool::InternalPools;
use crate::postgres::pool::internal::{InternalPool, NodeConnector};
use crate::store::schedules::ReloadCounts;

/// Delivers the result of a reload to the caller that requested it.
pub type ReloadReplySender = oneshot::Sender<Result<ReloadCounts, Error>>;

/// Why a node that can reach the database runs no jobs.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum BlockedReason {
    /// The node's schema upgrade is deferred until the older nodes stop. The older nodes run the jobs meanwhile.
    #[error("{0}")]
    OlderNodes(String),
    #[error("{0}")]
    Lock(String),
}

pub struct Node {
    pub name: String,
    pub server: NodeConnector,
    /// The shared pool, for tasks that have no dedicated connection.
    pub db: InternalPool,
    /// The lease while heartbeats succeed, and otherwise the last heartbeat's error.
    pub(super) lease_state: watch::Sender<Result<Arc<Lease>, String>>,
    pub blocked_reason: watch::Sender<Option<BlockedReason>>,
    pub wakeups: Wakeups,
    pub metrics: NodeMetrics,
    /// The ids of the jobs whose ticks are about to fire.
    pub upcoming_job_ids: watch::Sender<Vec<i64>>,
    pub(super) cursor_sender: mpsc::Sender<QueueCursor>,
    reload_sender: mpsc::Sender<ReloadReplySender>,
}

/// The receivers of a node's channels. Each is consumed by one service.
pub struct NodeReceivers {
    pub cursors: mpsc::Receiver<QueueCursor>,
    pub reload_requests: mpsc::Receiver<ReloadReplySender>,
}

impl Node {
    pub fn new(settings: Settings) -> (Arc<Node>, NodeReceivers) {
        // The name is part of an application_name, which must be short and printable ASCII.
        let hostname = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let hostname: String = hostname.chars().filter(char::is_ascii_graphic).take(40).collect();
        let name = format!("{hostname}-{:08x}", fastrand::u32(..));
        let server = NodeConnector::new(settings, &name);
        let (cursor_sender, cursors) = mpsc::channel(50_000);
        let (reload_sender, reload_requests) = mpsc::channel(64);
        let node = Node {
            name,
            db: InternalPools::new(&server).build_shared_pool(),
            server,
            lease_state: watch::Sender::new(Err("starting".into())),
            blocked_reason: watch::Sender::default(),
            wakeups: Wakeups::default(),
            metrics: NodeMetrics::default(),
            upcoming_job_ids: watch::Sender::default(),
            cursor_sender,
            reload_sender,
        };
        (Arc::new(node), NodeReceivers { cursors, reload_requests })
    }

    /// Reloads this node and notifies the other nodes to reload. Returns when this node's reload has finished.
    pub async fn request_reload(&self) -> Result<ReloadCounts, Error> {
        self.lease_state.borrow().as_ref().map_err(|reason| Error::Unavailable(reason.clone()))?;
        let (reply_sender, reply_receiver) = oneshot::channel();
        let _ = self.reload_sender.send(reply_sender).await;
        reply_receiver.await.unwrap_or_else(|_| Err(Error::Unavailable("the daemon is stopping".into())))
    }

    /// Returns the current lease, or `None` if the node is disconnected or the lease has expired.
    pub fn get_lease(&self) -> Option<Arc<Lease>> {
        self.lease_state.borrow().as_ref().ok().filter(|lease| !lease.is_expired()).cloned()
    }

    /// Waits until the node holds an unexpired lease.
    pub async fn wait_for_lease(&self) -> Arc<Lease> {
        let mut lease_state = self.lease_state.subscribe();
        loop {
            if let Some(lease) = self.get_lease() {
                return lease;
            }
            let _ = lease_state.changed().await;
        }
    }
}
