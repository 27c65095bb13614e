//! Writes log records and completions in batches, log records first. A write is retried until the database accepts it.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::{sleep, sleep_until, timeout, timeout_at};

use super::event::DispatcherEvent;
use super::panics::propagate_panic;
use crate::domain::attempt::{AttemptResult, Completion, LogRecord, Outcome};
use crate::domain::ids::LaneId;
use crate::executor::{Report, ReportSender};
use crate::node::{Node, POLL_INTERVAL, ThrottledErrorLog};
use crate::postgres::Error;
use crate::postgres::pool::InternalPools;
use crate::postgres::pool::internal::InternalPool;
use crate::store::queue::{self, CompletedRuns};

const MAX_BATCH_REPORTS: usize = 2_000;
const MAX_BATCH_BYTES: usize = 4 << 20;
/// The minimum interval between writes under load, since each write costs a WAL flush whatever its size.
const MIN_WRITE_INTERVAL: Duration = Duration::from_millis(10);
/// After this long, a second write starts concurrently, since serial writes this slow would stall the workers.
const SLOW_WRITE_THRESHOLD: Duration = Duration::from_millis(5);
const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Clone)]
struct Completer {
    node: Arc<Node>,
    db: InternalPool,
    reports: ReportSender,
    event_sender: mpsc::UnboundedSender<DispatcherEvent>,
    error_log: ThrottledErrorLog,
}

pub(super) async fn run(
    node: Arc<Node>,
    reports: ReportSender,
    receiver: mpsc::UnboundedReceiver<Report>,
    event_sender: mpsc::UnboundedSender<DispatcherEvent>,
) {
    let build_completer = || Completer {
        db: InternalPools::new(&node.server).build_completer_pool(),
        node: node.clone(),
        reports: reports.clone(),
        event_sender: event_sender.clone(),
        error_log: ThrottledErrorLog::new("record completions"),
    };
    let (rejected_sender, rejected_receiver) = mpsc::unbounded_channel();
    tokio::join!(
        build_completer().write_reports(receiver, rejected_sender),
        build_completer().bisect_failed_batches(rejected_receiver)
    );
}

/// Returns whether another run or a caller may be waiting for `report` to be written.
fn is_urgent(report: &Report) -> bool {
    match report {
        Report::Completion(completion) => {
            completion.claim.is_at_concurrency_limit
                || completion.claim.is_dataset
                || !completion.attempt_result.outcome.is_success()
        }
        Report::Log(_) => false,
        Report::Flush(_) => true,
    }
}

/// Sorts `completions` by run id, and extracts each one whose run already has a completion. A superseded attempt and
/// its successor may end together, and `queue::complete_attempts` accepts each run only once.
fn sort_and_extract_duplicates(completions: &mut Vec<Completion>) -> Vec<Completion> {
    completions.sort_by_key(|completion| completion.run_id);
    let mut previous_run_id = None;
    completions
        .extract_if(.., |completion| previous_run_id.replace(completion.run_id) == Some(completion.run_id))
        .collect()
}

#[derive(Default)]
struct ReportBatch {
    log_records: Vec<LogRecord>,
    completions: Vec<Completion>,
    /// Dropping these senders signals that `log_records` have been written.
    flushes: Vec<oneshot::Sender<()>>,
    byte_count: usize,
}

/// Collects `first_report` and the reports after it, up to the batch limits. Unless a report is urgent, waits for more
/// until `MIN_WRITE_INTERVAL` after `last_write_at`.
async fn collect_batch(
    first_report: Report,
    receiver: &mut mpsc::UnboundedReceiver<Report>,
    last_write_at: Instant,
) -> ReportBatch {
    let (mut batch, mut next_report, mut has_urgent_report) = (ReportBatch::default(), Some(first_report), false);
    while let Some(report) = next_report.take() {
        batch.byte_count += report.count_bytes();
        has_urgent_report |= is_urgent(&report);
        match report {
            Report::Log(log_record) => batch.log_records.push(log_record),
            Report::Completion(completion) => batch.completions.push(completion),
            Report::Flush(flush) => batch.flushes.push(flush),
        }
        if batch.log_records.len() + batch.completions.len() < MAX_BATCH_REPORTS && batch.byte_count < MAX_BATCH_BYTES {
            next_report = receiver.try_recv().ok();
            if next_report.is_none() && !has_urgent_report && last_write_at.elapsed() < MIN_WRITE_INTERVAL {
                next_report =
                    timeout_at((last_write_at + MIN_WRITE_INTERVAL).into(), receiver.recv()).await.ok().flatten();
            }
        }
    }
    batch
}

