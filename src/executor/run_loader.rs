//! Takes the next runs from a batch, and loads the params that the claim did not return.

use std::time::Instant;

use super::batch::{Batch, BatchTiming};
use super::error::classify_error;
use super::resources::ExecutorResources;
use crate::domain::attempt::ClaimedRun;
use crate::store::{attempts, pipelines};

/// Returns up to `max_count` of the batch's next runs of `source_id`, with their params. Releases runs that cannot start.
pub(super) async fn load_next_runs(
    resources: &ExecutorResources,
    batch: &Batch,
    source_id: i64,
    max_count: usize,
    timing: &mut BatchTiming,
) -> Vec<ClaimedRun> {
    let completer = &resources.completer;
    let mut runs = batch.take_runs(source_id, max_count);
    if runs.iter().any(|run| run.params.is_none()) {
        let started_at = Instant::now();
        if attempts::load_params(&resources.db, &mut runs).await.is_err() {
            completer.back_off(batch, runs).await;
            return Vec::new();
        }
        timing.elapsed += started_at.elapsed();
    }
    if runs.first().is_some_and(|first| batch.get_abort_reason(first.id).is_some()) {
        completer.release_runs(batch, runs);
        return Vec::new();
    }
    completer.release_runs(batch, runs.extract_if(.., |run| run.params.is_none()).collect());
    if batch.claim.is_dataset { Box::pin(begin_cache_updates(resources, batch, runs)).await } else { runs }
}

/// Returns those of a dataset's `runs` that have an update to execute, each with the params of its cache.
async fn begin_cache_updates(resources: &ExecutorResources, batch: &Batch, runs: Vec<ClaimedRun>) -> Vec<ClaimedRun> {
    let completer = &resources.completer;
    let mut update_runs = Vec::new();
    for run in runs {
        match pipelines::begin_update(&resources.db, run.id, batch.claim.fence).await {
            Ok(params @ Some(_)) => update_runs.push(ClaimedRun { params, ..run }),
            // This attempt no longer owns the run, but the node counts the run as in flight until it is reported.
            Ok(None) => completer.release_runs(batch, vec![run]),
            Err(error) if error.is_transient() => completer.back_off(batch, vec![run]).await,
            Err(error) => {
                completer.report_attempt_result(batch, run.id, batch.clock.now(), classify_error(&error)).await
            }
        }
    }
    update_runs
}
