//! Starts a statement whose rows are converted to JSON.
//!
//! The statement is described first, so that each column's format can be chosen by its type. Types that are not built
//! in are looked up for every statement, in the job's own transaction, so no cache can be stale.

use std::collections::HashMap;

use tokio_postgres::types::Type;

use super::rows::{CatalogType, ColumnType, NumericFormat, RowEncoder, TimeZone};
use super::source_cache::starts_with_any;
use crate::postgres::Error;
use crate::postgres::protocol::{JobConnection, Reply};

/// Returns the time zone, and a JSON object with a `CatalogType` for the oids in `$1` and for all types that they refer
/// to.
const TYPE_LOOKUP_SQL: &str = "
    with recursive found (oid, base_oid, element_oid, delimiter) as (
        select null::oid, requested, null::oid, null::text from pg_catalog.unnest($1::oid[]) requested
        union
        select t.oid, nullif(t.typbasetype, 0),
               case when t.typoutput = 'pg_catalog.array_out'::pg_catalog.regproc then t.typelem end, t.typdelim::text
        from found f,
        lateral (select * from pg_catalog.pg_type where oid = coalesce(f.base_oid, f.element_oid) offset 0) t
    )
    select pg_catalog.current_setting('timezone'), pg_catalog.json_object_agg(oid, pg_catalog.json_build_object(
               'base_oid', base_oid::bigint, 'element_oid', element_oid::bigint, 'delimiter', delimiter))
    from found where oid is not null";

/// A statement that the session has just described, in a pipeline segment that is still open.
pub struct DescribedStatement<'a> {
    pub sql: &'a str,
    /// The name and type oid of each column, from `Reply::Columns`.
    pub columns: Option<Vec<(String, u32)>>,
    /// No user statement precedes `sql` in its pipeline segment.
    pub is_first_in_unit: bool,
}

impl DescribedStatement<'_> {
    /// Queues the statement's execution, and returns the collector for its rows, if any. After an error the pipeline
    /// segment has ended.
    pub async fn push(
        self,
        session: &mut JobConnection,
        args: &[Option<&str>],
        numeric: NumericFormat,
    ) -> Result<Option<RowEncoder>, Error> {
        let Some(columns) = &self.columns else {
            return session.push_described(args, &[]).map(|()| None);
        };
        let unknown_oids: Vec<String> =
            columns.iter().filter(|(_, oid)| Type::from_oid(*oid).is_none()).map(|(_, oid)| oid.to_string()).collect();
        let has_timestamptz =
            columns.iter().any(|(_, oid)| [Type::TIMESTAMPTZ.oid(), Type::TIMESTAMPTZ_ARRAY.oid()].contains(oid));
        let (mut time_zone, mut catalog) = (session.get_parameter("TimeZone").to_owned(), HashMap::new());
        // The server reports a changed time zone only at the end of a pipeline segment.
        if !unknown_oids.is_empty() || (has_timestamptz && !self.is_first_in_unit) {
            session.push_preserving_described(TYPE_LOOKUP_SQL, &[Some(&format!("{{{}}}", unknown_oids.join(",")))])?;
            // A procedure cannot commit if another statement precedes it in its pipeline segment.
            let needs_own_segment = self.is_first_in_unit && starts_with_any(self.sql, &["call"]);
            let mut row =
                if needs_own_segment { session.finish_segment().await? } else { read_row(session).await? }.into_iter();
            time_zone = row.next().flatten().unwrap_or(time_zone);
            if let Some(json) = row.next().flatten() {
                catalog = parse_catalog(&json);
            }
        }
        let names: Vec<&str> = columns.iter().map(|(name, _)| name.as_str()).collect();
        let types = columns.iter().map(|(_, oid)| ColumnType::resolve(*oid, &catalog)).collect();
        let rows = RowEncoder::new(&names, types, numeric, TimeZone::from_setting(&time_zone));
        session.push_described(args, &rows.list_binary_flags())?;
        Ok(Some(rows))
    }
}

/// A type with a delimiter that is not one character is left out, so its values are written as strings.
fn parse_catalog(json: &str) -> HashMap<u32, CatalogType> {
    let entries: HashMap<u32, serde_json::Value> = serde_json::from_str(json).unwrap_or_default();
    entries.into_iter().filter_map(|(oid, entry)| Some((oid, serde_json::from_value(entry).ok()?))).collect()
}

/// Returns the row of the one queued statement, and leaves the pipeline segment open unless the statement fails.
async fn read_row(session: &mut JobConnection) -> Result<Vec<Option<String>>, Error> {
    session.flush();
    let mut result = Ok(Vec::new());
    loop {
        match session.read_reply().await? {
            Reply::Row(row) => result = Ok(row.iter_text().map(|value| value.map(str::to_owned)).collect()),
            Reply::Failed(error) => result = Err(error),
            Reply::Complete(_) | Reply::Ready => return result,
            _ => {}
        }
    }
}
