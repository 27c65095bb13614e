//! Pipelines short runs of a write-only SQL job, so that the server never waits for the next run's statements.
//!
//! Each run is still its own transaction, which starts with the session reset and ends with the commit marker. A run
//! that has not started by the deadline raises an error and is released, so a slow run delays no other.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use tokio::time::sleep_until;

use super::attempt::SqlAttempt;
use super::statement_error::QueuedStatement;
use crate::domain::attempt::{ClaimedRun, Outcome};
use crate::domain::sql_statement::StatementKind;
use crate::executor::batch::Batch;
use crate::executor::batch::BatchTiming;
use crate::executor::resources::ExecutorResources;
use crate::executor::source_cache::ParsedSource;
use crate::postgres::Error;
use crate::postgres::protocol::JobConnection;
use crate::script_runtime::limits::BATCH_START_TIMEOUT;

pub const MAX_PIPELINE_RUNS: usize = 64;
/// With `MAX_SOURCE_BYTES`, bounds the send buffer, which contains the source once for each run.
const MAX_STATEMENTS: usize = 16;
const MAX_SOURCE_BYTES: usize = 64 << 10;
/// Allows for the response of a run that started just before the deadline.
const DEADLINE_MARGIN: Duration = Duration::from_millis(10);

/// Sets the run context, and raises an error after the deadline `$3`. Also raises if the previous run changed the
/// default transaction mode, because the reset executes after this transaction has started.
const SET_RUN_CONTEXT_SQL: &str = "
    select pg_catalog.set_config('pgjobd.run', $1, false), pg_catalog.set_config('pgjobd.params', $2, false) is null,
           case when pg_catalog.clock_timestamp() > $3 or pg_catalog.current_setting('transaction_read_only') = 'on'
                    or pg_catalog.current_setting('transaction_isolation')
                        <> pg_catalog.current_setting('default_transaction_isolation')
                then pgjobd._raise_superseded() end";

pub fn can_pipeline(source: &ParsedSource) -> bool {
    let statements = &source.statements;
    (1..=MAX_STATEMENTS).contains(&statements.len())
        && source.source.text.len() <= MAX_SOURCE_BYTES
        && !source.depends_on_string_syntax
        && !source.leaves_session_state
        && statements.iter().all(|statement| statement.kind == StatementKind::Write)
}

/// Reports a completion for each of `runs`. Returns whether all runs whose responses were read succeeded. If runs were
/// released, `session` is left with pending responses.
pub async fn execute_pipeline(
    resources: &ExecutorResources,
    batch: &Batch,
    source: &ParsedSource,
    session: &mut JobConnection,
    runs: Vec<ClaimedRun>,
    timing: &mut BatchTiming,
) -> bool {
    let (mut start_instant, mut started_at) = (Instant::now(), batch.clock.now());
    let deadline = (started_at + BATCH_START_TIMEOUT).to_rfc3339();
    let queue_result: Result<Vec<_>, Error> = runs
        .iter()
        .map(|run| queue_attempt(SqlAttempt::new(resources, batch, source, run, session, true), &deadline))
        .collect();
    let Ok(queued_by_run) = queue_result else {
        resources.completer.back_off(batch, runs).await;
        return false;
    };

    let mut runs = VecDeque::from(runs);
    let mut deadline_timer =
        std::pin::pin!(sleep_until((start_instant + BATCH_START_TIMEOUT + DEADLINE_MARGIN).into()));
    let mut all_succeeded = true;
    for queued in queued_by_run {
        let Some(run) = runs.pop_front() else { break };
        let release_at_deadline = async {
            deadline_timer.as_mut().await;
            resources.completer.release_runs(batch, runs.drain(..).collect());
            std::future::pending().await
        };
        let attempt = SqlAttempt::new(resources, batch, source, &run, session, true);
        let attempt_result = tokio::select! {
            biased;
            attempt_result = attempt.run_until_aborted(Some(queued)) => attempt_result,
            never = release_at_deadline => never,
        };
        all_succeeded &= attempt_result.outcome.is_success();
        if attempt_result.outcome != Outcome::Returned {
            timing.add_run(std::mem::replace(&mut start_instant, Instant::now()).elapsed());
        }
        resources
            .completer
            .report_attempt_result(batch, run.id, std::mem::replace(&mut started_at, batch.clock.now()), attempt_result)
            .await;
        if session.is_marked_for_discard() {
            // A released run that has committed has its commit marker, and is therefore recorded as a success.
            resources.completer.release_runs(batch, runs.into());
            return false;
        }
    }
    let _ = session.reset().await;
    all_succeeded
}

/// Queues the statements of `attempt` without BEGIN, so that an error does not abort the next run's transaction. The
/// server commits at the Sync message.
fn queue_attempt(mut attempt: SqlAttempt<'_>, deadline: &str) -> Result<Vec<QueuedStatement>, Error> {
    let (run_id, params) = (attempt.run.id.to_string(), attempt.run.params.as_deref());
    attempt.queued =
        vec![
            QueuedStatement::Internal;
            attempt.session.push_pipelined_reset(SET_RUN_CONTEXT_SQL, &[Some(&run_id), params, Some(deadline)])?
        ];
    (0..attempt.source.statements.len()).try_for_each(|index| attempt.queue_user_statement(index))?;
    attempt.queue_commit_marker()?;
    attempt.queued.push(QueuedStatement::Commit);
    attempt.session.sync();
    Ok(attempt.queued)
}
