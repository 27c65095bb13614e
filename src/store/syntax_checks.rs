//! The queries that find unchecked scripts and store the results of their syntax checks.

use serde::Serialize;

use crate::postgres::Error;
use crate::postgres::pool::internal::InternalPool;

#[derive(Debug, Serialize)]
pub struct SyntaxCheckResult {
    pub text_id: i64,
    /// The names of the text resources that the script imports statically.
    pub imports: Vec<String>,
    pub error: Option<String>,
}

/// Returns the ids of up to `limit` unchecked scripts, newest first. Locked rows are skipped, since their results could
/// not be stored.
pub async fn list_unchecked_script_ids(db: &InternalPool, limit: i64) -> Result<Vec<i64>, Error> {
    let sql = "select id from _text where imports is null and type = 'script' and name <> ''
               order by id desc limit $1 for no key update skip locked";
    Ok(db.query(sql, &[&limit]).await?.iter().map(|row| row.get(0)).collect())
}

pub async fn record_results(db: &InternalPool, results: &[SyntaxCheckResult]) -> Result<(), Error> {
    let json = serde_json::to_string(results).expect("results are serializable");
    db.query("select _record_syntax_checks($1::text::jsonb)", &[&json]).await.map(drop)
}
