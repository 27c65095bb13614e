//! The state of a SQL attempt, and its protocol exchange: queueing statements and reading their responses.

use std::borrow::Cow;

use crate::domain::attempt::ClaimedRun;
use crate::domain::sql_statement::{Statement, StatementKind};
use crate::executor::batch::Batch;
use crate::executor::logger::AttemptLogger;
use crate::executor::resources::ExecutorResources;
use crate::executor::results::DescribedStatement;
use crate::executor::rows::{NumericFormat, RowEncoder};
use crate::executor::source_cache::ParsedSource;
use crate::executor::sql::dataset;
use crate::executor::sql::statement_error::{QueuedStatement, StatementError};
use crate::postgres::Error;
use crate::postgres::protocol::{JobConnection, Reply};

/// The maximum number of the last statement's rows that the result contains.
const MAX_RESULT_ROWS: usize = 100;

const SET_RUN_CONTEXT_SQL: &str =
    "select pg_catalog.set_config('pgjobd.run', $1, false), pg_catalog.set_config('pgjobd.params', $2, false) is null";
const SET_COMMIT_MARKER_SQL: &str = "select pgjobd._set_commit_marker($1, $2, $3, $4)";

pub struct SqlAttempt<'a> {
    pub(super) resources: &'a ExecutorResources,
    pub source: &'a ParsedSource,
    /// The statements of `source` as this session delimits them.
    pub(super) statements: Cow<'a, [Statement]>,
    pub run: &'a ClaimedRun,
    pub(super) batch: &'a Batch,
    pub session: &'a mut JobConnection,
    pub(super) logger: AttemptLogger<'a>,
    pub(super) max_result_bytes: usize,
    /// Whether the job's effects and the commit marker share one transaction, which requires the daemon's own database.
    pub(super) exactly_once: bool,
    pub queued: Vec<QueuedStatement>,
    /// Whether the last queued message is a Describe, whose response is stored in `columns`.
    is_describing: bool,
    columns: Option<Vec<(String, u32)>>,
    /// The encoder for the last statement's rows, and whether it accepts more rows.
    rows: Option<(RowEncoder, bool)>,
    pub(super) result: Option<String>,
    pub(super) row_count: Option<i64>,
    /// The result's row count, if the next row exceeded `max_result_bytes`.
    pub(super) truncated_row_count: Option<usize>,
    pub(super) has_commit_marker: bool,
    /// For a dataset, the index of the statement whose rows are stored.
    pub(super) dataset_query: Option<usize>,
}

/// Makes a new connection's backend load the commit marker's function and plans, which takes far longer than a short
/// run.
pub async fn prewarm_connection(session: &mut JobConnection) -> Result<(), Error> {
    session.push_statement(SET_COMMIT_MARKER_SQL, &[None; 4])?;
    session.finish_segment().await?;
    session.reset().await
}

