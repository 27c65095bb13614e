//! Executes SQL jobs: in one transaction with the commit marker where possible, and otherwise statement by statement.

mod attempt;
mod dataset;
pub(super) mod dry_run;
mod error_hints;
mod pipelining;
mod procedures;
mod statement_error;

use std::time::Instant;

use attempt::SqlAttempt;
pub(super) use attempt::prewarm_connection;

use super::batch::Batch;
use super::batch::BatchTiming;
use super::connections::postpone_runs;
use super::error::classify_error;
use super::resources::ExecutorResources;
use super::run_loader::load_next_runs;
use super::source_cache::ParsedSource;
use crate::domain::attempt::Outcome;
use crate::postgres::Error;
use crate::postgres::pool::job_connections::PooledJobConnection;

/// Executes the next runs of `batch` whose source is `source`, on one connection for as long as it is reusable.
pub(super) async fn execute_runs(
    resources: &ExecutorResources,
    batch: &Batch,
    source: &ParsedSource,
    timing: &mut BatchTiming,
) {
    let mut connection: Option<(std::sync::Arc<str>, PooledJobConnection)> = None;
    let can_pipeline = pipelining::can_pipeline(source) && !batch.claim.is_dataset;
    // Runs are pipelined only after one has committed with its commit marker, so a batch's first run executes alone.
    let mut max_runs = 1;
    loop {
        let runs = load_next_runs(resources, batch, source.source.id, max_runs, timing).await;
        let Some(run) = runs.first() else { return };
        let started_at = batch.clock.now();
        let login = resources.get_login(batch, &run.role);
        if connection.as_mut().is_some_and(|(role, session)| {
            *role != run.role || !session.is_reusable() || (source.mentions_temp_buffers && session.has_temp_schema())
        }) {
            (connection, max_runs) = (None, 1);
        }
        let session = match &mut connection {
            Some((_, session)) => session,
            None => {
                let checkout = tokio::select! {
                    biased;
                    checkout = resources.acquire_connection(batch, &login, source.mentions_temp_buffers) => checkout,
                    _ = batch.wait_for_abort(run.id, None) => return resources.completer.release_runs(batch, runs),
                };
                match checkout {
                    Ok(session) => &mut connection.insert((run.role.clone(), session)).1,
                    // The run has not started. If the login error is now its job's problem, the run waits with the
                    // job's other runs; otherwise it fails.
                    Err(login_error @ Error::Refused(_)) if !resources.is_job_login(batch, run) => {
                        resources
                            .completer
                            .report_attempt_result(batch, run.id, started_at, classify_error(&login_error))
                            .await;
                        return resources.completer.release_runs(
                            batch,
                            runs.into_iter().skip(1).chain(batch.take_remaining_runs()).collect(),
                        );
                    }
                    Err(Error::Unavailable(_)) => return postpone_runs(resources, batch, runs).await,
                    Err(_) => return resources.completer.back_off(batch, runs).await,
                }
            }
        };
        if batch.get_abort_reason(run.id).is_some() {
            resources.completer.release_runs(batch, runs);
            continue;
        } else if runs.len() > 1 {
            if !pipelining::execute_pipeline(resources, batch, source, session, runs, timing).await {
                max_runs = 1;
            }
            continue;
        }
        let start_instant = Instant::now();
        let attempt_result = SqlAttempt::new(resources, batch, source, run, session, login.database.is_none())
            .run_until_aborted(None)
            .await;
        max_runs = if can_pipeline && attempt_result.outcome == Outcome::Committed {
            pipelining::MAX_PIPELINE_RUNS
        } else {
            1
        };
        timing.add_run(start_instant.elapsed());
        resources.completer.report_attempt_result(batch, run.id, started_at, attempt_result).await;
    }
}
