//! A run's output rows, streamed as CSV or JSON Lines in constant memory.

use std::collections::HashMap;
use std::pin::Pin;

use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use indexmap::IndexSet;
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio_postgres::RowStream;

use super::backend::Backend;
use super::connection::Connection;
use super::error::{Error, ErrorKind, Result};
use super::handle::Client;
use super::parameter::encode_untyped;
use super::timeout::run_with_timeout;
use super::transaction::{Transaction, close_cursors};
use crate::domain::suggest::format_suggestion;

const CHUNK_BYTES: usize = 64 << 10;
const FETCH_SQL: &str = "fetch 5000 from output";
const MAX_COLUMNS: usize = 16_384;

/// The column name for rows that are not JSON objects.
const SCALAR_COLUMN: &str = "value";

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, utoipa::ToSchema, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
#[schema(as = Format)]
pub enum OutputFormat {
    #[default]
    Csv,
    /// JSON Lines
    Jsonl,
}

impl Client {
    /// Streams the output rows of `run`. CSV has the given `columns`, or every key of any row if `columns` is empty.
    pub async fn stream_output(
        &self,
        run: i64,
        format: OutputFormat,
        columns: &[String],
    ) -> Result<BoxStream<'static, Result<Bytes>>> {
        self.check_output_is_current(run).await?;
        self.stream_rows(&format!("pgjobd.output({run})"), format, columns).await
    }

    /// Fails if run `id` is a dataset refresh that does not hold the current rows. Only the last refresh that changed
    /// the rows has them, and any other would look like an empty dataset.
    async fn check_output_is_current(&self, id: i64) -> Result<()> {
        if self.get_run(id).await?.refresh.is_none() {
            return Ok(());
        }
        let current_version_sql =
            "(select d.version from pgjobd.run r join pgjobd.dataset d using (job, owner, vars) where r.id = $1)";
        let reason = match self.query_value::<Option<i64>>(current_version_sql, &[&id]).await? {
            Some(version) if version == id => return Ok(()),
            Some(version) => format!("the current ones are the output of run {version}"),
            None => "nothing is subscribed to it any more".into(),
        };
        Err(Error::new(ErrorKind::NotFound, format!("run {id} does not hold its dataset's rows: {reason}")))
    }

    /// Streams the rows of `rows_sql`, a call of a function that returns `setof jsonb`.
    pub(super) async fn stream_rows(
        &self,
        rows_sql: &str,
        format: OutputFormat,
        columns: &[String],
    ) -> Result<BoxStream<'static, Result<Bytes>>> {
        let mut connection = self.acquire_long_call_connection().await?;
        let statement_timeout = connection.pooled.statement_timeout();
        let columns =
            run_with_timeout(statement_timeout, open_cursor(connection.detach_backend(), rows_sql, format, columns))
                .await?;
        let mut header = Vec::new();
        if !columns.is_empty() {
            write_record(&mut header, columns.iter().map(|name| escape_formula(name.clone())));
        }
        let exporter = RowExporter { connection, format, columns, batch: None, is_exhausted: false };
        let chunks = stream::try_unfold(exporter, move |mut exporter| async move {
            let chunk = run_with_timeout(statement_timeout, exporter.read_chunk()).await?;
            Ok((!chunk.is_empty()).then(|| (Bytes::from(chunk), exporter)))
        });
        Ok(stream::iter([Ok(Bytes::from(header))]).chain(chunks).boxed())
    }
}

/// Declares the cursor and returns the CSV columns. The cursor is WITH HOLD, so a slow reader holds no snapshot, which
/// would prevent VACUUM from cleaning the queue.
async fn open_cursor(
    backend: &Backend,
    rows_sql: &str,
    format: OutputFormat,
    columns: &[String],
) -> Result<Vec<String>> {
    let transaction = Transaction::begin(backend, "repeatable read").await?;
    let columns = match format {
        OutputFormat::Csv => resolve_columns(&transaction, rows_sql, columns).await?,
        OutputFormat::Jsonl => Vec::new(),
    };
    transaction
        .execute(&format!("declare output no scroll cursor with hold for select r::text from {rows_sql} r"), &[])
        .await?;
    transaction.commit_keeping_cursors().await?;
    Ok(columns)
}

