//! Executes claimed runs of a classic script: sends them to a pooled process as one request, and completes each run.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use chrono::TimeDelta;

use super::attempt::{run_event_loop, run_until_aborted};
use super::context::AttemptContext;
use super::error::{AttemptError, classify_exit};
use super::process::Process;
use super::queue_backend::QueueBackend;
use super::run_group::{RunGroup, apply_outcome, finish_attempt};
use crate::domain::attempt::{AttemptResult, ClaimedRun, Outcome};
use crate::executor::batch::BatchTiming;
use crate::executor::connections::postpone_runs;
use crate::script_runtime::protocol::Request;

/// Executes the batch's next runs of the script `group.parsed`.
pub(super) async fn execute_classic_runs(group: &RunGroup<'_>, timing: &mut BatchTiming) {
    let mut runs = VecDeque::from(group.load_runs(usize::MAX, timing).await);
    if !runs.is_empty() && !execute_in_process(group, &mut runs, timing).await {
        // The process exited during an unknown run. The runs before that run had no side effects, so executing the
        // remaining runs one at a time is safe, and identifies the run that caused the exit.
        while let Some(run) = runs.pop_front()
            && execute_in_process(group, &mut VecDeque::from([run]), timing).await
        {}
    }
    group.resources.completer.release_runs(group.batch, runs.into());
}

/// Executes `runs` in one process, and returns whether the process is still usable. Runs that were neither
/// completed nor released remain in `runs`.
async fn execute_in_process(group: &RunGroup<'_>, runs: &mut VecDeque<ClaimedRun>, timing: &mut BatchTiming) -> bool {
    let (batch, completer) = (group.batch, &group.resources.completer);
    let (process_pool, role) = (&group.script_resources.process_pool, runs[0].role.clone());
    let mut started_at = batch.clock.now();
    let mut process = match process_pool.acquire(&role, group.parsed.source.id).await {
        Ok(process) => process,
        Err(exit) => {
            let run = runs.pop_front().expect("`runs` is not empty");
            completer.report_attempt_result(batch, run.id, started_at, classify_exit(exit)).await;
            completer.release_runs(batch, runs.drain(..).collect());
            return false;
        }
    };
    // If the process has exited, the next read reports the reason.
    process.queue(&Request::Batch(group.build_batch_message(&*runs)));

    let mut has_any_run_called = false;
    while let Some(run) = runs.pop_front() {
        let start_instant = Instant::now();
        let mut context = group.create_context(&run);
        let execution = execute_attempt(&mut context, &mut process, runs);
        let (result, duration, is_process_usable) = match run_until_aborted(batch, run.id, execution).await {
            Ok((result, duration)) => (result, duration, true),
            Err(AttemptError::ProcessExited(_)) if !runs.is_empty() && !context.has_called => {
                runs.push_front(run);
                return false;
            }
            Err(AttemptError::ProcessExited(exit)) => (Some(classify_exit(exit)), start_instant.elapsed(), false),
            // The run could not acquire a connection, and has had no side effects.
            Err(AttemptError::Aborted(result)) if result.outcome == Outcome::Returned => {
                drop((context, process));
                runs.push_front(run);
                postpone_runs(group.resources, batch, runs.drain(..).collect()).await;
                return false;
            }
            Err(AttemptError::Aborted(result)) => (Some(result), start_instant.elapsed(), false),
        };
        timing.add_run(duration);
        has_any_run_called |= context.has_called;
        // The events of short runs arrive together, so only the process knows when each run ended.
        let ended_at = if runs.is_empty() || context.has_called {
            batch.clock.now()
        } else {
            started_at + TimeDelta::from_std(duration).unwrap_or_default()
        };
        if let Some(result) = finish_attempt(context, result).await {
            completer.complete_run_at(batch, run.id, started_at, ended_at, result).await;
        }
        started_at = ended_at;
        if !is_process_usable {
            completer.release_runs(batch, runs.drain(..).collect());
            return false;
        }
    }
    process_pool.release(role, group.parsed.source.id, process, has_any_run_called);
    true
}

/// Returns the attempt's result and duration. The process may have some of `later_runs` released meanwhile.
async fn execute_attempt(
    context: &mut AttemptContext<'_>,
    process: &mut Process,
    later_runs: &mut VecDeque<ClaimedRun>,
) -> Result<(Option<AttemptResult>, Duration), AttemptError> {
    let (completer, batch) = (&context.resources.completer, context.batch);
    let release_last_runs = |run_count: usize| {
        completer.release_runs(batch, later_runs.split_off(later_runs.len().saturating_sub(run_count)).into());
    };
    let (outcome, duration) = run_event_loop(context, &mut QueueBackend, process, release_last_runs).await?;
    Ok((apply_outcome(context, outcome).await, duration))
}
