//! The handlers for `/api/jobs` and `/api/callable-jobs`.

use std::sync::Arc;

use axum::Json;
use axum::http::StatusCode;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::client::callable::CallableJob;
use crate::client::jobs::{Job, JobDetail, JobFilter};
use crate::client::{Page, Result};
use crate::http::auth::Caller;
use crate::http::extract::{Path, Query};
use crate::http::state::AppState;

pub fn build_router() -> OpenApiRouter<Arc<AppState>> {
    OpenApiRouter::new()
        .routes(routes!(list_jobs))
        .routes(routes!(list_callable_jobs))
        .routes(routes!(get_job))
        .routes(routes!(enable_job))
        .routes(routes!(disable_job))
}

/// List jobs by name, with their health
#[utoipa::path(
    get, path = "/api/jobs", tag = "jobs", params(JobFilter),
    responses((status = OK, description = "A page of jobs", body = Page<Job>))
)]
async fn list_jobs(caller: Caller, Query(filter): Query<JobFilter>) -> Result<Json<Page<Job>>> {
    caller.client.list_jobs(&filter).await.map(Json)
}

/// List the jobs that the role may submit, including those for which it is only a caller
#[utoipa::path(
    get, path = "/api/callable-jobs", tag = "jobs",
    responses((status = OK, description = "All callable jobs", body = Vec<CallableJob>))
)]
async fn list_callable_jobs(caller: Caller) -> Result<Json<Vec<CallableJob>>> {
    caller.client.list_callable_jobs().await.map(Json)
}

/// Get a job with its text and its last 100 runs
#[utoipa::path(
    get, path = "/api/jobs/{job}", tag = "jobs",
    params(("job" = String, Path, description = "A name, or owner/name")),
    responses((status = OK, description = "The job", body = JobDetail))
)]
async fn get_job(caller: Caller, Path(job): Path<String>) -> Result<Json<JobDetail>> {
    caller.client.get_job(&job).await.map(Json)
}

/// Enable a job
#[utoipa::path(
    post, path = "/api/jobs/{job}/enable", tag = "jobs", params(("job" = String, Path)),
    responses((status = NO_CONTENT, description = "The job is enabled"))
)]
async fn enable_job(caller: Caller, Path(job): Path<String>) -> Result<StatusCode> {
    caller.client.set_job_enabled(&job, true).await.map(|()| StatusCode::NO_CONTENT)
}

/// Disable a job: its schedule stops firing, and its waiting runs do not start
#[utoipa::path(
    post, path = "/api/jobs/{job}/disable", tag = "jobs", params(("job" = String, Path)),
    responses((status = NO_CONTENT, description = "The job is disabled"))
)]
async fn disable_job(caller: Caller, Path(job): Path<String>) -> Result<StatusCode> {
    caller.client.set_job_enabled(&job, false).await.map(|()| StatusCode::NO_CONTENT)
}
