//! A script's connection: acquired at the script's first use of `db`, and reset when the run ends.
//!
//! A run of an ES module instead holds a connection only during a statement or a transaction.

use std::time::Duration;

use tokio::sync::OwnedSemaphorePermit;
use tokio_postgres::types::Type;

use super::module_pool::ConnectionLimit;
use crate::domain::attempt::ClaimedRun;
use crate::domain::ids::RunId;
use crate::domain::sql_statement::session_state::may_leave_session_state;
use crate::domain::sql_statement::{Statement, StatementKind, split_statements_from};
use crate::executor::batch::Batch;
use crate::executor::logger::AttemptLogger;
use crate::executor::resources::ExecutorResources;
use crate::executor::results::DescribedStatement;
use crate::executor::rows::{NumericFormat, RowEncoder, deduplicate_names};
use crate::executor::source_cache::{get_string_syntax, starts_with_any};
use crate::postgres::Error;
use crate::postgres::pool::job_connections::PooledJobConnection;
use crate::postgres::protocol::{JobConnection, Reply};
use crate::script_runtime::protocol::Arg;
use crate::store::attempts;

/// The maximum size of one `db.query` result, which the daemon buffers in memory.
const MAX_QUERY_RESULT_BYTES: usize = 32 << 20;
const MAX_ARG_COUNT: usize = 32_000;
const RESET_TIMEOUT: Duration = Duration::from_secs(10);

/// This statement also runs after the script's own RESET, which restores the role's `idle_session_timeout`.
const SET_RUN_CONTEXT_SQL: &str =
    "select pg_catalog.set_config('pgjobd.run', $1, false), pg_catalog.set_config('idle_session_timeout', '0', false)";
const SAVE_CHECKPOINT_SQL: &str = "select pgjobd._save_checkpoint($1, $2, $3, $4)";
const SUBMIT_SQL: &str = "
    select pgjobd.submit($1, $2, o.run_at, o.key, o.priority, o.description, o.version, o.entry, o.run_as)
    from pg_catalog.jsonb_to_record($3) o (
        run_at timestamptz, key text, priority integer, description text, version text, entry text, run_as text)";

/// The output of a script's last SQL statement.
pub(super) struct QueryOutput {
    /// A JSON array, which is empty unless rows were requested.
    pub rows: String,
    pub row_count: i64,
}

impl Default for QueryOutput {
    fn default() -> QueryOutput {
        QueryOutput { rows: "[]".into(), row_count: 0 }
    }
}

/// An open `db.transaction`.
#[derive(Default)]
struct OpenTransaction {
    /// The checkpoint is written with the COMMIT, so that the run's row is never locked while the script runs.
    checkpoint: Option<String>,
    /// The number of the first output chunk that a rollback deletes.
    first_chunk: Option<i32>,
}

pub(super) struct ScriptConnection<'a> {
    resources: &'a ExecutorResources,
    batch: &'a Batch,
    run: &'a ClaimedRun,
    session: Option<PooledJobConnection>,
    /// Set for a run of an ES module.
    connection_limit: Option<ConnectionLimit>,
    /// The permits of `connection_limit` that `session` holds.
    permits: Vec<OwnedSemaphorePermit>,
    transactions: Vec<OpenTransaction>,
    /// The number of the last output chunk that this slice has stored, or 0.
    last_chunk: i32,
}

