//! The `RunBackend` of a claimed run: calls take effect in the database, and writes are fenced by the attempt.

use std::time::{Duration, Instant};

use tokio::time::sleep;

use super::backend::{CallResult, RunBackend};
use super::context::{AttemptContext, build_source_message};
use super::database::QueryOutput;
use super::error::CallFailure;
use crate::domain::attempt::{AttemptResult, Outcome};
use crate::domain::ids::RunId;
use crate::domain::sql_statement::session_state::mentions_temp_buffers;
use crate::executor::secret_mask::SecretMask;
use crate::postgres::Error;
use crate::script_runtime::protocol::{self, Arg, Call, Json};
use crate::store::{attempts, pipelines};

/// The maximum length of a chain of scripts that are blocked in `job.wait` on one worker. Each script holds a process.
const MAX_WAIT_DEPTH: usize = 16;
/// How long a script with side effects retries connecting while no run of this node has a connection of its role.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const CONNECT_RETRY_DELAY: Duration = Duration::from_millis(100);

pub(super) struct QueueBackend;

impl QueueBackend {
    /// Acquires the script's connection. If none is available, releases a run without side effects, and otherwise retries.
    async fn connect(&self, context: &mut AttemptContext<'_>, changes_temp_buffers: bool) -> CallResult<()> {
        let (resources, batch, run) = (context.resources, context.batch, context.run);
        let mut last_progress_at = Instant::now();
        while let Err(error) = context.connection.connect(changes_temp_buffers).await {
            let is_job_login = resources.is_job_login(batch, run);
            match error {
                Error::Refused(_) if !is_job_login => return Err(error.into()),
                Error::Refused(_) | Error::Unavailable(_) if !context.has_side_effects => {
                    return Err(CallFailure::Abort(AttemptResult::new(Outcome::Returned)));
                }
                _ if resources.job_pool.count_checked_out(&resources.get_login(batch, &run.role)) > 0 => {
                    last_progress_at = Instant::now();
                }
                // Unless a job problem blocks new claims of the run, only the takeover limit bounds its retries.
                _ if last_progress_at.elapsed() > CONNECT_TIMEOUT => {
                    let outcome = if is_job_login { Outcome::Interrupted } else { Outcome::Lost };
                    return Err(CallFailure::Abort(AttemptResult::with_error(outcome, error)));
                }
                _ => {}
            }
            // The pool does not rate-limit refused logins.
            sleep(CONNECT_RETRY_DELAY * if matches!(error, Error::Refused(_)) { 10 } else { 1 }).await;
        }
        Ok(())
    }
}

/// Masks the values that the daemon stores for `call`. SQL is not masked, since a statement may need the secret itself.
fn mask_call(call: Call, mask: &SecretMask) -> Call {
    match call {
        Call::Submit { job, params, options } => {
            Call::Submit { job, params: mask.mask_json(params), options: mask.mask_json(options) }
        }
        Call::Audit { message, data } => {
            Call::Audit { message: mask.mask_text(message), data: data.map(|data| mask.mask_json(data)) }
        }
        Call::Save { state } => Call::Save { state: mask.mask_json(state) },
        Call::Emit { rows } => Call::Emit { rows: mask.mask_json(rows) },
        Call::MapItems { items } => Call::MapItems { items: mask.mask_json(items) },
        other => other,
    }
}

impl RunBackend for QueueBackend {
    /// Connects if `call` needs a connection, records whether `call` has side effects, and masks its secrets.
    async fn prepare_call(&mut self, context: &mut AttemptContext<'_>, call: Call) -> CallResult<Call> {
        match &call {
            Call::Query { sql, .. } | Call::Execute { sql, .. } | Call::MapQuery { sql, .. } => {
                self.connect(context, mentions_temp_buffers(sql)).await?;
            }
            Call::Begin => self.connect(context, false).await?,
            Call::Submit { .. } if context.connection.is_daemon_database() => self.connect(context, false).await?,
            Call::Require { .. }
            | Call::Secret { .. }
            | Call::Sleep { .. }
            | Call::Results { .. }
            | Call::Source { .. }
            | Call::Upstream { .. } => return Ok(call),
            _ => {}
        }
        context.has_side_effects = true;
        Ok(mask_call(call, &context.logger.mask))
    }

