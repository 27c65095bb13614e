//! The `RunBackend` of a dry run: SQL executes in savepoints, map state stays in memory, and other writes are logged.
//!
//! The connection's outermost transaction is never committed, so every transaction of the script is a savepoint.

use indexmap::IndexSet;
use serde_json::value::RawValue;

use super::backend::{CallResult, RunBackend};
use super::context::AttemptContext;
use super::database::{QueryOutput, format_text_array};
use super::error::CallFailure;
use crate::domain::ids::RunId;
use crate::executor::rows::deduplicate_names;
use crate::executor::transaction_control::{DRY_RUN_SETUP_SQL, TWO_PHASE_ERROR, TransactionControl};
use crate::modules::url::is_typescript_path;
use crate::postgres::Error;
use crate::script_runtime::limits::format_size;
use crate::script_runtime::protocol::{self, Arg, Call, Json, Level};

const RESULTS_PER_PAGE: usize = 1_000;
const ITEMS_PER_SIZE_CHECK: usize = 100;
/// The default of `--max-params`, which applies if there is no database, or the role cannot use its pgjobd schema.
const DEFAULT_MAX_ITEM_BYTES: usize = 1 << 20;
const NO_PIPELINE_ERROR: &str = "a file has neither sources nor upstream jobs; deploy it and submit the job";

const SELECT_MODULE_SQL: &str = "
    select pg_catalog.json_build_array(text, (pg_catalog.to_json(t) ->> 'language' = 'typescript') is true) as item
    from pgjobd.text_version t
    where (name, owner, type) = ($1, pgjobd._default_owner(current_user), 'script') and current";
const FIND_SIZE_CHECK_SQL: &str = "
    select from pg_catalog.pg_proc p join pg_catalog.pg_namespace s on s.oid = p.pronamespace
    where nspname = 'pgjobd' and proname = '_check_size'
      and pg_catalog.has_schema_privilege(s.oid, 'usage') and pg_catalog.has_function_privilege(p.oid, 'execute')";
/// The check that `_start_map` applies. `$1` is an array of items, and `$2` the index of its first item.
const CHECK_ITEM_SIZES_SQL: &str = "
    select pgjobd._check_size('item ' || ($2::bigint + number - 1), pg_catalog.octet_length(item::text), 'params')
    from pg_catalog.jsonb_array_elements($1::jsonb) with ordinality items (item, number)";

/// Reads a file by its path relative to the tried file's directory. Returns `None` if there is no such file.
pub type LocalModuleLoader<'a> = &'a dyn Fn(&str) -> Option<Result<String, String>>;

pub(super) struct DryRunBackend<'a> {
    load_local_module: LocalModuleLoader<'a>,
    sends_all_requests: bool,
    /// Whether the dry run has connected and begun its outer transaction.
    pub is_connected: bool,
    /// The number of transactions that the script has open.
    transaction_depth: usize,
    /// The process caches a module by source id, so each name gets a distinct id from its index in this list.
    module_names: IndexSet<String>,
    /// The items that the current run has passed to `job.map`.
    pub map_items: Vec<Box<RawValue>>,
    /// The results of the current run's children, in item order.
    pub child_results: Vec<Json>,
}