/// Returns `requested_columns`, each of which must occur in some row, or every key if it is empty.
async fn resolve_columns(
    transaction: &Transaction<'_>,
    rows_sql: &str,
    requested_columns: &[String],
) -> Result<Vec<String>> {
    // Sort in jsonb's key order, so that the header does not depend on the order of the rows.
    let sql = format!(
        "select k from {rows_sql} r,
         jsonb_object_keys(case jsonb_typeof(r) when 'object' then r else '{{\"{SCALAR_COLUMN}\": 0}}' end) k
         group by k order by k <> all ($1), octet_length(k), k collate \"C\" limit {MAX_COLUMNS} + 1"
    );
    let keys: IndexSet<String> =
        transaction.query(&sql, &[&requested_columns]).await?.iter().map(|row| row.get(0)).collect();
    if let Some(unknown_column) = requested_columns.iter().find(|name| !keys.is_empty() && !keys.contains(*name)) {
        let hint =
            format_suggestion(unknown_column, keys.iter().map(String::as_str), "name no columns to get them all");
        return Err(Error::new(ErrorKind::Invalid, format!("no row has the column {unknown_column:?}; {hint}")));
    }
    let columns = if requested_columns.is_empty() { keys.into_iter().collect() } else { requested_columns.to_vec() };
    if columns.len() > MAX_COLUMNS {
        let message = format!("the rows have over {MAX_COLUMNS} different keys; name the columns, or use JSON Lines");
        return Err(Error::new(ErrorKind::Invalid, message));
    }
    Ok(columns)
}

struct RowExporter {
    connection: Connection,
    format: OutputFormat,
    columns: Vec<String>,
    batch: Option<Pin<Box<RowStream>>>,
    is_exhausted: bool,
}

impl RowExporter {
    /// Returns the next chunk, which is empty after the last row.
    async fn read_chunk(&mut self) -> Result<Vec<u8>> {
        let mut chunk = Vec::new();
        while !self.is_exhausted && chunk.len() < CHUNK_BYTES {
            let Some(batch) = &mut self.batch else {
                let client = &self.connection.detach_backend().client;
                self.batch = Some(Box::pin(client.query_typed_raw(FETCH_SQL, encode_untyped(&[])).await?));
                continue;
            };
            match batch.try_next().await? {
                Some(row) if self.format == OutputFormat::Csv => write_row(&mut chunk, &self.columns, row.get(0))?,
                Some(row) => chunk.extend([row.get::<_, &str>(0), "\n"].map(str::as_bytes).concat()),
                None => {
                    (self.is_exhausted, self.batch) = (batch.rows_affected() == Some(0), None);
                    if self.is_exhausted {
                        close_cursors(self.connection.detach_backend()).await?;
                    }
                }
            }
        }
        Ok(chunk)
    }
}

fn write_row(out: &mut Vec<u8>, columns: &[String], row: &str) -> Result<()> {
    let values: HashMap<String, &RawValue> = match row.starts_with('{') {
        true => serde_json::from_str(row)?,
        false => HashMap::from([(SCALAR_COLUMN.to_owned(), serde_json::from_str(row)?)]),
    };
    let format_cell = |column| match values.get(column).map(|value| value.get()) {
        None | Some("null") => Ok(String::new()),
        Some(string) if string.starts_with('"') => serde_json::from_str(string).map(escape_formula),
        Some(other) => Ok(other.to_owned()),
    };
    write_record(out, columns.iter().map(format_cell).collect::<serde_json::Result<Vec<_>>>()?);
    Ok(())
}

fn write_record(out: &mut Vec<u8>, cells: impl IntoIterator<Item = String>) {
    let mut writer = csv::WriterBuilder::new().buffer_capacity(256).from_writer(out);
    writer.write_record(cells).expect("writing to a Vec cannot fail");
}

/// Prefixes an apostrophe to a cell that a spreadsheet would evaluate as a formula. Negative decimals are exempt, since
/// scripts receive a `numeric` as such a string.
fn escape_formula(mut cell: String) -> String {
    let is_digits = |part: &str| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit());
    let is_negative_number = cell.strip_prefix('-').is_some_and(|number| number.splitn(2, '.').all(is_digits));
    let is_formula = cell.trim_start().starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']);
    if (is_formula && !is_negative_number) || cell.starts_with(['\t', '\r']) {
        cell.insert(0, '\'');
    }
    cell
}
