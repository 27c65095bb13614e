//! A node's in-memory state for failed logins: which warnings it has logged, and which problems it must clear.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use crate::postgres::pool::job_connections::Login;

const WARNING_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct LoginProblems(Mutex<ProblemState>);

#[derive(Default)]
pub(super) struct ProblemState {
    /// Logins whose problem is caused by this node's own runs, each with its checked-out connection count at the time.
    pub awaiting_release: HashMap<Login, usize>,
    warned_at: HashMap<Login, Instant>,
}

impl LoginProblems {
    pub fn lock(&self) -> MutexGuard<'_, ProblemState> {
        self.0.lock().expect("no panic under this lock")
    }

    /// Calls `log_warning` at most once per `WARNING_INTERVAL` for `login`.
    pub fn throttle_warning(&self, login: &Login, log_warning: impl FnOnce()) {
        let warned_at = &mut self.lock().warned_at;
        warned_at.retain(|_, time| time.elapsed() < WARNING_INTERVAL);
        warned_at.entry(login.clone()).or_insert_with(|| {
            log_warning();
            Instant::now()
        });
    }
}
