//! Chooses a SQL attempt's execution mode (one transaction or autocommit), executes it, and builds its result.

use super::state::SqlAttempt;
use crate::domain::attempt::{AttemptResult, Level, Outcome};
use crate::domain::display::format_source_location;
use crate::domain::sql_statement::StatementKind;
use crate::executor::error::classify_error;
use crate::executor::sql::error_hints::get_error_hint;
use crate::executor::sql::statement_error::{ACTIVE_SQL_TRANSACTION, QueuedStatement, StatementError};
use crate::executor::sql::{dataset, procedures};
use crate::postgres::Error;
use crate::store::attempts;

const AT_MOST_ONCE_HINT: &str = "HINT: With on_crash = 'fail' a text is not started again outside a transaction. \
                                 Begin it with \"BEGIN; COMMIT;\" to have it run statement by statement.";

fn reject_open_transaction(is_open: bool) -> Result<(), StatementError> {
    if is_open {
        return Err(
            Error::invalid_parameter("the text begins a transaction and never ends it; it was rolled back").into()
        );
    }
    Ok(())
}

impl SqlAttempt<'_> {
    /// Runs the attempt until it ends or is aborted. `pipelined` lists its statements if they have been queued already.
    pub async fn run_until_aborted(mut self, pipelined: Option<Vec<QueuedStatement>>) -> AttemptResult {
        let (batch, run_id) = (self.batch, self.run.id);
        let active_run = batch.track_run(run_id);
        let attempt_result = tokio::select! {
            biased;
            attempt_result = self.run_statements(pipelined) => attempt_result,
            attempt_result = batch.wait_for_abort(run_id, batch.claim.timeout) => {
                self.session.abort().await;
                attempt_result
            }
        };
        drop(active_run);
        self.finish_attempt(attempt_result).await
    }

    async fn run_statements(&mut self, pipelined: Option<Vec<QueuedStatement>>) -> AttemptResult {
        let is_pipelined = pipelined.is_some();
        let execution_result = match pipelined {
            Some(queued) => self.read_responses(queued).await,
            None => Box::pin(self.execute_source()).await,
        };
        let attempt_result = self.build_result(execution_result, is_pipelined);
        if !is_pipelined {
            // Reset now instead of at the next checkout, so that the idle connection holds no lock. If the reset fails,
            // the pool discards the connection.
            let _ = self.session.reset().await;
        }
        attempt_result
    }

    /// Executes the statements inside the session's open transaction, which they must not end.
    pub async fn execute_dry_run(mut self, is_transaction_left_open: bool) -> AttemptResult {
        let execution = async {
            self.reject_copy_in()?;
            self.execute_in_autocommit().await?;
            reject_open_transaction(is_transaction_left_open)
        };
        let execution_result = execution.await;
        let attempt_result = self.build_result(execution_result, false);
        self.finish_attempt(attempt_result).await
    }

    fn build_result(&self, execution_result: Result<(), StatementError>, is_pipelined: bool) -> AttemptResult {
        let Err(statement_error) = execution_result else {
            return AttemptResult::new(if self.has_commit_marker { Outcome::Committed } else { Outcome::Succeeded });
        };
        if let Some(attempt_result) = statement_error.classify_external(self.dataset_query, self.exactly_once) {
            return attempt_result;
        }
        match statement_error {
            // The statement that precedes a pipelined run raised an error, so the run did not start.
            StatementError { error: Error::Server { .. }, origin: Some(QueuedStatement::Internal) } if is_pipelined => {
                AttemptResult::new(Outcome::Returned)
            }
            StatementError {
                error: ref error @ Error::Server { position, .. },
                origin: Some(QueuedStatement::User(index)),
            } => {
                let hint = get_error_hint(error, self.get_sql(index));
                let error = dataset::strip_wrapper_context(error.to_string());
                AttemptResult::with_error(
                    Outcome::Failed,
                    format!("{}: {error}{hint}", self.format_source_location(index, position)),
                )
            }
            statement_error => classify_error(&statement_error.error),
        }
    }

    async fn finish_attempt(mut self, mut attempt_result: AttemptResult) -> AttemptResult {
        if attempt_result.outcome.is_success() {
            if let Some(row_count) = self.truncated_row_count {
                let limit = self.max_result_bytes;
                let message = format!(
                    "the result holds only {row_count} rows, as it may have at most {limit} bytes (--max-result)"
                );
                self.logger.log(Level::Warn, message).await;
            }
            // The commit marker, if set, has stored the result already.
            (attempt_result.result, attempt_result.row_count) =
                (self.result.filter(|_| !self.has_commit_marker), self.row_count);
        }
        attempt_result.exactly_once = Some(self.exactly_once);
        self.logger.finish_attempt(attempt_result).await
    }

    async fn is_at_most_once(&self) -> Result<bool, Error> {
        let lookup = attempts::is_at_most_once(&self.resources.db, self.batch.claim.lane_id).await;
        // A failure of this query must not count as a failure of the job.
        lookup.map_err(|error| Error::Unavailable(error.to_string()))
    }

    /// Returns whether the source is known, before any statement is executed, to need more than one transaction.
    async fn needs_own_transactions(&mut self) -> Result<bool, Error> {
        let procedures = &self.source.called_procedures;
        Ok(self.statements.iter().any(|statement| statement.kind == StatementKind::NonTransactional)
            || (!procedures.is_empty()
                && self.is_at_most_once().await?
                && procedures::may_commit(self.session, procedures).await?))
    }

    async fn execute_source(&mut self) -> Result<(), StatementError> {
        if self.source.leaves_session_state {
            self.session.mark_for_discard();
        }
        self.split_remainder(0)?;
        if !self.needs_own_transactions().await? {
            let Err(mut statement_error) = self.execute_in_transaction().await else { return Ok(()) };
            let has_only_writes = self.statements.iter().all(|statement| statement.kind == StatementKind::Write);
            let Some(QueuedStatement::User(index)) = statement_error.origin else { return Err(statement_error) };
            if has_only_writes || !statement_error.needs_own_transaction(self.get_sql(index)) {
                return Err(statement_error);
            }
            self.session.reset().await?;
            if self.is_at_most_once().await? {
                if let Error::Server { message, .. } = &mut statement_error.error {
                    *message = format!("{message}\n{AT_MOST_ONCE_HINT}");
                }
                return Err(statement_error);
            }
            self.split_remainder(0)?;
        }
        self.exactly_once = false;
        self.execute_in_autocommit().await?;
        reject_open_transaction(self.session.in_transaction())
    }

    async fn execute_in_transaction(&mut self) -> Result<(), StatementError> {
        self.queue_internal_statement(QueuedStatement::Internal, "begin", &[])?;
        let (mut is_context_set, mut index) = (false, 0);
        while index < self.statements.len() {
            self.verify_boundary(index).await?;
            let kind = self.statements[index].kind;
            if kind == StatementKind::NonTransactional {
                // This kind appears here only after `verify_boundary` has split the source again.
                let message = "this statement cannot run inside the job's transaction".to_owned();
                let error = Error::Server { code: ACTIVE_SQL_TRANSACTION.into(), message, position: None };
                return Err(StatementError { error, origin: Some(QueuedStatement::User(index)) });
            }
            // Set the run context as late as possible, since any query fixes the transaction's isolation level and
            // snapshot.
            if !is_context_set && !matches!(kind, StatementKind::Setting | StatementKind::Reset) {
                self.set_run_context()?;
                is_context_set = true;
            }
            is_context_set &= kind != StatementKind::Reset;
            self.describe_and_queue_statement(index).await?;
            index += 1;
        }
        // The commit marker stores the result, so the result must be read first. Without a result, one round trip
        // suffices.
        let has_result = self.dataset_query.is_none()
            && self.statements.last().is_some_and(|statement| statement.kind != StatementKind::Write);
        if has_result {
            self.sync_and_read_responses().await?;
        }
        if self.exactly_once {
            if self.statements.iter().any(|statement| statement.kind != StatementKind::Write) {
                self.queue_internal_statement(QueuedStatement::Internal, "set local role none", &[])?;
            }
            self.queue_commit_marker()?;
        }
        // The commit marker and COMMIT are sent together, so a suspended node never holds the lock on the run's row.
        self.queue_internal_statement(QueuedStatement::Commit, "commit", &[])?;
        self.session.push_reset()?;
        self.sync_and_read_responses().await
    }

    /// Executes each statement in its own transaction unless the source begins one, as psql does.
    async fn execute_in_autocommit(&mut self) -> Result<(), StatementError> {
        let (mut is_context_set, mut index) = (false, 0);
        while index < self.statements.len() {
            self.verify_boundary(index).await?;
            if !is_context_set {
                self.set_run_context()?;
                self.sync_and_read_responses().await?;
            }
            self.describe_and_queue_statement(index).await?;
            self.sync_and_read_responses().await?;
            let may_clear_context =
                matches!(self.statements[index].kind, StatementKind::Reset | StatementKind::NonTransactional);
            is_context_set = !may_clear_context || self.session.in_transaction();
            index += 1;
        }
        Ok(())
    }

    /// Returns `name:line:column` of the statement at `index`, or of the character at the server's error `position`.
    fn format_source_location(&self, index: usize, position: Option<usize>) -> String {
        let (text, range) = (&self.source.source.text, self.statements[index].range.clone());
        let error_character = text[range.clone()].char_indices().nth(position.unwrap_or(1).saturating_sub(1));
        let preceding_text = &text[..error_character.map_or(range.end, |(offset, _)| range.start + offset)];
        format!("{}:{}", self.source.get_name(), format_source_location(preceding_text))
    }
}