impl<'a> DryRunBackend<'a> {
    pub fn new(load_local_module: LocalModuleLoader<'a>, sends_all_requests: bool) -> DryRunBackend<'a> {
        DryRunBackend {
            load_local_module,
            sends_all_requests,
            is_connected: false,
            transaction_depth: 0,
            module_names: IndexSet::new(),
            map_items: Vec::new(),
            child_results: Vec::new(),
        }
    }

    /// Begins the outer transaction at the script's first use of the database.
    async fn connect(&mut self, context: &mut AttemptContext<'_>) -> Result<(), Error> {
        if !self.is_connected {
            // The script's connection would record a failed login in the database, which a dry run must not change.
            let AttemptContext { resources, batch, run, .. } = *context;
            drop(
                resources.job_pool.acquire_connection(&resources.get_login(batch, &run.role), batch.claimed_at).await?,
            );
            context.connection.begin().await?;
            for sql in DRY_RUN_SETUP_SQL {
                context.connection.execute_sql(sql, &[], false, &mut context.logger).await?;
            }
            self.is_connected = true;
        }
        Ok(())
    }

    /// Returns the first of the files `file_names` that exists, or else the first of the resources `resource_names`.
    pub async fn find_source(
        &mut self,
        context: &mut AttemptContext<'_>,
        file_names: &[String],
        resource_names: &[String],
    ) -> CallResult<Option<(String, protocol::Source)>> {
        let file = file_names.iter().find_map(|name| Some((name, (self.load_local_module)(name)?)));
        let mut found = match file {
            Some((name, text)) => Some((name, text.map_err(CallFailure::from_message)?, is_typescript_path(name))),
            None => None,
        };
        for name in resource_names {
            if found.is_none() {
                let rows =
                    self.execute_in_savepoint(context, SELECT_MODULE_SQL, &[Arg::Text(name.clone())], true).await?;
                found = parse_item_column(&rows.rows).next().map(|(text, is_typescript)| (name, text, is_typescript));
            }
        }
        let Some((name, text, is_typescript)) = found else { return Ok(None) };
        let id = context.parsed.source.id + 1 + self.module_names.insert_full(name.clone()).0 as i64;
        Ok(Some((name.clone(), protocol::Source { id, name: name.clone(), text, is_typescript })))
    }

    /// Rolls back the script's open transactions, and returns whether there were any.
    pub async fn roll_back_open_transactions(&mut self, context: &mut AttemptContext<'_>) -> Result<bool, Error> {
        let had_open_transaction = self.transaction_depth > 0;
        while self.transaction_depth > 0 {
            self.end_savepoint(context, false).await?;
        }
        Ok(had_open_transaction)
    }

    /// Fails if one of `items` is larger than `--max-params`, as starting the map of a queued run does.
    pub async fn check_item_sizes(
        &mut self,
        context: &mut AttemptContext<'_>,
        items: &[Box<RawValue>],
    ) -> Result<(), Error> {
        if self.connect(context).await.is_err()
            || self.execute_in_savepoint(context, FIND_SIZE_CHECK_SQL, &[], false).await?.row_count == 0
        {
            return check_default_item_sizes(items);
        }
        for (chunk_index, chunk) in items.chunks(ITEMS_PER_SIZE_CHECK).enumerate() {
            let array = serde_json::to_string(chunk).expect("raw JSON is serializable");
            let args = [Arg::Text(array), Arg::Text((chunk_index * ITEMS_PER_SIZE_CHECK).to_string())];
            self.execute_in_savepoint(context, CHECK_ITEM_SIZES_SQL, &args, false).await?;
        }
        Ok(())
    }

    async fn begin_savepoint(&mut self, context: &mut AttemptContext<'_>) -> Result<(), Error> {
        self.connect(context).await?;
        context.connection.begin().await?;
        self.transaction_depth += 1;
        Ok(())
    }

    /// Ends the script's innermost transaction, if any. Never ends the dry run's outer transaction.
    async fn end_savepoint(&mut self, context: &mut AttemptContext<'_>, commit: bool) -> Result<(), Error> {
        let Some(depth) = self.transaction_depth.checked_sub(1) else { return Ok(()) };
        self.transaction_depth = depth;
        if commit { context.connection.commit().await } else { context.connection.rollback().await }
    }

    /// Emulates autocommit: outside the script's transactions, a failed `operation` rolls back only its own changes.
    async fn run_with_autocommit<'c, T>(
        &mut self,
        context: &mut AttemptContext<'c>,
        operation: impl AsyncFnOnce(&mut AttemptContext<'c>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        if self.transaction_depth > 0 {
            return operation(context).await;
        }
        self.begin_savepoint(context).await?;
        let result = operation(context).await;
        let end_result = self.end_savepoint(context, result.is_ok()).await;
        result.and_then(|value| end_result.map(|()| value))
    }

