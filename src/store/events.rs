//! The queries that submit runs in response to events: alerts, and changes of observed tables.

use std::time::Duration;

use crate::postgres::Error;
use crate::postgres::pool::internal::InternalPool;

/// Makes `job_name` the failure handler of jobs that have none, for as long as the node runs.
pub async fn publish_default_handler(db: &InternalPool, node_id: i32, job_name: &str) -> Result<(), Error> {
    db.query("update _node set on_failure = $2 where id = $1", &[&node_id, &job_name]).await.map(drop)
}

pub async fn get_default_handler_problem(db: &InternalPool) -> Result<Option<String>, Error> {
    Ok(db.query_with_long_timeout("select (select problem from _default_handler_problem)", &[]).await?[0].get(0))
}

/// Submits alerts for new problems and overdue jobs.
pub async fn submit_problem_alerts(db: &InternalPool) -> Result<(), Error> {
    db.query_with_long_timeout("select _submit_problem_alerts()", &[]).await.map(drop)
}

/// Submits runs for the observed changes that are due. Returns the duration until the next debounce period ends.
pub async fn submit_due_changes(db: &InternalPool) -> Result<Option<Duration>, Error> {
    let seconds: Option<f64> = db.query_with_long_timeout("select _submit_due_changes()", &[]).await?[0].get(0);
    Ok(seconds.map(|seconds| Duration::try_from_secs_f64(seconds).unwrap_or_default()))
}

pub async fn detect_truncations(db: &InternalPool) -> Result<(), Error> {
    db.query_with_long_timeout("select _detect_truncations()", &[]).await.map(drop)
}