impl<'a> SqlAttempt<'a> {
    pub fn new(
        resources: &'a ExecutorResources,
        batch: &'a Batch,
        source: &'a ParsedSource,
        run: &'a ClaimedRun,
        session: &'a mut JobConnection,
        is_daemon_database: bool,
    ) -> SqlAttempt<'a> {
        SqlAttempt {
            resources,
            source,
            statements: Cow::Borrowed(&source.statements),
            run,
            batch,
            session,
            logger: AttemptLogger::new(resources, batch, run.id),
            max_result_bytes: resources.limits.process.result_bytes as usize,
            exactly_once: is_daemon_database,
            queued: Vec::new(),
            is_describing: false,
            columns: None,
            rows: None,
            result: None,
            row_count: None,
            truncated_row_count: None,
            has_commit_marker: false,
            dataset_query: None,
        }
    }

    pub(super) fn reject_copy_in(&self) -> Result<(), StatementError> {
        if let Some(index) = self.statements.iter().position(|statement| statement.kind == StatementKind::CopyIn) {
            let error = Error::invalid_parameter(
                "COPY FROM STDIN has no data to read in a job; use INSERT, or COPY from a file",
            );
            return Err(StatementError { error, origin: Some(QueuedStatement::User(index)) });
        }
        Ok(())
    }

    pub(super) fn get_sql(&self, index: usize) -> &'a str {
        &self.source.source.text[self.statements[index].range.clone()]
    }

    pub(super) fn set_run_context(&mut self) -> Result<(), Error> {
        let run = self.run;
        self.queue_internal_statement(
            QueuedStatement::Internal,
            SET_RUN_CONTEXT_SQL,
            &[Some(&run.id.to_string()), run.params.as_deref()],
        )
    }

    pub fn queue_commit_marker(&mut self) -> Result<(), Error> {
        let (run_id, fence) = (self.run.id.to_string(), self.batch.claim.fence.to_string());
        let (result, row_count) = (self.result.clone(), self.row_count.map(|row_count| row_count.to_string()));
        self.queue_internal_statement(
            QueuedStatement::CommitMarker,
            SET_COMMIT_MARKER_SQL,
            &[Some(&run_id), Some(&fence), result.as_deref(), row_count.as_deref()],
        )
    }

    pub(super) fn queue_internal_statement(
        &mut self,
        origin: QueuedStatement,
        sql: &str,
        args: &[Option<&str>],
    ) -> Result<(), Error> {
        self.queued.push(origin);
        self.session.push_statement(sql, args)
    }

    /// Queues the user's statement at `index`. If its rows become the result, it is described first.
    pub(super) async fn describe_and_queue_statement(&mut self, index: usize) -> Result<(), StatementError> {
        let is_last = index + 1 == self.statements.len();
        if !is_last || self.dataset_query.is_some() || self.statements[index].kind != StatementKind::Other {
            return Ok(self.queue_user_statement(index)?);
        }
        let (sql, origin) = (self.get_sql(index), QueuedStatement::User(index));
        let mut queued_statements = std::mem::take(&mut self.queued);
        let is_first_in_unit = queued_statements.iter().all(|origin| *origin == QueuedStatement::Internal);
        queued_statements.push(origin);
        self.session.push_describe(sql)?;
        self.session.flush();
        self.is_describing = true;
        let describe_result = self.read_responses(queued_statements).await;
        self.is_describing = false;
        describe_result?;

        let statement = DescribedStatement { sql, columns: self.columns.take(), is_first_in_unit };
        self.rows = statement.push(self.session, &[], NumericFormat::Number).await?.map(|rows| (rows, true));
        self.queued.push(origin);
        Ok(())
    }

    pub fn queue_user_statement(&mut self, index: usize) -> Result<(), Error> {
        self.queued.push(QueuedStatement::User(index));
        let sql = self.get_sql(index);
        if self.dataset_query != Some(index) {
            return self.session.push_statement(sql, &[]);
        }
        // Describe the query on its own, so that a syntax error is reported at its position in the source.
        self.session.push_describe(sql)?;
        let (run_id, fence) = (self.run.id.to_string(), self.batch.claim.fence.to_string());
        let is_autocommit = (!self.exactly_once).to_string();
        self.session
            .push_statement(dataset::STORE_ROWS_SQL, &[Some(&run_id), Some(&fence), Some(sql), Some(&is_autocommit)])
    }

    /// Sends the queued statements with a Sync message, and reads their responses.
    pub(super) async fn sync_and_read_responses(&mut self) -> Result<(), StatementError> {
        self.session.sync();
        let queued_statements = std::mem::take(&mut self.queued);
        self.read_responses(queued_statements).await
    }

    /// Reads the responses to `queued`, up to ReadyForQuery or to a trailing Describe. Rows beyond `MAX_RESULT_ROWS`
    /// are counted by the server and discarded.
    pub(super) async fn read_responses(
        &mut self,
        queued_statements: Vec<QueuedStatement>,
    ) -> Result<(), StatementError> {
        self.session.set_max_row_bytes(self.max_result_bytes);
        let mut queued_statements = queued_statements.into_iter();
        let mut origin = queued_statements.next();
        let mut rows = self.rows.take();
        let mut read_result = Ok(());
        loop {
            let reply = match self.session.read_reply().await {
                Ok(reply) => reply,
                // The transaction has committed, and only the outcome of the session reset is unknown.
                Err(_) if origin.is_none() && read_result.is_ok() => return Ok(()),
                Err(error) => return read_result.and(Err(error.into())),
            };
            match (reply, origin) {
                (Reply::Ready, _) => return read_result,
                (reply, None) => self.session.handle_reset_reply(&reply),
                (Reply::Notice(notice), _) => self.logger.log_notice(&notice).await,
                (Reply::Failed(error), _) => read_result = Err(StatementError { error, origin }),
                (Reply::Columns(columns), _) if self.is_describing => {
                    self.columns = columns;
                    return read_result;
                }
                (Reply::Row(row), Some(QueuedStatement::CommitMarker)) => {
                    self.has_commit_marker = row.iter_text().next() == Some(Some("t"))
                }
                (Reply::Row(row), _) => {
                    if let Some((rows, accepts_rows @ true)) = &mut rows {
                        *accepts_rows = rows.push(row.iter_bytes(), self.max_result_bytes)
                            && rows.get_row_count() < MAX_RESULT_ROWS;
                    }
                }
                (Reply::OversizedRow, _) => rows.iter_mut().for_each(|(_, accepts_rows)| *accepts_rows = false),
                (Reply::Complete(count), Some(completed)) => {
                    if let (QueuedStatement::User(_), None) = (completed, self.dataset_query) {
                        self.truncated_row_count = match &rows {
                            Some((rows, false)) if rows.get_row_count() < MAX_RESULT_ROWS => Some(rows.get_row_count()),
                            _ => None,
                        };
                        (self.result, self.row_count) = (rows.take().map(|(rows, _)| rows.finish()), count);
                    }
                    origin = queued_statements.next();
                }
                _ => {}
            }
        }
    }
}
