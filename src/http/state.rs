//! The state that all request handlers share.

use std::sync::Arc;

use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;

use super::auth::Authenticator;
use super::config::HttpConfig;
use super::subscription_listener::SubscriptionListener;
use crate::client::{Error, ErrorKind, Result};
use crate::node::Node;

/// Each deployment buffers a large request body, and validation needs several times as much memory.
const MAX_CONCURRENT_DEPLOYMENTS: usize = 4;

pub struct AppState {
    pub node: Arc<Node>,
    pub config: HttpConfig,
    pub authenticator: Authenticator,
    /// The latest reload that was requested through this server. The mutex serializes reloads.
    pub last_reload: Mutex<Option<CompletedReload>>,
    pub subscription_listener: Arc<SubscriptionListener>,
    pub deployment_permits: Semaphore,
    long_request_permits: Arc<Semaphore>,
}

pub struct CompletedReload {
    pub started_at: Instant,
    pub next_allowed_at: Instant,
    pub result: Result<String>,
}

impl AppState {
    pub fn new(node: Arc<Node>, config: HttpConfig) -> AppState {
        AppState {
            authenticator: Authenticator::new(&node.server.settings),
            last_reload: Mutex::default(),
            subscription_listener: Arc::default(),
            deployment_permits: Semaphore::new(MAX_CONCURRENT_DEPLOYMENTS),
            long_request_permits: Arc::new(Semaphore::new(config.max_connections * 3 / 4)),
            node,
            config,
        }
    }

    /// Acquires a permit for a long poll or an event stream. These are limited to 75% of `max_connections`, so that
    /// they cannot starve other requests.
    pub fn acquire_long_request_permit(&self) -> Result<OwnedSemaphorePermit> {
        let message = "too many requests are waiting; the daemon's --admin-connections sets the limit";
        self.long_request_permits.clone().try_acquire_owned().map_err(|_| Error::new(ErrorKind::Busy, message))
    }
}