    fn get_unsafe_method_error(&self) -> Option<&'static str> {
        None
    }

    async fn execute_sql(
        &mut self,
        context: &mut AttemptContext<'_>,
        sql: &str,
        args: &[Arg],
        returns_rows: bool,
    ) -> CallResult<QueryOutput> {
        Ok(context.connection.execute_sql(sql, args, returns_rows, &mut context.logger).await?)
    }

    async fn begin_transaction(&mut self, context: &mut AttemptContext<'_>) -> CallResult<()> {
        Ok(context.connection.begin().await?)
    }

    async fn end_transaction(&mut self, context: &mut AttemptContext<'_>, commit: bool) -> CallResult<()> {
        Ok(if commit { context.connection.commit().await } else { context.connection.rollback().await }?)
    }

    async fn load_module(&mut self, context: &mut AttemptContext<'_>, name: String) -> CallResult<protocol::Source> {
        let (resources, run) = (context.resources, context.run);
        // A module is not pinned before its first use, so its owner could swap in code that gets this role's privileges.
        if !run.runs_as_owner {
            return Err(CallFailure::from_message(
                "a run that has run_as cannot require its job's owner's script resources",
            ));
        }
        let build_not_found_error =
            |suggestion: &str| CallFailure::from_message(format!("there is no script resource {name:?}{suggestion}"));
        let lookup = attempts::pin_required_script(&resources.db, run.id, &run.role, &name).await?;
        let source_id = lookup.map_err(|suggestion| build_not_found_error(&suggestion))?;
        let parsed = resources.source_cache.get(&resources.db, source_id).await?;
        Ok(build_source_message(&*parsed.ok_or_else(|| build_not_found_error(""))?))
    }

    async fn submit_run(
        &mut self,
        context: &mut AttemptContext<'_>,
        job: &str,
        params: &str,
        options: &str,
    ) -> CallResult<Json> {
        Ok(context.connection.submit_run(job, params, options).await?)
    }

    /// Releases the script's connection, so that waiting scripts cannot starve `run_id`.
    async fn prepare_wait(&mut self, context: &mut AttemptContext<'_>, run_id: RunId) -> CallResult<()> {
        if context.connection.in_transaction() {
            return Err(CallFailure::from_message("job.wait cannot be called inside db.transaction: commit first"));
        } else if run_id == context.run.id {
            return Err(CallFailure::from_message("a run cannot wait for itself"));
        } else if context.batch.wait_depth >= MAX_WAIT_DEPTH {
            let message = format!("more than {MAX_WAIT_DEPTH} runs are waiting for one another");
            return Err(CallFailure::from_message(message));
        }
        context.connection.release().await;
        context.has_side_effects = true;
        Ok(())
    }

    async fn save_checkpoint(&mut self, context: &mut AttemptContext<'_>, state: Json) -> CallResult<()> {
        Ok(context.connection.save_checkpoint(state).await?)
    }

    async fn emit_rows(&mut self, context: &mut AttemptContext<'_>, rows: &str) -> CallResult<()> {
        Ok(context.connection.emit_rows(rows).await?)
    }

    async fn write_audit_entry(
        &mut self,
        context: &mut AttemptContext<'_>,
        mut message: String,
        data: Option<Json>,
    ) -> CallResult<()> {
        let db = &context.resources.db;
        context.resources.encoding.make_storable(db, &mut message).await;
        attempts::insert_audit_note(db, context.run.id, context.batch.claim.fence, &message, data.as_deref()).await?;
        Ok(())
    }

    async fn append_map_items(&mut self, context: &mut AttemptContext<'_>, items: &str) -> CallResult<()> {
        attempts::append_chunk(&context.resources.db, context.run.id, context.batch.claim.fence, "item", items).await?;
        Ok(())
    }

    async fn append_map_query(
        &mut self,
        context: &mut AttemptContext<'_>,
        sql: &str,
        args: Vec<Arg>,
    ) -> CallResult<()> {
        Ok(context.connection.append_map_query(sql, &args).await?)
    }

    async fn read_child_results(&mut self, context: &mut AttemptContext<'_>, first_index: i64) -> CallResult<Json> {
        Ok(attempts::get_child_results(&context.resources.db, context.run.id, first_index).await?)
    }

    async fn read_source_chunk(
        &mut self,
        context: &mut AttemptContext<'_>,
        name: &str,
        chunk_number: i32,
    ) -> CallResult<Json> {
        Ok(pipelines::get_source_chunk(&context.resources.db, context.run.id, name, chunk_number).await?)
    }

    async fn read_upstream_result(&mut self, context: &mut AttemptContext<'_>, name: &str) -> CallResult<Json> {
        Ok(pipelines::get_upstream_result(&context.resources.db, context.run.id, name).await?)
    }
}