impl Completer {
    async fn write_reports(
        mut self,
        mut receiver: mpsc::UnboundedReceiver<Report>,
        rejected_sender: mpsc::UnboundedSender<Vec<Completion>>,
    ) {
        let mut last_write_at = Instant::now();
        let mut writes = JoinSet::new();
        while let Some(first_report) = receiver.recv().await {
            let ReportBatch { log_records, mut completions, flushes, byte_count } =
                collect_batch(first_report, &mut receiver, last_write_at).await;
            last_write_at = Instant::now();
            self.reports.release_capacity(byte_count);
            self.write_log_records(&log_records).await;
            drop(flushes);

            for duplicate in sort_and_extract_duplicates(&mut completions) {
                let _ = rejected_sender.send(vec![duplicate]);
            }
            if completions.is_empty() {
                continue;
            }
            std::iter::from_fn(|| writes.try_join_next()).for_each(propagate_panic);
            let (mut completer, rejected_sender) = (self.clone(), rejected_sender.clone());
            writes.spawn(async move {
                if completer.write_completions(&completions).await.is_err() {
                    let _ = rejected_sender.send(completions);
                }
            });
            // Wait for a fast write, so that the next batch grows meanwhile. If the write is slow, let a second one
            // start.
            while let Ok(Some(join_result)) =
                timeout(if writes.len() > 1 { Duration::MAX } else { SLOW_WRITE_THRESHOLD }, writes.join_next()).await
            {
                propagate_panic(join_result);
                if !writes.is_empty() {
                    break;
                }
            }
        }
    }

    async fn write_log_records(&mut self, log_records: &[LogRecord]) {
        let mut may_have_committed = false;
        while !log_records.is_empty()
            && let Err(error) = queue::insert_logs(&self.db, log_records, may_have_committed).await
        {
            self.error_log.log_error(&error);
            may_have_committed |= matches!(error, Error::ConnectionLost(_));
            match log_records {
                _ if error.is_transient() => self.wait_for_database().await,
                // Discard a single record that the database rejects: its encoding cannot represent the message.
                [_] => return,
                _ => {
                    let (first_half, second_half) = log_records.split_at(log_records.len() / 2);
                    Box::pin(self.write_log_records(first_half)).await;
                    return Box::pin(self.write_log_records(second_half)).await;
                }
            }
        }
    }

    async fn wait_for_database(&self) {
        sleep(POLL_INTERVAL / 10).await;
        self.node.wait_for_lease().await;
    }

    /// Stores `completions`, retrying after connection errors. Fails only if the server rejects the batch.
    async fn write_completions(&mut self, completions: &[Completion]) -> Result<(), Error> {
        let completed_runs = loop {
            match queue::complete_attempts(&self.db, completions).await {
                Ok(completed_runs) => break completed_runs,
                Err(error) if error.is_connection_reusable() => return Err(error),
                Err(error) => self.error_log.log_error(&error),
            }
            self.wait_for_database().await;
        };
        completions.iter().for_each(|completion| log_completion(completion, &completed_runs));
        self.node.metrics.record_completions(completions, &completed_runs.archived_ids, &completed_runs.requeued_ids);
        self.reports.acknowledge_completions(completions.len());
        let limited_lanes = completions
            .iter()
            .filter(|completion| completion.claim.has_concurrency_limit)
            .map(|completion| completion.claim.lane_id);
        let _ = self.event_sender.send(DispatcherEvent::LanesUnblocked(limited_lanes.collect()));
        Ok(())
    }

