//! Executes claimed runs of an ES module concurrently.
//!
//! A batch holds its worker slot only until its runs have started. Each run holds a script slot until it ends.

use std::collections::VecDeque;

use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

use super::attempt::{run_event_loop, run_until_aborted};
use super::context::AttemptContext;
use super::error::{AttemptError, classify_exit};
use super::module_graph::ModuleGraph;
use super::module_pool::{ConnectionLimit, ProcessKey, Reservation};
use super::pinned_imports::PinnedImports;
use super::process::Process;
use super::queue_backend::QueueBackend;
use super::run_group::{RunGroup, apply_outcome, finish_attempt};
use super::script_slots::ScriptSlots;
use super::shared_process::SharedRunChannel;
use crate::domain::attempt::{AttemptResult, ClaimedRun, Outcome};
use crate::executor::batch::BatchTiming;
use crate::executor::connections::postpone_runs;
use crate::script_runtime::limits::BATCH_START_TIMEOUT;
use crate::script_runtime::protocol;

/// How long a run that has timed out waits to learn whether another run's code was blocking it.
const ABORT_TIMEOUT: Duration = Duration::from_secs(60);

/// A run that has been sent to its process.
struct StartedRun {
    run: ClaimedRun,
    channel: SharedRunChannel,
    connection_limit: ConnectionLimit,
    holds_worker_slot: bool,
    _script_slot: ScriptSlots,
}

/// Executes the batch's next runs of the module `group.parsed`, and releases all other runs of the batch.
pub(super) async fn execute_module_runs(group: &RunGroup<'_>, timing: &mut BatchTiming) {
    let (batch, completer) = (group.batch, &group.resources.completer);
    let (run_sender, mut run_receiver) = tokio::sync::mpsc::unbounded_channel();
    let start_runs = async {
        let holds_worker_slot = start_runs(group, timing, |run| drop(run_sender.send(run))).await;
        drop(run_sender);
        completer.release_runs(batch, batch.take_remaining_runs());
        if !holds_worker_slot {
            timing.is_concurrent = true;
            batch.release_worker_slot(std::mem::take(timing));
        }
        holds_worker_slot
    };
    let execute_runs = async {
        let mut executions = FuturesUnordered::new();
        loop {
            tokio::select! {
                biased;
                Some(started_run) = run_receiver.recv() => executions.push(execute_run(group, started_run)),
                Some(()) = executions.next() => {}
                else => break,
            }
        }
    };
    let started_at = Instant::now();
    if let (true, ()) = tokio::join!(start_runs, execute_runs) {
        *timing = BatchTiming { run_count: 1, elapsed: started_at.elapsed().max(BATCH_START_TIMEOUT), ..*timing };
    }
}

/// Passes each run that it starts to `on_start`. Returns whether the last one must keep the batch's worker slot.
async fn start_runs(group: &RunGroup<'_>, timing: &mut BatchTiming, on_start: impl Fn(StartedRun)) -> bool {
    let RunGroup { resources, script_resources, batch, parsed, .. } = *group;
    while batch.peek_source_id() == Some(parsed.source.id) {
        // A script that waits for this run has donated its slot.
        let is_unlimited = batch.wait_depth > 0;
        let acquisition =
            script_resources.script_slots.acquire(batch.count_pending_runs(), batch.claim.is_tick, is_unlimited);
        let Ok(mut slots) = tokio::time::timeout(BATCH_START_TIMEOUT, acquisition).await else { break };
        let mut runs = group.load_runs(slots.count(), timing).await;
        while !runs.is_empty() {
            let role = runs[0].role.clone();
            let mut imports = PinnedImports { resources, runs, other_runs: Vec::new() };
            let graph =
                ModuleGraph::resolve(&script_resources.process_pool, &role, &parsed.source.name, parsed, &mut imports)
                    .await;
            runs = imports.other_runs;
            match graph {
                Err(result) => group.report_result_of_all(imports.runs, result).await,
                Ok(graph) => {
                    if start_graph_runs(group, &graph, imports.runs.into(), &mut slots, timing, &on_start).await {
                        resources.completer.release_runs(batch, runs);
                        return true;
                    }
                }
            }
        }
    }
    false
}

/// Starts `runs`, which all have the modules of `graph`. Returns as `start_runs` does.
async fn start_graph_runs(
    group: &RunGroup<'_>,
    graph: &ModuleGraph,
    mut runs: VecDeque<ClaimedRun>,
    slots: &mut ScriptSlots,
    timing: &mut BatchTiming,
    on_start: &impl Fn(StartedRun),
) -> bool {
    let (batch, completer, pool) = (group.batch, &group.resources.completer, &group.script_resources.module_pool);
    let get_capacity = |run: &ClaimedRun| if batch.claim.is_at_most_once { 1 } else { pool.get_capacity(run.id) };
    while let Some(first_run) = runs.front() {
        let (role, job_name) = (first_run.role.clone(), batch.claim.job_name.clone());
        let key = ProcessKey { role, job_name, source_ids: graph.list_source_ids(), capacity: get_capacity(first_run) };
        let holds_worker_slot = key.capacity == 1 || pool.is_over_process_limit(&key);
        let Some(process) = reserve_loaded_process(group, graph, &key, &mut runs).await else { break };

        let free_count = if holds_worker_slot { 1 } else { key.capacity - process.get_status().run_count };
        let run_count = runs.iter().take(free_count).take_while(|run| get_capacity(run) == key.capacity).count();
        let started_runs: Vec<ClaimedRun> = runs.drain(..run_count.max(1)).collect();
        let (channels, started_receiver) = process.start_batch(group.build_batch_message(&started_runs));
        for (run, channel) in started_runs.into_iter().zip(channels) {
            let (connection_limit, _script_slot) = (process.connection_limit.clone(), slots.take_one());
            on_start(StartedRun { run, channel, connection_limit, holds_worker_slot, _script_slot });
        }
        drop(process);
        if holds_worker_slot {
            completer.release_runs(batch, runs.into());
            return true;
        } else if let Ok((run_count, elapsed)) = started_receiver.await {
            (timing.run_count, timing.elapsed) = (timing.run_count + run_count, timing.elapsed + elapsed);
        }
    }
    completer.release_runs(batch, runs.into());
    false
}

