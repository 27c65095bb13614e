//! The runs that are assigned to one worker, and the conditions that abort them.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use tokio::sync::{SetOnce, watch};

use crate::domain::attempt::{AttemptResult, ClaimContext, ClaimedRun, Outcome};
use crate::domain::ids::RunId;
use crate::domain::time::{DatabaseClock, Lease};

/// The maximum number of runs with large params that are loaded at a time.
const MAX_RUNS_PER_LOAD: usize = 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StopSignal {
    /// The run with this id has been canceled or taken over.
    Run(RunId),
    Shutdown,
}

/// Lists a run among the batch's active runs until it is dropped.
pub(super) struct ActiveRun<'a>(&'a Batch, RunId);

impl Drop for ActiveRun<'_> {
    fn drop(&mut self) {
        self.0.lock_active_run_ids().retain(|run_id| *run_id != self.1);
    }
}

/// The number of runs that a batch executed, and their total duration.
#[derive(Debug, Default, Clone, Copy)]
pub struct BatchTiming {
    pub run_count: usize,
    pub elapsed: Duration,
    /// Whether the runs are those of an ES module. `elapsed` is then the time that starting them took.
    pub is_concurrent: bool,
}

impl BatchTiming {
    pub(super) fn add_run(&mut self, duration: Duration) {
        self.run_count += 1;
        self.elapsed += duration;
    }
}

pub struct Batch {
    pub claim: Arc<ClaimContext>,
    pub clock: DatabaseClock,
    pub(super) claimed_at: Instant,
    /// The length of the chain of scripts that are blocked in `job.wait` on this batch.
    pub(super) wait_depth: usize,
    lease: Arc<Lease>,
    run_count: usize,
    pending_runs: Mutex<VecDeque<ClaimedRun>>,
    active_run_ids: Mutex<Vec<RunId>>,
    stop_signals: watch::Sender<Vec<StopSignal>>,
    /// Set when the batch's remaining work needs no worker slot.
    timing_at_release: SetOnce<BatchTiming>,
}

impl Batch {
    pub fn new(
        claim: Arc<ClaimContext>,
        clock: DatabaseClock,
        lease: Arc<Lease>,
        wait_depth: usize,
        runs: Vec<ClaimedRun>,
    ) -> Batch {
        Batch {
            claim,
            clock,
            claimed_at: Instant::now(),
            wait_depth,
            lease,
            run_count: runs.len(),
            pending_runs: Mutex::new(runs.into()),
            active_run_ids: Mutex::default(),
            stop_signals: watch::Sender::default(),
            timing_at_release: SetOnce::new(),
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.run_count
    }

    fn lock_active_run_ids(&self) -> MutexGuard<'_, Vec<RunId>> {
        self.active_run_ids.lock().expect("no panic under this lock")
    }

    /// Returns the ids of the runs that are executing.
    pub fn list_active_run_ids(&self) -> Vec<RunId> {
        self.lock_active_run_ids().clone()
    }

    pub(super) fn track_run(&self, run_id: RunId) -> ActiveRun<'_> {
        self.lock_active_run_ids().push(run_id);
        ActiveRun(self, run_id)
    }

    pub fn send_stop_signal(&self, signal: StopSignal) {
        if !self.stop_signals.borrow().contains(&signal) {
            self.stop_signals.send_modify(|signals| signals.push(signal));
        }
    }

    pub(super) fn release_worker_slot(&self, timing: BatchTiming) {
        let _ = self.timing_at_release.set(timing);
    }

    /// Waits until the batch needs no worker slot although runs are still executing, which may never happen.
    pub async fn wait_for_slot_release(&self) -> BatchTiming {
        *self.timing_at_release.wait().await
    }

    pub fn get_timing_at_release(&self) -> Option<BatchTiming> {
        self.timing_at_release.get().copied()
    }

    pub fn count_pending_runs(&self) -> usize {
        self.lock_pending_runs().len()
    }

    pub(super) fn peek_role(&self) -> Option<Arc<str>> {
        self.lock_pending_runs().front().map(|run| run.role.clone())
    }

    fn lock_pending_runs(&self) -> MutexGuard<'_, VecDeque<ClaimedRun>> {
        self.pending_runs.lock().expect("no panic under this lock")
    }

    pub(super) fn peek_source_id(&self) -> Option<i64> {
        self.lock_pending_runs().front().map(|run| run.source_id)
    }

    /// Removes and returns up to `max_count` leading runs that have `source_id` and the same role.
    pub(super) fn take_runs(&self, source_id: i64, max_count: usize) -> Vec<ClaimedRun> {
        let mut pending_runs = self.lock_pending_runs();
        let mut unloaded_count = 0;
        let matching_runs = pending_runs.iter().take(max_count).take_while(|run| {
            unloaded_count += usize::from(run.params.is_none());
            run.source_id == source_id && run.role == pending_runs[0].role && unloaded_count <= MAX_RUNS_PER_LOAD
        });
        let matching_count = matching_runs.count();
        pending_runs.drain(..matching_count).collect()
    }

    pub(super) fn take_remaining_runs(&self) -> Vec<ClaimedRun> {
        self.lock_pending_runs().drain(..).collect()
    }

    /// Returns the result with which `run_id` must be aborted, or `None` if the run may continue.
    pub(super) fn get_abort_reason(&self, run_id: RunId) -> Option<AttemptResult> {
        let signals = self.stop_signals.borrow();
        let (outcome, message) = if self.lease.is_expired() {
            (Outcome::Lost, "the run's node lost the database connection")
        } else if signals.contains(&StopSignal::Shutdown) {
            (Outcome::Interrupted, "the run's node was shut down")
        } else if signals.contains(&StopSignal::Run(run_id)) {
            (Outcome::Lost, "the run was canceled or taken over")
        } else {
            return None;
        };
        Some(AttemptResult::with_error(outcome, message))
    }

    /// Waits until `run_id` must be aborted, and returns its result. `timeout` is measured from the first poll.
    pub(super) async fn wait_for_abort(&self, run_id: RunId, timeout: Option<Duration>) -> AttemptResult {
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let mut stop_receiver = self.stop_signals.subscribe();
        loop {
            if let Some(result) = self.get_abort_reason(run_id) {
                return result;
            }
            if let Some(timeout) = timeout.filter(|_| deadline.is_some_and(|deadline| deadline <= Instant::now())) {
                let timeout = humantime::format_duration(timeout);
                return AttemptResult::with_error(
                    Outcome::Failed,
                    format!("timed out after {timeout} (the job's timeout)"),
                );
            }
            let wake_at =
                deadline.map_or(self.lease.get_deadline(), |deadline| deadline.min(self.lease.get_deadline()));
            let _ = tokio::time::timeout_at(wake_at.into(), stop_receiver.changed()).await;
        }
    }
}