    /// Retries rejected batches, with a dedicated pool. Completions that wait for another transaction's lock are
    /// retried every `LOCK_POLL_INTERVAL`. Other batches are bisected until each failing completion is isolated.
    async fn bisect_failed_batches(mut self, mut receiver: mpsc::UnboundedReceiver<Vec<Completion>>) {
        let (mut pending_batches, mut locked_completions) = (VecDeque::new(), Vec::<Completion>::new());
        let (mut locked_counts, mut next_poll_at) = (HashMap::new(), Instant::now());
        loop {
            // A new batch has priority, since most of its completions are probably not locked.
            std::iter::from_fn(|| receiver.try_recv().ok()).for_each(|batch| pending_batches.push_front(batch));
            let Some(mut completions) = pending_batches.pop_front() else {
                self.report_locked_completions(&locked_completions, &mut locked_counts);
                tokio::select! {
                    batch = receiver.recv() => pending_batches.extend(batch),
                    () = sleep_until(next_poll_at.into()), if !locked_completions.is_empty() => {
                        let duplicates = sort_and_extract_duplicates(&mut locked_completions);
                        pending_batches.extend(duplicates.into_iter().map(|duplicate| vec![duplicate]));
                        pending_batches.push_front(std::mem::take(&mut locked_completions));
                        next_poll_at = Instant::now() + LOCK_POLL_INTERVAL;
                    }
                }
                continue;
            };
            let locked_run_ids = queue::find_locked_runs(&self.db, &completions).await.unwrap_or_default();
            locked_completions.extend(
                completions.extract_if(.., |completion| locked_run_ids.binary_search(&completion.run_id).is_ok()),
            );
            if completions.is_empty() {
                continue;
            }
            let Err(error) = self.write_completions(&completions).await else { continue };
            let lane_id = completions[0].claim.lane_id;
            let (same_lane, other_lanes): (Vec<_>, Vec<_>) =
                completions.into_iter().partition(|completion| completion.claim.lane_id == lane_id);
            completions = same_lane;
            if !other_lanes.is_empty() {
                pending_batches.push_front(other_lanes);
            } else if completions.len() > 1 {
                pending_batches.push_back(completions.split_off(completions.len() / 2));
            } else if error.is_transient() {
                locked_completions.append(&mut completions);
                continue;
            } else {
                self.error_log.log_error(&error);
                let message = format!("the database cannot store its outcome: {}", error.to_string().escape_default());
                let previous_result = std::mem::replace(
                    &mut completions[0].attempt_result,
                    AttemptResult::with_error(Outcome::Failed, &message),
                );
                if previous_result.error == Some(message) {
                    sleep(POLL_INTERVAL).await;
                }
            }
            pending_batches.push_back(completions);
        }
    }

    /// Sends the per-lane counts of `locked` to the dispatcher if they differ from `reported_counts`.
    fn report_locked_completions(&self, locked: &[Completion], reported_counts: &mut HashMap<LaneId, usize>) {
        let mut counts = HashMap::new();
        locked.iter().for_each(|completion| *counts.entry(completion.claim.lane_id).or_default() += 1);
        if counts != *reported_counts {
            reported_counts.clone_from(&counts);
            let _ = self.event_sender.send(DispatcherEvent::LockedCompletionCounts(counts));
        }
    }
}

fn log_completion(completion: &Completion, completed_runs: &CompletedRuns) {
    let (run_id, claim, attempt_result) = (&completion.run_id, &completion.claim, &completion.attempt_result);
    let (job, error) = (claim.job_name.as_deref().unwrap_or_default(), attempt_result.error.as_deref());
    let ms = (completion.ended_at - completion.started_at).as_seconds_f64().mul_add(1e6, 0.5).trunc() / 1e3;
    if attempt_result.outcome.is_success() && !tracing::enabled!(target: "pgjobd::run", tracing::Level::DEBUG) {
        return;
    }
    let is_archived = completed_runs.archived_ids.binary_search(run_id).is_ok();
    let is_requeued = completed_runs.requeued_ids.binary_search(run_id).is_ok();
    let run_id = run_id.0;
    match (is_archived, is_requeued, attempt_result.outcome) {
        (true, _, Outcome::Succeeded | Outcome::Committed) => {
            tracing::debug!(target: "pgjobd::run", job, run = run_id, ms, "succeeded")
        }
        (_, _, Outcome::Returned | Outcome::Resumed | Outcome::Advanced) => {}
        (true, _, Outcome::Failed) => tracing::warn!(target: "pgjobd::run", job, run = run_id, ms, error, "failed"),
        (true, _, _) => tracing::warn!(target: "pgjobd::run", job, run = run_id, ms, error, "stopped"),
        (_, true, _) => tracing::warn!(target: "pgjobd::run", job, run = run_id, ms, error, "will be tried again"),
        _ => tracing::info!(target: "pgjobd::run", job, run = run_id, ms, "superseded"),
    }
}