impl<'a> ScriptConnection<'a> {
    pub fn new(resources: &'a ExecutorResources, batch: &'a Batch, run: &'a ClaimedRun) -> ScriptConnection<'a> {
        ScriptConnection {
            resources,
            batch,
            run,
            session: None,
            connection_limit: None,
            permits: Vec::new(),
            transactions: Vec::new(),
            last_chunk: 0,
        }
    }

    /// Makes the run release its connection after each statement or transaction.
    pub fn share_between_statements(&mut self, connection_limit: ConnectionLimit) {
        self.connection_limit = Some(connection_limit);
    }

    pub async fn release_if_shared(&mut self) {
        if self.connection_limit.is_some() && !self.in_transaction() {
            self.release().await;
        }
    }

    pub fn in_transaction(&self) -> bool {
        !self.transactions.is_empty() || self.session.as_ref().is_some_and(|session| session.in_transaction())
    }

    pub fn is_daemon_database(&self) -> bool {
        self.resources.get_login(self.batch, &self.run.role).database.is_none()
    }

    /// Acquires a connection if there is none yet. Fails as `ExecutorResources::acquire_connection` does.
    pub async fn connect(&mut self, changes_temp_buffers: bool) -> Result<(), Error> {
        if self.session.is_none() {
            let mut permits = Vec::new();
            for semaphore in self
                .connection_limit
                .iter()
                .flat_map(|limit| [&limit.job_permits, &limit.node_permits])
                .collect::<Vec<_>>()
            {
                permits.push(semaphore.clone().acquire_owned().await.expect("the semaphore is never closed"));
            }
            let login = self.resources.get_login(self.batch, &self.run.role);
            let session = self.resources.acquire_connection(self.batch, &login, changes_temp_buffers).await?;
            self.permits = permits;
            queue_session_setup(self.session.insert(session), self.run.id)?;
        }
        Ok(())
    }

    async fn get_session(&mut self) -> Result<&mut JobConnection, Error> {
        self.connect(false).await?;
        Ok(self.session.as_mut().expect("`connect` sets `session`"))
    }

    pub async fn release(&mut self) {
        let Some(mut session) = self.session.take() else { return };
        let _permits = std::mem::take(&mut self.permits);
        let is_reset = !session.is_busy() && tokio::time::timeout(RESET_TIMEOUT, session.reset()).await.is_ok();
        if !is_reset {
            session.abort().await;
        }
    }

    /// Splits `sql` with the session's string syntax. Marks the connection for discard if `sql` may leave session state.
    pub async fn split_statements(&mut self, sql: &str) -> Result<Vec<Statement>, Error> {
        let session = self.get_session().await?;
        let syntax = get_string_syntax(session);
        let statements = split_statements_from(sql, 0, syntax);
        if sql.contains('\0') || statements.iter().any(|statement| statement.kind == StatementKind::CopyIn) {
            return Err(Error::invalid_parameter("a script's SQL can contain neither U+0000 nor COPY FROM STDIN"));
        } else if may_leave_session_state(sql, syntax) {
            session.mark_for_discard();
        }
        Ok(statements)
    }

    /// Executes `sql`, and returns the last statement's row count and, with `returns_rows`, its rows.
    pub async fn execute_sql(
        &mut self,
        sql: &str,
        args: &[Arg],
        returns_rows: bool,
        logger: &mut AttemptLogger<'_>,
    ) -> Result<QueryOutput, Error> {
        let statements = self.split_statements(sql).await?;
        if statements.len() > 1 && !args.is_empty() {
            return Err(Error::invalid_parameter("SQL with arguments must be a single statement"));
        }
        let get_sql = |statement: &Statement| &sql[statement.range.clone()];
        let (run_id, session) = (self.run.id, self.get_session().await?);
        let args = encode_args(session, sql, args).await?;
        let described_sql =
            statements.last().filter(|last| returns_rows && last.kind == StatementKind::Other).map(get_sql);
        for statement in &statements[..statements.len() - usize::from(described_sql.is_some())] {
            session.push_statement(get_sql(statement), &args)?;
        }
        let mut rows = None;
        if let Some(sql) = described_sql {
            let columns = describe_in_segment(session, sql, logger).await?;
            let statement = DescribedStatement { sql, columns, is_first_in_unit: statements.len() == 1 };
            rows = statement.push(session, &args, NumericFormat::String).await?;
        }
        let output = read_query_output(session, rows, logger).await?;
        if statements.iter().any(|statement| starts_with_any(get_sql(statement), &["reset", "discard"])) {
            set_run_context(session, run_id)?;
            session.finish_segment().await?;
        }
        Ok(output)
    }

    pub async fn begin(&mut self) -> Result<(), Error> {
        let is_nested = !self.transactions.is_empty();
        let session = self.get_session().await?;
        if is_nested {
            session.query_last_row("savepoint pgjobd", &[]).await?;
        } else {
            session.queue_setup_statements(|session| session.push_statement("begin", &[]))?;
        }
        self.transactions.push(OpenTransaction::default());
        Ok(())
    }

    /// Commits the innermost transaction, which ends even if the commit fails.
    pub async fn commit(&mut self) -> Result<(), Error> {
        let state = self.transactions.last_mut().and_then(|transaction| transaction.checkpoint.take());
        let chunk = self.last_chunk.to_string();
        let (is_nested, is_daemon_database, [run_id, fence]) =
            (self.transactions.len() > 1, self.is_daemon_database(), self.format_run_id_and_fence());
        let session = self.get_session().await?;
        match &state {
            _ if is_nested => session.push_statement("release savepoint pgjobd", &[])?,
            Some(state) if is_daemon_database => session
                .push_statement(SAVE_CHECKPOINT_SQL, &[Some(&run_id), Some(&fence), Some(state), Some(&chunk)])?,
            // COMMIT alone would roll a failed transaction back and report no error.
            _ => session.push_statement("select", &[])?,
        }
        if !is_nested {
            session.push_statement("commit", &[])?;
        }
        if let Err(error) = session.finish_segment().await {
            self.rollback().await?;
            let has_checkpoint = state.is_some() && is_daemon_database && !is_nested;
            return Err(if has_checkpoint && error.is_serialization_failure() {
                convert_to_interruption(&error)
            } else {
                error
            });
        }
        self.transactions.pop();
        match state {
            Some(state) if is_nested || !is_daemon_database => self.save_checkpoint(state).await,
            _ => Ok(()),
        }
    }

    pub async fn rollback(&mut self) -> Result<(), Error> {
        let first_chunk = self.transactions.pop().and_then(|transaction| transaction.first_chunk);
        let statements: &[&str] = if self.transactions.is_empty() {
            &["rollback"]
        } else {
            &["rollback to savepoint pgjobd", "release savepoint pgjobd"]
        };
        match &mut self.session {
            Some(session) if !session.is_busy() => {
                statements.iter().try_for_each(|sql| session.push_statement(sql, &[]))?;
                session.finish_segment().await?;
            }
            // The connection is lost, perhaps after a commit. The next attempt keeps the output that the checkpoint covers.
            _ => return Ok(()),
        }
        if let Some(chunk) = first_chunk {
            attempts::delete_output_from_chunk(&self.resources.db, self.run.id, self.batch.claim.fence, chunk).await?;
            self.last_chunk = chunk - 1;
        }
        Ok(())
    }

    pub async fn emit_rows(&mut self, rows: &str) -> Result<(), Error> {
        self.last_chunk =
            attempts::append_chunk(&self.resources.db, self.run.id, self.batch.claim.fence, "row", rows).await?;
        for transaction in &mut self.transactions {
            transaction.first_chunk.get_or_insert(self.last_chunk);
        }
        Ok(())
    }

    pub async fn save_checkpoint(&mut self, state: String) -> Result<(), Error> {
        if let Some(transaction) = self.transactions.last_mut() {
            transaction.checkpoint = Some(state);
            return Ok(());
        } else if self.in_transaction() {
            return Err(Error::invalid_parameter("job.save can join only a transaction that db.transaction began"));
        }
        attempts::save_checkpoint(&self.resources.db, self.run.id, self.batch.claim.fence, &state, self.last_chunk)
            .await
    }

    /// Submits a run of `job`, within the script's transaction unless the script uses another database.
    pub async fn submit_run(&mut self, job: &str, params: &str, options: &str) -> Result<String, Error> {
        let args = [Some(job), Some(params), Some(options)];
        let row = if self.is_daemon_database() {
            self.get_session().await?.query_last_row(SUBMIT_SQL, &args).await?
        } else {
            // This connection bypasses the pool, where waiting for a second connection while holding one could deadlock.
            let mut session = JobConnection::open(&self.resources.job_pool.connector, &self.run.role, None).await?;
            set_run_context(&mut session, self.run.id)?;
            session.query_last_row(SUBMIT_SQL, &args).await?
        };
        Ok(row.into_iter().flatten().collect())
    }

    /// Returns the one query in `sql`, and the names of its columns.
    pub async fn describe_map_query<'s>(&mut self, sql: &'s str) -> Result<(&'s str, Vec<String>), Error> {
        let statements = self.split_statements(sql).await?;
        let ([query], true) = (statements.as_slice(), self.is_daemon_database()) else {
            return Err(Error::invalid_parameter(
                "job.map({sql}) takes one query, in a job that runs in the daemon's own database",
            ));
        };
        let query = &sql[query.range.clone()];
        Ok((query, self.get_session().await?.describe(query).await?.column_names))
    }

