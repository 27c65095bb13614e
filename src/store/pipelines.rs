//! The queries for pipelines: cache updates, upstream reads, and reconciling caches with subscriptions.

use crate::domain::ids::{FencingToken, RunId};
use crate::postgres::Error;
use crate::postgres::pool::internal::InternalPool;

/// Pins an update's inputs and returns its params. `None` means that the run has ended or has been requeued.
pub async fn begin_update(db: &InternalPool, run_id: RunId, fence: FencingToken) -> Result<Option<String>, Error> {
    Ok(db.query_one("select _begin_update($1, $2)::text", &[&run_id, &fence]).await?.get(0))
}

/// Returns one chunk of a source's rows as a JSON array, or JSON null after the last chunk. `chunk_number` starts at 1.
pub async fn get_source_chunk(
    db: &InternalPool,
    run_id: RunId,
    name: &str,
    chunk_number: i32,
) -> Result<String, Error> {
    Ok(db
        .query_one("select coalesce(_get_source_chunk($1, $2, $3)::text, 'null')", &[&run_id, &name, &chunk_number])
        .await?
        .get(0))
}

/// Returns the result, as JSON, of the upstream job `name`.
pub async fn get_upstream_result(db: &InternalPool, run_id: RunId, name: &str) -> Result<String, Error> {
    Ok(db.query_one("select coalesce(_get_upstream_result($1, $2)::text, 'null')", &[&run_id, &name]).await?.get(0))
}

/// Returns the owners for which `reconcile_caches` has work.
pub async fn list_owners_to_reconcile(db: &InternalPool) -> Result<Vec<String>, Error> {
    Ok(db.query_one("select array(select _list_owners_to_reconcile())", &[]).await?.get(0))
}

/// Reconciles one batch of `owner`'s caches. Returns whether anything changed, in which case work may remain.
pub async fn reconcile_caches(db: &InternalPool, owner: &str) -> Result<bool, Error> {
    Ok(db.query_with_long_timeout("select _reconcile_caches($1)", &[&owner]).await?[0].get(0))
}

/// Deletes one batch of output rows that no cache references. Returns whether any may remain.
pub async fn delete_obsolete_output(db: &InternalPool) -> Result<bool, Error> {
    Ok(db.query_with_long_timeout("select _delete_obsolete_output()", &[]).await?[0].get(0))
}

pub async fn record_pending_successes(db: &InternalPool) -> Result<(), Error> {
    db.query_with_long_timeout("select _record_pending_successes()", &[]).await.map(drop)
}