    /// Executes `sql`, with savepoints replacing its transaction control statements.
    async fn execute_in_savepoint(
        &mut self,
        context: &mut AttemptContext<'_>,
        sql: &str,
        args: &[Arg],
        returns_rows: bool,
    ) -> Result<QueryOutput, Error> {
        self.connect(context).await?;
        let statements = context.connection.split_statements(sql).await?;
        let statements: Vec<&str> = statements.into_iter().map(|statement| &sql[statement.range]).collect();
        if statements.iter().all(|sql| TransactionControl::parse(sql).is_none()) {
            return self
                .run_with_autocommit(context, async |context| {
                    context.connection.execute_sql(sql, args, returns_rows, &mut context.logger).await
                })
                .await;
        }
        let mut output = None;
        for sql in statements {
            output = None;
            match TransactionControl::parse(sql) {
                None => output = Some(Box::pin(self.execute_in_savepoint(context, sql, args, returns_rows)).await?),
                Some(TransactionControl::TwoPhase) => return Err(Error::invalid_parameter(TWO_PHASE_ERROR)),
                Some(TransactionControl::Begin) if self.transaction_depth == 0 => self.begin_savepoint(context).await?,
                Some(TransactionControl::End { commit, chain }) => {
                    self.end_savepoint(context, commit).await?;
                    if chain {
                        self.begin_savepoint(context).await?;
                    }
                }
                Some(_) => {}
            }
        }
        Ok(output.unwrap_or_default())
    }
}

impl RunBackend for DryRunBackend<'_> {
    async fn prepare_call(&mut self, _context: &mut AttemptContext<'_>, call: Call) -> CallResult<Call> {
        Ok(call)
    }

    fn get_unsafe_method_error(&self) -> Option<&'static str> {
        (!self.sends_all_requests)
            .then_some("try sends only GET and HEAD, as no request can be rolled back; add --send to send it")
    }

    async fn execute_sql(
        &mut self,
        context: &mut AttemptContext<'_>,
        sql: &str,
        args: &[Arg],
        returns_rows: bool,
    ) -> CallResult<QueryOutput> {
        Ok(self.execute_in_savepoint(context, sql, args, returns_rows).await?)
    }

    async fn begin_transaction(&mut self, context: &mut AttemptContext<'_>) -> CallResult<()> {
        Ok(self.begin_savepoint(context).await?)
    }

    async fn end_transaction(&mut self, context: &mut AttemptContext<'_>, commit: bool) -> CallResult<()> {
        Ok(self.end_savepoint(context, commit).await?)
    }

    async fn load_module(&mut self, context: &mut AttemptContext<'_>, name: String) -> CallResult<protocol::Source> {
        let file_names = [format!("{name}.js"), format!("{name}.ts")];
        let found = self
            .find_source(context, if name.contains('/') { &[] } else { &file_names }, std::slice::from_ref(&name))
            .await?;
        let (_, source) = found.ok_or_else(|| {
            CallFailure::from_message(format!("there is no script resource {name:?}, and no such .js beside this file"))
        })?;
        Ok(protocol::Source { name, ..source })
    }

    async fn submit_run(
        &mut self,
        context: &mut AttemptContext<'_>,
        job: &str,
        params: &str,
        options: &str,
    ) -> CallResult<Json> {
        let run_id = self
            .run_with_autocommit(context, async |context| context.connection.submit_run(job, params, options).await)
            .await?;
        context.logger.log(Level::Info, format!("would submit {job} with {params}")).await;
        Ok(run_id)
    }

    async fn prepare_wait(&mut self, _: &mut AttemptContext<'_>, _: RunId) -> CallResult<()> {
        Err(CallFailure::from_message("job.wait cannot be tried: what try submits never starts"))
    }

    /// Discards the checkpoint, which only a retry would read.
    async fn save_checkpoint(&mut self, _context: &mut AttemptContext<'_>, _state: Json) -> CallResult<()> {
        Ok(())
    }

    async fn emit_rows(&mut self, context: &mut AttemptContext<'_>, rows: &str) -> CallResult<()> {
        for row in parse_json_array(rows) {
            context.logger.log(Level::Info, format!("would emit {row}")).await;
        }
        Ok(())
    }

    async fn write_audit_entry(
        &mut self,
        context: &mut AttemptContext<'_>,
        message: String,
        _data: Option<Json>,
    ) -> CallResult<()> {
        context.logger.log(Level::Info, format!("would audit {message}")).await;
        Ok(())
    }

    async fn append_map_items(&mut self, _context: &mut AttemptContext<'_>, items: &str) -> CallResult<()> {
        self.map_items.extend(parse_json_array(items));
        Ok(())
    }

    async fn append_map_query(
        &mut self,
        context: &mut AttemptContext<'_>,
        sql: &str,
        mut args: Vec<Arg>,
    ) -> CallResult<()> {
        let (query, column_names) =
            self.run_with_autocommit(context, async |context| context.connection.describe_map_query(sql).await).await?;
        let unique_names = deduplicate_names(&column_names.iter().map(String::as_str).collect::<Vec<_>>());
        // `_convert_row` is not used, since the database need not have pgjobd's schema.
        let sql = format!(
            "with items as ({query}\n)
             select (select coalesce(pg_catalog.jsonb_object_agg((${}::text[])[number], value::jsonb), '{{}}')
                     from pg_catalog.json_each(pg_catalog.to_json(items.*)) with ordinality field (key, value, number)
                    ) as item
             from items",
            args.len() + 1
        );
        args.push(Arg::Text(format_text_array(&unique_names)));
        let rows = self.execute_in_savepoint(context, &sql, &args, true).await?.rows;
        self.map_items.extend(parse_item_column::<Box<RawValue>>(&rows));
        Ok(())
    }

    async fn read_child_results(&mut self, _context: &mut AttemptContext<'_>, first_index: i64) -> CallResult<Json> {
        let page = self.child_results.iter().skip(first_index as usize).take(RESULTS_PER_PAGE);
        Ok(format!("[{}]", page.map(String::as_str).collect::<Vec<_>>().join(",")))
    }

    async fn read_source_chunk(&mut self, _: &mut AttemptContext<'_>, _: &str, _: i32) -> CallResult<Json> {
        Err(CallFailure::from_message(NO_PIPELINE_ERROR))
    }

    async fn read_upstream_result(&mut self, _: &mut AttemptContext<'_>, _: &str) -> CallResult<Json> {
        Err(CallFailure::from_message(NO_PIPELINE_ERROR))
    }
}

