//! A SQL dataset's last query, which the server executes and stores without sending a row.

use crate::domain::sql_statement::{Statement, StatementKind};
use crate::executor::source_cache::starts_with_any;
use crate::postgres::Error;

pub const STORE_ROWS_SQL: &str = "select pgjobd._store_query_rows($1, $2, $3, $4)";

/// The first keywords of statements that return rows. A write without RETURNING has the kind `Write`, so it never
/// matches.
const QUERY_KEYWORDS: [&str; 10] =
    ["select", "with", "values", "table", "show", "execute", "insert", "update", "delete", "merge"];

/// Returns the index of the statement whose rows the dataset stores.
pub fn find_last_query(sql: &str, statements: &[Statement]) -> Result<usize, Error> {
    let index = statements.iter().rposition(|statement| {
        let text = &sql[statement.range.clone()];
        statement.kind == StatementKind::Other && (text.starts_with('(') || starts_with_any(text, &QUERY_KEYWORDS))
    });
    index.ok_or_else(|| Error::invalid_parameter("a dataset needs a statement that returns rows, such as a SELECT"))
}

/// Removes `_store_query_rows` from the CONTEXT of `error`, where it is the last line.
pub fn strip_wrapper_context(error: String) -> String {
    match error.rsplit_once('\n') {
        Some((preceding_lines, last_line)) if last_line.contains("_store_query_rows(") => preceding_lines.to_owned(),
        _ => error,
    }
}
