//! The client's connection pools, with a limit per role and a total limit. Each connection logs in as its role, and
//! never uses SET ROLE.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::backend::{Backend, StateScope};
use super::error::{Error, ErrorKind, Result};
use super::timeout::run_with_timeout;
use super::waiters::Waiters;
use crate::postgres::config::settings::Settings;
use crate::postgres::pool::KeyedPool;

const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// A role's settings apply at login, so a change reaches the daemon's pooled connections within this time.
const MAX_REUSE_AGE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub struct PoolLimits {
    pub max_connections: usize,
    pub max_connections_per_role: usize,
    /// How long a call waits for a connection to become available.
    pub acquire_timeout: Duration,
    pub statement_timeout: Option<Duration>,
}

impl PoolLimits {
    pub(super) const COMMAND_LINE_POOL: PoolLimits = PoolLimits {
        max_connections: 1,
        max_connections_per_role: 1,
        acquire_timeout: Duration::MAX,
        statement_timeout: None,
    };
}

/// A role's name and oid. The oid ensures that a role that was dropped and recreated gets new connections.
type RoleKey = (String, u32);

/// Two pools, so that long-running calls cannot take the connections of short ones.
pub struct ClientPools {
    settings: Settings,
    short_call_pool: Arc<SharedPool>,
    long_call_pool: Arc<SharedPool>,
    roles: Mutex<HashMap<RoleKey, Weak<RoleState>>>,
}

/// The state that all clients of one role share.
pub(super) struct RoleState {
    pub settings: Settings,
    pub short_call_pool: RolePool,
    pub long_call_pool: RolePool,
    pub waiters: Waiters,
}

struct SharedPool {
    limits: PoolLimits,
    scope: StateScope,
    connections: KeyedPool<RoleKey, Backend>,
}

/// One role's access to a [`SharedPool`], which enforces `max_connections_per_role`.
pub(super) struct RolePool {
    key: RoleKey,
    pool: Arc<SharedPool>,
    role_permits: Arc<Semaphore>,
}

/// A checked-out connection, which returns to its pool when dropped if `is_reusable` is set.
pub(super) struct PooledConnection {
    pub is_reusable: bool,
    backend: Option<Backend>,
    key: RoleKey,
    pool: Arc<SharedPool>,
    _permits: [OwnedSemaphorePermit; 2],
}

impl ClientPools {
    /// Creates the daemon's pools, whose connections keep their backend processes between transactions.
    pub fn new(settings: Settings, short_call_limits: PoolLimits, long_call_limits: PoolLimits) -> ClientPools {
        ClientPools::with_scope(settings, short_call_limits, long_call_limits, StateScope::Session)
    }

    pub(super) fn with_scope(
        settings: Settings,
        short_call_limits: PoolLimits,
        long_call_limits: PoolLimits,
        scope: StateScope,
    ) -> ClientPools {
        let build_pool = |limits: PoolLimits| {
            Arc::new(SharedPool { limits, scope, connections: KeyedPool::new(limits.max_connections) })
        };
        ClientPools {
            settings,
            short_call_pool: build_pool(short_call_limits),
            long_call_pool: build_pool(long_call_limits),
            roles: Mutex::default(),
        }
    }

    pub(super) fn get_role_state(&self, role: &str, oid: u32) -> Arc<RoleState> {
        let key = (role.to_owned(), oid);
        let mut roles = self.roles.lock().expect("no panic under this lock");
        if let Some(cached_state) = roles.get(&key).and_then(Weak::upgrade) {
            return cached_state;
        }
        let [short_calls, long_calls] = [&self.short_call_pool, &self.long_call_pool].map(|pool| RolePool {
            key: key.clone(),
            pool: pool.clone(),
            role_permits: Arc::new(Semaphore::new(pool.limits.max_connections_per_role)),
        });
        let settings = self.settings.with_login(role, None);
        let role_state = Arc::new(RoleState {
            settings,
            short_call_pool: short_calls,
            long_call_pool: long_calls,
            waiters: Waiters::default(),
        });
        roles.retain(|_, role| role.strong_count() > 0);
        roles.insert(key, Arc::downgrade(&role_state));
        role_state
    }

    /// Closes the connections that have been idle for `IDLE_TIMEOUT`.
    pub fn close_idle_connections(&self) {
        for pool in [&self.short_call_pool, &self.long_call_pool] {
            pool.connections.retain_idle(|entry| entry.idle_since.elapsed() < IDLE_TIMEOUT);
        }
    }
}

impl RolePool {
    pub async fn acquire_connection(&self, settings: &Settings) -> Result<PooledConnection> {
        let limits = self.pool.limits;
        let acquire_permits = async {
            let role_permit = self.role_permits.clone().acquire_owned().await.expect("the semaphore is never closed");
            [role_permit, self.pool.connections.acquire_permit().await]
        };
        let to_busy_error = |_| Error::new(ErrorKind::Busy, "too many calls are in progress; try again");
        let _permits = tokio::time::timeout(limits.acquire_timeout, acquire_permits).await.map_err(to_busy_error)?;
        let backend = match self.take_idle() {
            Some(backend) => backend,
            None => {
                run_with_timeout(
                    limits.statement_timeout,
                    Backend::open(settings, self.pool.scope, limits.statement_timeout),
                )
                .await?
            }
        };
        let (key, pool) = (self.key.clone(), self.pool.clone());
        Ok(PooledConnection { is_reusable: true, backend: Some(backend), key, pool, _permits })
    }

    /// Takes an idle connection of this role. If there is none, evicts another role's to leave capacity for a new one.
    fn take_idle(&self) -> Option<Backend> {
        let connections = &self.pool.connections;
        let is_expired =
            |backend: &Backend| backend.scope == StateScope::Session && backend.opened_at.elapsed() > MAX_REUSE_AGE;
        connections.retain_idle(|entry| !entry.connection.client.is_closed() && !is_expired(&entry.connection));
        let backend = connections.take_most_recent(&self.key);
        connections.evict_excess();
        backend
    }
}

impl PooledConnection {
    pub fn get_backend(&self) -> &Backend {
        self.backend.as_ref().expect("backend is taken only on drop")
    }

    pub fn statement_timeout(&self) -> Option<Duration> {
        self.pool.limits.statement_timeout
    }
}

impl Drop for PooledConnection {
    fn drop(&mut self) {
        if let Some(backend) = self.backend.take().filter(|_| self.is_reusable) {
            self.pool.connections.insert_idle(std::mem::take(&mut self.key), backend, Instant::now());
        }
    }
}