    /// Stores the query's rows as the items of a map, entirely on the server.
    pub async fn append_map_query(&mut self, sql: &str, args: &[Arg]) -> Result<(), Error> {
        let ((query, names), [run_id, fence]) = (self.describe_map_query(sql).await?, self.format_run_id_and_fence());
        let unique_names = deduplicate_names(&names.iter().map(String::as_str).collect::<Vec<_>>());
        let unique_names = (unique_names != names).then(|| format_text_array(&unique_names));
        let session = self.get_session().await?;
        let mut args = encode_args(session, query, args).await?;
        let append_sql = format!(
            "with items as ({query}\n)
             select pgjobd._append_chunk(${}, ${}, 'item', chunk) from (
                 select pg_catalog.jsonb_agg(item order by n) as chunk
                 from (select pgjobd._convert_row(items.*, ${}) as item, pg_catalog.row_number() over () as n from items) numbered
                 group by n / 1000 order by n / 1000
             ) chunks",
            args.len() + 1,
            args.len() + 2,
            args.len() + 3,
        );
        args.extend([Some(run_id.as_str()), Some(fence.as_str()), unique_names.as_deref()]);
        match session.query_last_row(&append_sql, &args).await {
            Err(error) if error.is_dependency_cycle() => Err(convert_to_interruption(&error)),
            result => result.map(drop),
        }
    }

