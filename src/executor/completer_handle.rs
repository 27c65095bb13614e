//! The executor's handle on the completer: completes runs, releases them to the queue, and sends their log records.

use std::time::Duration;

use chrono::{DateTime, Utc};
use tokio::sync::oneshot;

use super::batch::Batch;
use super::reports::{Report, ReportSender};
use crate::domain::attempt::{AttemptResult, ClaimedRun, Completion, LogRecord, Outcome};
use crate::domain::ids::RunId;

const BACKOFF_DELAY: Duration = Duration::from_millis(500);

pub(super) struct CompleterHandle {
    report_sender: ReportSender,
}

impl CompleterHandle {
    pub fn new(report_sender: ReportSender) -> CompleterHandle {
        CompleterHandle { report_sender }
    }

    /// Reports the result of an attempt that ends now.
    pub async fn report_attempt_result(
        &self,
        batch: &Batch,
        run_id: RunId,
        started_at: DateTime<Utc>,
        result: AttemptResult,
    ) {
        self.complete_run_at(batch, run_id, started_at, batch.clock.now(), result).await;
    }

    pub async fn complete_run_at(
        &self,
        batch: &Batch,
        run_id: RunId,
        started_at: DateTime<Utc>,
        ended_at: DateTime<Utc>,
        result: AttemptResult,
    ) {
        self.report_sender.send(build_completion_report(batch, run_id, started_at, ended_at, result)).await;
    }

    /// Releases `runs`, which have not started, to the queue.
    pub fn release_runs(&self, batch: &Batch, runs: Vec<ClaimedRun>) {
        for run in runs {
            let (now, attempt_result) = (batch.clock.now(), AttemptResult::new(Outcome::Returned));
            self.report_sender.send_unmetered(build_completion_report(batch, run.id, now, now, attempt_result));
        }
    }

    /// Releases `taken_runs` and the rest of `batch`, then idles the worker for `BACKOFF_DELAY`, because the database
    /// is unavailable or out of a resource.
    pub async fn back_off(&self, batch: &Batch, taken_runs: Vec<ClaimedRun>) {
        self.release_runs(batch, taken_runs);
        self.release_runs(batch, batch.take_remaining_runs());
        tokio::time::sleep(BACKOFF_DELAY).await;
    }

    pub async fn send_log_record(&self, record: LogRecord) {
        self.report_sender.send(Report::Log(record)).await;
    }

    /// Waits until the completer has written all log records sent so far.
    pub async fn flush_logs(&self) {
        let (sender, receiver) = oneshot::channel();
        self.report_sender.send_unmetered(Report::Flush(sender));
        let _ = receiver.await;
    }
}

fn build_completion_report(
    batch: &Batch,
    run_id: RunId,
    started_at: DateTime<Utc>,
    ended_at: DateTime<Utc>,
    result: AttemptResult,
) -> Report {
    let claim = batch.claim.clone();
    Report::Completion(Completion { run_id, claim, started_at, ended_at, attempt_result: result })
}
