//! The queries that delete expired history.

use std::time::Duration;

use crate::postgres::Error;
use crate::postgres::pool::internal::InternalPool;

/// Stores the retention periods that the node requests for runs and audit items.
pub async fn set_node_retention(
    db: &InternalPool,
    node_id: i32,
    run_retention: Option<Duration>,
    audit_retention: Option<Duration>,
) -> Result<(), Error> {
    let [run_retention, audit_retention] =
        [run_retention, audit_retention].map(|retention| retention.as_ref().map(Duration::as_secs_f64));
    let sql = "select _set_node_retention($1, make_interval(secs => $2), make_interval(secs => $3))";
    db.query(sql, &[&node_id, &run_retention, &audit_retention]).await.map(drop)
}

/// Returns the retention period for runs that is in effect.
pub async fn get_effective_retention(db: &InternalPool) -> Result<Duration, Error> {
    let seconds = db.query_one("select coalesce(date_part('epoch', runs), 0) from _retention", &[]).await?.get(0);
    Ok(Duration::from_secs_f64(seconds))
}

/// Deletes the expired runs in one page of ids after `after_id`. Returns the next cursor, or `None` after the last
/// page.
pub async fn expire_runs(db: &InternalPool, after_id: i64) -> Result<Option<i64>, Error> {
    Ok(db.query_with_long_timeout("select _expire_runs($1)", &[&after_id]).await?[0].get(0))
}

pub async fn expire_unreferenced_rows(db: &InternalPool) -> Result<(), Error> {
    db.query_with_long_timeout("select _expire_unreferenced_rows()", &[]).await.map(drop)
}

/// Deletes one batch of the children of deleted runs. Returns whether any may remain.
pub async fn delete_pending_children(db: &InternalPool) -> Result<bool, Error> {
    Ok(db.query_with_long_timeout("select _delete_pending_children(2000)", &[]).await?[0].get(0))
}
