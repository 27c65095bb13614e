//! `RunBackend`: the script calls whose effect differs between a queued run and a dry run.

use super::context::AttemptContext;
use super::database::QueryOutput;
use super::error::CallFailure;
use crate::domain::ids::RunId;
use crate::script_runtime::protocol::{self, Arg, Call, Json};

pub(super) type CallResult<T> = Result<T, CallFailure>;

/// Each method after `get_unsafe_method_error` implements the script API that its comment names.
pub(super) trait RunBackend {
    /// Runs before every call, and returns the call to dispatch.
    async fn prepare_call(&mut self, context: &mut AttemptContext<'_>, call: Call) -> CallResult<Call>;

    /// Returns the error for a `fetch` other than GET or HEAD, if those are not allowed.
    fn get_unsafe_method_error(&self) -> Option<&'static str>;

    /// `db.query` with `returns_rows`, and otherwise `db.execute`.
    async fn execute_sql(
        &mut self,
        context: &mut AttemptContext<'_>,
        sql: &str,
        args: &[Arg],
        returns_rows: bool,
    ) -> CallResult<QueryOutput>;

    /// The start of `db.transaction`.
    async fn begin_transaction(&mut self, context: &mut AttemptContext<'_>) -> CallResult<()>;

    /// The end of `db.transaction`: commits the innermost transaction if `commit`, and otherwise rolls it back.
    async fn end_transaction(&mut self, context: &mut AttemptContext<'_>, commit: bool) -> CallResult<()>;

    /// `require`.
    async fn load_module(&mut self, context: &mut AttemptContext<'_>, name: String) -> CallResult<protocol::Source>;

    /// `job.submit`. Returns the new run's id.
    async fn submit_run(
        &mut self,
        context: &mut AttemptContext<'_>,
        job: &str,
        params: &str,
        options: &str,
    ) -> CallResult<Json>;

    /// The checks before `job.wait`.
    async fn prepare_wait(&mut self, context: &mut AttemptContext<'_>, run_id: RunId) -> CallResult<()>;

    /// `job.save`.
    async fn save_checkpoint(&mut self, context: &mut AttemptContext<'_>, state: Json) -> CallResult<()>;

    /// `job.emit`. `rows` is a JSON array.
    async fn emit_rows(&mut self, context: &mut AttemptContext<'_>, rows: &str) -> CallResult<()>;

    /// `job.audit`.
    async fn write_audit_entry(
        &mut self,
        context: &mut AttemptContext<'_>,
        message: String,
        data: Option<Json>,
    ) -> CallResult<()>;

    /// `job.map` over values. `items` is a JSON array.
    async fn append_map_items(&mut self, context: &mut AttemptContext<'_>, items: &str) -> CallResult<()>;

    /// `job.map` over the rows of a query.
    async fn append_map_query(&mut self, context: &mut AttemptContext<'_>, sql: &str, args: Vec<Arg>)
    -> CallResult<()>;

    /// The `results` of a reduce function. Returns the page that starts at `first_index`.
    async fn read_child_results(&mut self, context: &mut AttemptContext<'_>, first_index: i64) -> CallResult<Json>;

    /// `job.source`.
    async fn read_source_chunk(
        &mut self,
        context: &mut AttemptContext<'_>,
        name: &str,
        chunk_number: i32,
    ) -> CallResult<Json>;

    /// `job.upstream`.
    async fn read_upstream_result(&mut self, context: &mut AttemptContext<'_>, name: &str) -> CallResult<Json>;
}