    fn format_run_id_and_fence(&self) -> [String; 2] {
        [self.run.id.to_string(), self.batch.claim.fence.to_string()]
    }
}

/// Formats `elements` as the literal of a `text[]`.
pub(super) fn format_text_array(elements: &[String]) -> String {
    let quoted = elements.iter().map(|element| format!("\"{}\"", element.replace('\\', r"\\").replace('"', "\\\"")));
    format!("{{{}}}", quoted.collect::<Vec<_>>().join(","))
}

/// Turns a serialization failure that pgjobd's write in the script's transaction may have caused into an interruption.
fn convert_to_interruption(error: &Error) -> Error {
    let message = format!("the script's transaction was rolled back: {error}");
    Error::Server { code: attempts::INTERRUPTED.into(), message, position: None }
}

fn set_run_context(session: &mut JobConnection, run_id: RunId) -> Result<(), Error> {
    session.push_statement(SET_RUN_CONTEXT_SQL, &[Some(&run_id.to_string())])
}

/// Queues the run context before the run's first statement, in its own transaction, so that the statement's failure
/// cannot roll the context back.
fn queue_session_setup(session: &mut JobConnection, run_id: RunId) -> Result<(), Error> {
    session.queue_setup_statements(|session| {
        session.push_statement("begin", &[])?;
        set_run_context(session, run_id)?;
        session.push_statement("commit", &[])
    })
}

/// Executes the queued statements, and returns the columns of `sql`. The pipeline segment stays open unless a statement fails.
async fn describe_in_segment(
    session: &mut JobConnection,
    sql: &str,
    logger: &mut AttemptLogger<'_>,
) -> Result<Option<Vec<(String, u32)>>, Error> {
    session.push_describe(sql)?;
    session.flush();
    let mut result = Ok(None);
    loop {
        match session.read_reply().await? {
            Reply::Columns(columns) => return Ok(columns),
            Reply::Notice(notice) => logger.log_notice(&notice).await,
            Reply::Failed(error) => result = Err(error),
            Reply::Ready => return result,
            _ => {}
        }
    }
}

/// Ends the pipeline segment. Returns what `rows` has collected, as JSON, and the last statement's row count.
async fn read_query_output(
    session: &mut JobConnection,
    mut rows: Option<RowEncoder>,
    logger: &mut AttemptLogger<'_>,
) -> Result<QueryOutput, Error> {
    session.sync();
    let (mut output, mut is_within_limit) = (Ok(QueryOutput::default()), true);
    loop {
        match session.read_reply().await? {
            Reply::Row(row) if is_within_limit => {
                is_within_limit = rows.as_mut().is_none_or(|rows| rows.push(row.iter_bytes(), MAX_QUERY_RESULT_BYTES))
            }
            Reply::OversizedRow => is_within_limit &= rows.is_none(),
            Reply::Complete(row_count) => {
                let rows = rows.take().map_or("[]".into(), RowEncoder::finish);
                output = Ok(QueryOutput { rows, row_count: row_count.unwrap_or(0) });
            }
            Reply::Notice(notice) => logger.log_notice(&notice).await,
            Reply::Failed(error) => output = Err(error),
            Reply::Ready if is_within_limit => return output,
            Reply::Ready => {
                return Err(Error::invalid_parameter(
                    "db.query may return at most 32 MB; read the rows in pages, or use job.map",
                ));
            }
            _ => {}
        }
        if !is_within_limit && rows.take().is_some() {
            session.cancel_statement().await;
        }
    }
}

/// Returns `args` in text format. Only an array argument requires describing `sql` for its parameter types.
async fn encode_args<'a>(
    session: &mut JobConnection,
    sql: &str,
    args: &'a [Arg],
) -> Result<Vec<Option<&'a str>>, Error> {
    if args.len() > MAX_ARG_COUNT {
        return Err(Error::invalid_parameter("a statement can have at most 32,000 arguments; pass an array"));
    }
    let has_array = args.iter().any(|arg| matches!(arg, Arg::Array { .. }));
    let types = if has_array { session.describe(sql).await?.parameter_types } else { Vec::new() };
    let is_json =
        |index: usize| types.get(index).is_some_and(|oid| [Type::JSON.oid(), Type::JSONB.oid()].contains(oid));
    let encode_arg = |(index, arg): (usize, &'a Arg)| match arg {
        Arg::Null => None,
        Arg::Text(text) => Some(text.as_str()),
        Arg::Array { json, .. } if is_json(index) => Some(json.as_str()),
        Arg::Array { literal, .. } => Some(literal.as_str()),
    };
    Ok(args.iter().enumerate().map(encode_arg).collect())
}
