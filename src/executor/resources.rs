//! The pools, caches and limits that all attempts on a node share.

use std::sync::Arc;

use super::batch::Batch;
use super::completer_handle::CompleterHandle;
use super::encoding::StorageEncoding;
use super::login_problems::LoginProblems;
use super::reports::ReportSender;
use super::source_cache::SourceCache;
use crate::postgres::pool::internal::InternalPool;
use crate::postgres::pool::job_connections::{JobConnectionPool, Login};

/// The resource limits of one run.
#[derive(Debug, Clone, Copy)]
pub struct ExecutorLimits {
    /// The limits that a script process also enforces.
    pub process: crate::script_runtime::limits::Limits,
    /// The maximum total size of a run's log messages.
    pub log_bytes: u64,
}

pub(super) struct ExecutorResources {
    pub db: InternalPool,
    pub job_pool: JobConnectionPool,
    pub login_problems: LoginProblems,
    pub encoding: StorageEncoding,
    pub source_cache: SourceCache,
    pub limits: ExecutorLimits,
    pub completer: CompleterHandle,
}

impl ExecutorResources {
    pub fn new(
        db: InternalPool,
        job_pool: JobConnectionPool,
        limits: ExecutorLimits,
        report_sender: ReportSender,
    ) -> ExecutorResources {
        ExecutorResources {
            db,
            job_pool,
            login_problems: LoginProblems::default(),
            encoding: StorageEncoding::default(),
            source_cache: SourceCache::default(),
            limits,
            completer: CompleterHandle::new(report_sender),
        }
    }

    /// Returns the login of `role` in the database of `batch`.
    pub fn get_login(&self, batch: &Batch, role: &Arc<str>) -> Login {
        self.build_login(batch.claim.database.as_deref(), role)
    }

    /// Returns the login of `role` in `database`. The daemon's own database is normalized to `None`.
    pub fn build_login(&self, database: Option<&str>, role: &Arc<str>) -> Login {
        let other_database = database.filter(|name| *name != self.job_pool.connector.settings.database());
        Login { role: role.clone(), database: other_database.map(str::to_owned) }
    }
}
