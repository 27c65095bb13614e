//! Executes one script attempt against a `RunBackend`: the timeout, the event loop and the call dispatcher.

use std::pin::pin;
use std::time::Duration;

use super::backend::{CallResult, RunBackend};
use super::channel::RunChannel;
use super::context::{AttemptContext, build_source_message};
use super::error::{AttemptError, CallFailure};
use super::router::EventRouter;
use super::waiting::wait_for_run;
use crate::domain::attempt::{AttemptResult, Outcome};
use crate::domain::ids::RunId;
use crate::executor::batch::Batch;
use crate::script_runtime::protocol::{self, Answer, Call, CallId, Event, Request};

/// The timeout of an attempt whose job sets none.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(3_600);

/// Polls `execution` until it finishes, the attempt times out, or `batch` aborts `run_id`.
pub(super) async fn run_until_aborted<T>(
    batch: &Batch,
    run_id: RunId,
    execution: impl Future<Output = Result<T, AttemptError>>,
) -> Result<T, AttemptError> {
    let _active_run = batch.track_run(run_id);
    let timeout = batch.claim.timeout.unwrap_or(DEFAULT_TIMEOUT);
    tokio::select! {
        biased;
        result = execution => result,
        abort_reason = batch.wait_for_abort(run_id, Some(timeout)) => Err(AttemptError::Aborted(abort_reason)),
    }
}

/// Handles the events of `channel` until its run is done, and returns the run's outcome and duration.
///
/// `release_last_runs` receives the number of runs at the end of the batch that the process will not start.
pub(super) async fn run_event_loop(
    context: &mut AttemptContext<'_>,
    backend: &mut impl RunBackend,
    channel: &mut impl RunChannel,
    release_last_runs: impl FnMut(usize),
) -> Result<(protocol::Outcome, Duration), AttemptError> {
    let http_client = &context.script_resources.capabilities.http_client;
    let mut router = EventRouter::new(channel, http_client, backend.get_unsafe_method_error(), release_last_runs);
    loop {
        let event = router.read_ordered_event().await;
        context.has_called |= router.has_sent_request;
        context.has_side_effects |= router.has_sent_request;
        match event? {
            Event::Done { outcome, micros } => return Ok((outcome, Duration::from_micros(micros))),
            Event::Load => router.channel.queue_request(Request::Source(build_source_message(context.parsed))),
            Event::Log { level, message } => context.logger.log(level, message).await,
            Event::LogsDropped(line_count) => context.logger.add_dropped_lines(line_count),
            Event::Progress { percent, message } => context.logger.update_progress(percent, message).await,
            // Boxed, so that the size of this future does not affect runs that make no call.
            Event::Call(call_id, call) => Box::pin(handle_call(context, backend, &mut router, call_id, call)).await?,
            // A dry run has its module's process to itself, so it ignores the events about sharing it.
            _ => {}
        }
    }
}

async fn handle_call<'r, 'c: 'r>(
    context: &mut AttemptContext<'c>,
    backend: &mut impl RunBackend,
    router: &mut EventRouter<'r, impl RunChannel, impl FnMut(usize)>,
    call_id: CallId,
    call: Call,
) -> Result<(), AttemptError> {
    context.has_called = true;
    if let Some(abort_reason) = context.batch.get_abort_reason(context.run.id) {
        return Err(AttemptError::Aborted(abort_reason));
    } else if let Call::Wait { run, timeout_millis } = call {
        if let Err(failure) = backend.prepare_wait(context, RunId(run)).await {
            return router.send_reply(call_id, Err(failure));
        }
        router
            .start_in_background(call_id, wait_for_run(context, RunId(run), timeout_millis.map(Duration::from_millis)));
        return Ok(());
    }
    match router.route_until(pin!(dispatch_call(context, backend, call))).await? {
        // A request was sent while the call waited for a connection, so the run cannot count as not started.
        Err(CallFailure::Abort(result)) if result.outcome == Outcome::Returned && router.has_sent_request => {
            return Err(AttemptError::Aborted(AttemptResult::with_error(Outcome::Lost, "no connection was available")));
        }
        result => router.send_reply(call_id, result)?,
    }
    router.route_until(pin!(context.connection.release_if_shared())).await
}

/// Executes `call` with the privileges of the run's role.
async fn dispatch_call(
    context: &mut AttemptContext<'_>,
    backend: &mut impl RunBackend,
    call: Call,
) -> CallResult<Answer> {
    let capabilities = &context.script_resources.capabilities;
    let to_empty_answer = |()| Answer::Nothing;
    match backend.prepare_call(context, call).await? {
        Call::Query { sql, args } => Ok(Answer::Json(backend.execute_sql(context, &sql, &args, true).await?.rows)),
        Call::Execute { sql, args } => {
            Ok(Answer::Json(backend.execute_sql(context, &sql, &args, false).await?.row_count.to_string()))
        }
        Call::Begin => backend.begin_transaction(context).await.map(to_empty_answer),
        Call::Commit => backend.end_transaction(context, true).await.map(to_empty_answer),
        Call::Rollback => backend.end_transaction(context, false).await.map(to_empty_answer),
        Call::Require { name } => backend.load_module(context, name).await.map(Answer::Source),
        Call::Submit { job, params, options } => {
            backend.submit_run(context, &job, &params, &options).await.map(Answer::Json)
        }
        Call::Wait { .. } | Call::Fetch(_) => unreachable!("these calls execute in the background"),
        Call::Save { state } => backend.save_checkpoint(context, state).await.map(to_empty_answer),
        Call::Emit { rows } => backend.emit_rows(context, &rows).await.map(to_empty_answer),
        Call::Audit { message, data } => backend.write_audit_entry(context, message, data).await.map(to_empty_answer),
        Call::MapItems { items } => backend.append_map_items(context, &items).await.map(to_empty_answer),
        Call::MapQuery { sql, args } => backend.append_map_query(context, &sql, args).await.map(to_empty_answer),
        Call::Results { from } => backend.read_child_results(context, from).await.map(Answer::Json),
        Call::Source { name, number } => backend.read_source_chunk(context, &name, number).await.map(Answer::Json),
        Call::Upstream { name } => backend.read_upstream_result(context, &name).await.map(Answer::Json),
        Call::Secret { name } => {
            let secret =
                capabilities.secrets.read_secret(&context.run.role, &name).await.map_err(CallFailure::from_message)?;
            context.logger.mask.add_secret(&secret);
            Ok(Answer::Json(serde_json::Value::from(secret).to_string()))
        }
        Call::Sleep { millis } => {
            tokio::time::sleep(Duration::from_millis(millis)).await;
            Ok(Answer::Nothing)
        }
    }
}
