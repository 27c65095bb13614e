//! Predicts from the catalog whether a job's procedures commit, for an at-most-once run, which cannot be executed again
//! in another mode.

use std::collections::BTreeSet;

use crate::domain::sql_statement::routines::{has_transaction_control, list_called_procedures};
use crate::postgres::Error;
use crate::postgres::protocol::JobConnection;

/// Returns `[is PL/pgSQL, source]` for the procedures, in any schema, that are named in `$1` and allowed to commit.
const LIST_SOURCES_SQL: &str = "
    select pg_catalog.json_agg(pg_catalog.json_build_array(l.lanname = 'plpgsql', p.prosrc))
    from pg_catalog.pg_proc p join pg_catalog.pg_language l on l.oid = p.prolang
    where p.proname = any (array(select pg_catalog.json_array_elements_text($1)::name))
      and p.prokind = 'p' and not p.prosecdef and p.proconfig is null and l.lanname <> 'sql'";

/// Returns whether a procedure with one of these `names`, or one that it calls, has a COMMIT or a ROLLBACK.
pub async fn may_commit(session: &mut JobConnection, names: &[String]) -> Result<bool, Error> {
    let mut visited_names: BTreeSet<String> = names.iter().cloned().collect();
    let mut pending_names = names.to_vec();
    while !pending_names.is_empty() {
        let argument = serde_json::Value::from(std::mem::take(&mut pending_names)).to_string();
        let json =
            session.query_last_row(LIST_SOURCES_SQL, &[Some(&argument)]).await?.pop().flatten().unwrap_or_default();
        for (is_plpgsql, source) in serde_json::from_str::<Vec<(bool, String)>>(&json).unwrap_or_default() {
            if if is_plpgsql { has_transaction_control(&source) } else { source.contains("commit") } {
                return Ok(true);
            }
            pending_names
                .extend(list_called_procedures(&source).into_iter().filter(|name| visited_names.insert(name.clone())));
        }
    }
    Ok(false)
}
