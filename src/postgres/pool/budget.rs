//! [`InternalPools`]: the size, commit mode and `lock_timeout` of every pool for the daemon's own queries.
//!
//! | pool | connections |
//! |---|---|
//! | shared | 4 |
//! | dispatcher | 1 |
//! | scheduler | 1 |
//! | completer: one for batches, and one for the bisection of failed batches | 2 + 2 |
//! | map | 2 |
//!
//! That is at most 12 connections per node, each opened on demand. The LISTEN connections, the job connections and the
//! HTTP server's pools are additional.

use std::time::Duration;

use super::internal::{CommitMode, InternalPool};
use crate::postgres::connector::NodeConnector;

/// A user's open transaction may have locked a run's row, and waiting for that lock would delay the whole batch.
const COMPLETER_LOCK_TIMEOUT: Duration = Duration::from_millis(100);
/// PostgreSQL reads a `lock_timeout` of zero as no timeout.
const NO_LOCK_TIMEOUT: Duration = Duration::ZERO;

/// Builds a node's internal pools. Each call returns a new pool, whose connections close when its owner drops it.
pub struct InternalPools<'a> {
    connector: &'a NodeConnector,
}

impl<'a> InternalPools<'a> {
    pub fn new(connector: &'a NodeConnector) -> InternalPools<'a> {
        InternalPools { connector }
    }

    /// Builds the pool for all queries that have no dedicated pool.
    pub fn build_shared_pool(&self) -> InternalPool {
        InternalPool::new(self.connector, 4, CommitMode::Synchronous, Duration::from_secs(2))
    }

    /// Builds the pool that claims runs.
    pub fn build_dispatcher_pool(&self) -> InternalPool {
        InternalPool::new(self.connector, 1, CommitMode::Asynchronous, Duration::from_secs(1))
    }

    /// Builds the pool that fires ticks.
    pub fn build_scheduler_pool(&self) -> InternalPool {
        InternalPool::new(self.connector, 1, CommitMode::Asynchronous, Duration::from_secs(1))
    }

    /// Builds a pool that stores attempt results and logs.
    pub fn build_completer_pool(&self) -> InternalPool {
        InternalPool::new(self.connector, 2, CommitMode::Synchronous, COMPLETER_LOCK_TIMEOUT)
    }

    /// Builds the pool that enqueues a map's children, which can take long enough to exhaust the shared pool.
    pub fn build_map_pool(&self) -> InternalPool {
        InternalPool::new(self.connector, 2, CommitMode::Synchronous, NO_LOCK_TIMEOUT)
    }
}
