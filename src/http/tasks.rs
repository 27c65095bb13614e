//! Operational routes: `/ping`, `/healthcheck` and the plain-text `/tasks`.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Query, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep_until};

use super::auth::Caller;
use super::error::build_error_response;
use super::state::{AppState, CompletedReload};
use crate::client::control::Submission;
use crate::client::{Error, ErrorKind, Result};
use crate::node::BlockedReason;
use crate::store::schedules::ReloadCounts;

const RELOAD_TASK_NAME: &str = "RegisterJobsJob";

const TASKS_HELP: &str = "\
POST /tasks/startjob?JOB_NAME=RegisterJobsJob  reload jobs and modules on all nodes
POST /tasks/startjob?JOB_NAME=<job>            start a job
";

pub fn build_router() -> Router<Arc<AppState>> {
    Router::new()
        .route("/ping", get(async || "pong\n"))
        .route("/healthcheck", get(check_health))
        .route("/tasks", get(async |caller: Result<Caller>| build_text_response(caller.map(|_| TASKS_HELP.into()))))
        .route("/tasks/startjob", post(start_job))
}

fn build_text_response(result: Result<String>) -> Response {
    result.map_err(|error| build_error_response(&error, format!("{error}\n"))).into_response()
}

/// Requires no token, so the response omits the cause of a connection failure. The daemon logs it.
async fn check_health(State(state): State<Arc<AppState>>) -> (StatusCode, Json<Value>) {
    let body = match &*state.node.blocked_reason.borrow() {
        // Reported as healthy, so that a rolling restart proceeds to the older nodes that block this node.
        Some(BlockedReason::OlderNodes(_)) => {
            json!({ "healthy": true, "database": "connected", "waiting_for": "older nodes to stop" })
        }
        Some(BlockedReason::Lock(problem)) => json!({ "healthy": false, "database": "locked", "problem": problem }),
        None if state.node.get_lease().is_some() => json!({ "healthy": true, "database": "connected" }),
        None => json!({ "healthy": false, "database": "unreachable" }),
    };
    (if body["healthy"] == true { StatusCode::OK } else { StatusCode::INTERNAL_SERVER_ERROR }, Json(body))
}

async fn start_job(
    State(state): State<Arc<AppState>>,
    Query(query): Query<Vec<(String, String)>>,
    caller: Result<Caller>,
) -> Response {
    let job_parameter = query.iter().rfind(|(name, _)| name.eq_ignore_ascii_case("JOB_NAME"));
    build_text_response(match job_parameter.map_or("", |(_, job)| job.trim()) {
        "" => Err(Error::new(
            ErrorKind::Invalid,
            format!("JOB_NAME is missing; to reload, pass JOB_NAME={RELOAD_TASK_NAME}"),
        )),
        // Spawned, so that a client cannot bypass the delay between reloads by disconnecting.
        task if task.eq_ignore_ascii_case(RELOAD_TASK_NAME) => {
            tokio::spawn(reload_coalesced(state, Instant::now())).await.expect("the reload task is never aborted")
        }
        job => submit_job(caller, job).await,
    })
}

async fn submit_job(caller: Result<Caller>, job: &str) -> Result<String> {
    let run_id = caller?.client.submit_run(&Submission { job: job.into(), ..Submission::default() }).await?;
    Ok(format!("started: run {run_id}\n"))
}

/// Reloads jobs and modules. A reload runs on the main thread and requires no token, so it is rate limited: requests
/// with a `requested_at` before a reload's start share its result, and a delay after each reload limits the duty cycle
/// to 50%.
async fn reload_coalesced(state: Arc<AppState>, requested_at: Instant) -> Result<String> {
    let mut last_reload = state.last_reload.lock().await;
    match &*last_reload {
        Some(last) if last.started_at >= requested_at => return last.result.clone(),
        Some(last) => sleep_until(last.next_allowed_at).await,
        None => {}
    }
    let started_at = Instant::now();
    let result = match state.node.request_reload().await {
        Ok(ReloadCounts { job_count, problem_count, failed_module_count }) => {
            Ok(format!("reloaded: {job_count} jobs, {problem_count} problems, {failed_module_count} failed modules\n"))
        }
        Err(_) => Err(Error::new(ErrorKind::Unavailable, "the database is unreachable")),
    };
    let next_allowed_at = Instant::now() + started_at.elapsed().min(Duration::from_secs(5));
    last_reload.insert(CompletedReload { started_at, next_allowed_at, result }).result.clone()
}
