//! The handlers for `/api/runs`.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::download::{DownloadOptions, DownloadResponse};
use crate::client::control::Submission;
use crate::client::logs::{LogFilter, LogPage};
use crate::client::runs::{self, DEFAULT_MAX_COUNT, Run, RunCount, RunEvent, RunFilter};
use crate::client::{Error, ErrorKind, Page, Result};
use crate::http::auth::Caller;
use crate::http::extract::{JsonBody, Path, Query, invalid_input_error};
use crate::http::state::AppState;

const DEFAULT_WAIT_SECONDS: f64 = 30.0;
const MAX_WAIT_SECONDS: f64 = 300.0;

pub fn build_router() -> OpenApiRouter<Arc<AppState>> {
    OpenApiRouter::new()
        .routes(routes!(list_runs, submit_run))
        .routes(routes!(count_runs))
        .routes(routes!(get_run, delete_run))
        .routes(routes!(wait_for_run))
        .routes(routes!(cancel_run))
        .routes(routes!(restart_run))
        .routes(routes!(run_as_new))
        .routes(routes!(list_logs))
        .routes(routes!(list_events))
        .routes(routes!(list_children))
        .routes(routes!(get_output))
}

#[derive(Serialize, ToSchema)]
#[schema(as = Submitted)]
struct RunIdResponse {
    id: i64,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Canceled)]
struct CancelResponse {
    /// False if the run had already ended, or its cancellation had already been requested.
    canceled: bool,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct WaitQuery {
    /// The maximum time to wait, in seconds. Defaults to 30, and must be at most 300.
    timeout: Option<f64>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct RestartQuery {
    /// Keep the children that succeeded, and the checkpoint.
    failed_only: Option<bool>,
}

/// List runs, the newest first
#[utoipa::path(
    get, path = "/api/runs", tag = "runs", params(RunFilter),
    responses((status = OK, description = "A page of runs", body = Page<Run>))
)]
async fn list_runs(caller: Caller, Query(filter): Query<RunFilter>) -> Result<Json<Page<Run>>> {
    let filter = caller.client.resolve_job(filter).await?;
    caller.client.list_runs(&filter).await.map(Json)
}

/// Count runs
///
/// Counting stops at `limit`, which defaults to 10,000 and has no upper bound for this operation.
#[utoipa::path(
    get, path = "/api/runs/count", tag = "runs", params(RunFilter),
    responses((status = OK, description = "The count", body = RunCount))
)]
async fn count_runs(caller: Caller, Query(filter): Query<RunFilter>) -> Result<Json<RunCount>> {
    let filter = caller.client.resolve_job(filter).await?;
    caller.client.count_runs(&filter, filter.limit.map_or(DEFAULT_MAX_COUNT, i64::from)).await.map(Json)
}

/// Submit a run
#[utoipa::path(
    post, path = "/api/runs", operation_id = "submit", tag = "runs", request_body = Submission,
    params(("Idempotency-Key" = Option<String>, Header, nullable = false, description = "The same as `key`")),
    responses((status = OK, description = "The new run, or the earlier one with this key", body = RunIdResponse))
)]
async fn submit_run(
    caller: Caller,
    headers: HeaderMap,
    JsonBody(mut submission): JsonBody<Submission>,
) -> Result<Json<RunIdResponse>> {
    if let Some(key) = headers.get("idempotency-key").filter(|key| !key.is_empty()) {
        let key = str::from_utf8(key.as_bytes()).map_err(|_| invalid_input_error("Idempotency-Key must be UTF-8"))?;
        // The `Idempotency-Key` specification requires a quoted string, but most clients omit the quotes.
        let key = key.strip_prefix('"').and_then(|key| key.strip_suffix('"')).unwrap_or(key);
        if submission.key.get_or_insert_with(|| key.into()) != key {
            return Err(invalid_input_error("Idempotency-Key and the body's key differ; send one of them"));
        }
    }
    Ok(Json(RunIdResponse { id: caller.client.submit_run(&submission).await? }))
}

/// Get a run
#[utoipa::path(
    get, path = "/api/runs/{id}", tag = "runs", params(("id" = i64, Path)),
    responses((status = OK, description = "The run", body = Run))
)]
async fn get_run(caller: Caller, Path(id): Path<i64>) -> Result<Json<Run>> {
    caller.client.get_run(id).await.map(Json)
}

/// Wait for a run to end
#[utoipa::path(
    get, path = "/api/runs/{id}/wait", operation_id = "wait", tag = "runs", params(("id" = i64, Path), WaitQuery),
    responses((status = OK, description = "The ended run, or its current state at the timeout", body = Run))
)]
async fn wait_for_run(
    State(state): State<Arc<AppState>>,
    caller: Caller,
    Path(id): Path<i64>,
    Query(query): Query<WaitQuery>,
) -> Result<Json<Run>> {
    let timeout_seconds = query.timeout.unwrap_or(DEFAULT_WAIT_SECONDS);
    if !(0.0..=MAX_WAIT_SECONDS).contains(&timeout_seconds) {
        return Err(invalid_input_error(format!("timeout must be from 0 to {MAX_WAIT_SECONDS} seconds")));
    }
    let _permit = state.acquire_long_request_permit()?;
    let run = caller.client.wait_for_run(id, Some(Duration::from_secs_f64(timeout_seconds))).await?;
    state.authenticator.reauthenticate(&caller).await.map(|()| Json(run))
}