fn check_default_item_sizes(items: &[Box<RawValue>]) -> Result<(), Error> {
    let Some(index) = items.iter().position(|item| item.get().len() > DEFAULT_MAX_ITEM_BYTES) else { return Ok(()) };
    let (byte_count, limit) = (items[index].get().len(), format_size(DEFAULT_MAX_ITEM_BYTES as u64));
    Err(Error::invalid_parameter(&format!(
        "item {index}: {byte_count} bytes is over the limit of {limit} (--max-params)"
    )))
}

fn parse_json_array(array: &str) -> Vec<Box<RawValue>> {
    serde_json::from_str(array).unwrap_or_default()
}

/// Returns the column `item` of each row in the JSON array `rows`.
fn parse_item_column<T: serde::de::DeserializeOwned>(rows: &str) -> impl Iterator<Item = T> {
    #[derive(serde::Deserialize)]
    struct ItemRow<T> {
        item: T,
    }
    serde_json::from_str::<Vec<ItemRow<T>>>(rows).into_iter().flatten().map(|row| row.item)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn default_size_check_names_first_oversized_item() {
        let build_item = |byte_count: usize| RawValue::from_string("1".repeat(byte_count)).unwrap();
        let items = [build_item(DEFAULT_MAX_ITEM_BYTES), build_item(DEFAULT_MAX_ITEM_BYTES + 1)];
        assert!(check_default_item_sizes(&items[..1]).is_ok());
        assert!(check_default_item_sizes(&items).unwrap_err().to_string().contains("item 1: 1048577 bytes"));
    }
}