/// Reserves a process that has evaluated `graph`. A new process does that as part of the first run. After a failure,
/// the runs that have been reported are removed from `runs`.
async fn reserve_loaded_process(
    group: &RunGroup<'_>,
    graph: &ModuleGraph,
    key: &ProcessKey,
    runs: &mut VecDeque<ClaimedRun>,
) -> Option<Reservation> {
    let (batch, script_resources) = (group.batch, group.script_resources);
    let mut reservation = tokio::select! {
        biased;
        reservation = script_resources.module_pool.reserve(key) => reservation,
        _ = batch.wait_for_abort(runs[0].id, None) => return None,
    };
    let Some(request_receiver) = reservation.request_receiver.take() else { return Some(reservation) };

    let (started_at, mut context) = (batch.clock.now(), group.create_context(&runs[0]));
    let result = match run_until_aborted(batch, runs[0].id, load_modules(&mut context, graph)).await {
        Ok(Ok(process)) => {
            // The top level's log lines precede the run's own.
            context.logger.finish_attempt(AttemptResult::new(Outcome::Succeeded)).await;
            reservation.attach(process, request_receiver);
            return Some(reservation);
        }
        Ok(Err(error)) => AttemptResult::with_error(Outcome::Failed, error),
        Err(AttemptError::ProcessExited(exit)) => classify_exit(exit),
        Err(AttemptError::Aborted(result)) => result,
    };
    drop(reservation);
    let result = finish_attempt(context, Some(result)).await?;
    let run = runs.pop_front()?;
    group.resources.completer.report_attempt_result(batch, run.id, started_at, result).await;
    None
}

/// Returns a process that has evaluated `graph`, or the error of the evaluation.
async fn load_modules(
    context: &mut AttemptContext<'_>,
    graph: &ModuleGraph,
) -> Result<Result<Process, String>, AttemptError> {
    let mut process =
        context.script_resources.process_pool.acquire(&context.run.role, context.parsed.source.id).await?;
    process.queue(&graph.build_request());
    Ok(match Box::pin(run_event_loop(context, &mut QueueBackend, &mut process, |_| {})).await?.0 {
        protocol::Outcome::Failed { error, .. } => Err(error),
        _ => Ok(process),
    })
}

async fn execute_run(group: &RunGroup<'_>, started_run: StartedRun) {
    let StartedRun { run, mut channel, connection_limit, holds_worker_slot, _script_slot } = started_run;
    let (batch, completer) = (group.batch, &group.resources.completer);
    let (started_at, mut context) = (batch.clock.now(), group.create_context(&run));
    context.holds_worker_slot = holds_worker_slot;
    context.connection.share_between_statements(connection_limit);

    let execution = async {
        let (outcome, _) = run_event_loop(&mut context, &mut QueueBackend, &mut channel, |_| {}).await?;
        Ok(apply_outcome(&mut context, outcome).await)
    };
    let mut result = run_until_aborted(batch, run.id, execution).await;
    // A timeout may be the fault of another run that has blocked the event loop.
    if matches!(&result, Err(AttemptError::Aborted(result)) if result.outcome == Outcome::Failed) {
        Box::pin(context.connection.release()).await;
        if let Ok(Err(exit)) = Box::pin(tokio::time::timeout(ABORT_TIMEOUT, channel.abort())).await
            && exit.run_count > 1
        {
            result = Err(exit.into());
        }
    }
    drop(channel);
    let result = match result {
        Ok(result) => result,
        Err(AttemptError::ProcessExited(exit)) if exit.run_count > 1 && !exit.was_killed => {
            group.script_resources.module_pool.add_suspect(run.id, exit.run_count);
            let message = format!("the process that it shared with other runs was stopped: {exit}");
            Some(AttemptResult::with_error(Outcome::Interrupted, message))
        }
        Err(AttemptError::ProcessExited(exit)) => Some(classify_exit(exit)),
        // The run could not acquire a connection, and has had no side effects.
        Err(AttemptError::Aborted(result)) if result.outcome == Outcome::Returned => {
            drop(context);
            return Box::pin(postpone_runs(group.resources, batch, vec![run])).await;
        }
        Err(AttemptError::Aborted(result)) => Some(result),
    };
    if let Some(result) = finish_attempt(context, result).await {
        completer.report_attempt_result(batch, run.id, started_at, result).await;
    }
}