/// Cancel a run and its children
#[utoipa::path(
    post, path = "/api/runs/{id}/cancel", operation_id = "cancel", tag = "runs", params(("id" = i64, Path)),
    responses((status = OK, description = "Whether this request canceled the run", body = CancelResponse))
)]
async fn cancel_run(caller: Caller, Path(id): Path<i64>) -> Result<Json<CancelResponse>> {
    Ok(Json(CancelResponse { canceled: caller.client.cancel_run(id).await? }))
}

/// Restart an ended run under the same id
#[utoipa::path(
    post, path = "/api/runs/{id}/restart", operation_id = "restart", tag = "runs", params(("id" = i64, Path), RestartQuery),
    responses((status = OK, description = "The run is queued", body = RunIdResponse))
)]
async fn restart_run(
    caller: Caller,
    Path(id): Path<i64>,
    Query(query): Query<RestartQuery>,
    JsonBody(body): JsonBody<serde_json::Value>,
) -> Result<Json<RunIdResponse>> {
    if body != serde_json::json!({}) {
        return Err(invalid_input_error("restart takes no body; write ?failed_only=true"));
    }
    caller.client.restart_run(id, query.failed_only == Some(true)).await.map(|()| Json(RunIdResponse { id }))
}

/// Submit a copy of a run
#[utoipa::path(
    post, path = "/api/runs/{id}/run-as-new", tag = "runs", params(("id" = i64, Path)),
    responses((status = OK, description = "The new run", body = RunIdResponse))
)]
async fn run_as_new(caller: Caller, Path(id): Path<i64>) -> Result<Json<RunIdResponse>> {
    Ok(Json(RunIdResponse { id: caller.client.run_as_new(id).await? }))
}

/// Delete an ended run with its children, logs, output and key
#[utoipa::path(
    delete, path = "/api/runs/{id}", operation_id = "cleanup", tag = "runs", params(("id" = i64, Path)),
    responses((status = NO_CONTENT, description = "The run is deleted"))
)]
async fn delete_run(caller: Caller, Path(id): Path<i64>) -> Result<StatusCode> {
    caller.client.delete_run(id).await.map(|()| StatusCode::NO_CONTENT)
}

/// Read a run's log, the oldest line first
#[utoipa::path(
    get, path = "/api/runs/{id}/logs", tag = "runs", params(("id" = i64, Path), LogFilter),
    responses((status = OK, description = "The lines after `after`", body = LogPage))
)]
async fn list_logs(caller: Caller, Path(id): Path<i64>, Query(filter): Query<LogFilter>) -> Result<Json<LogPage>> {
    caller.client.list_log_lines(id, &filter).await.map(Json)
}

/// List the changes of a run's state, the oldest first
#[utoipa::path(
    get, path = "/api/runs/{id}/events", tag = "runs", params(("id" = i64, Path)),
    responses((status = OK, description = "All events of the run", body = Vec<RunEvent>))
)]
async fn list_events(caller: Caller, Path(id): Path<i64>) -> Result<Json<Vec<RunEvent>>> {
    caller.client.list_run_events(id).await.map(Json)
}

/// List a run's children, in the order of their items
#[utoipa::path(
    get, path = "/api/runs/{id}/children", tag = "runs", params(("id" = i64, Path), RunFilter),
    responses((status = OK, description = "A page of runs", body = Page<Run>))
)]
async fn list_children(
    caller: Caller,
    Path(id): Path<i64>,
    Query(filter): Query<RunFilter>,
) -> Result<Json<Page<Run>>> {
    caller.client.list_children(id, &filter).await.map(Json)
}

/// Download the rows that a run and its children have emitted
#[utoipa::path(
    get, path = "/api/runs/{id}/output", tag = "runs", params(("id" = i64, Path), DownloadOptions), responses(DownloadResponse)
)]
async fn get_output(caller: Caller, Path(id): Path<i64>, Query(options): Query<DownloadOptions>) -> Result<Response> {
    // Partial output with status 200 would be indistinguishable from complete output.
    let run_state = caller.client.get_run_state(id).await?;
    if run_state != runs::RunState::Succeeded {
        let message = format!(
            "the state of run {id} is {run_state}, so its output is incomplete; pgjobd.output() reads partial output"
        );
        return Err(Error::new(ErrorKind::Conflict, message));
    }
    let rows = caller.client.stream_output(id, options.get_format(), &options.parse_columns()).await?;
    Ok(options.build_response(&format!("run-{id}"), rows))
}
