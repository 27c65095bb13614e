//! The handlers for cluster-wide resources: status, nodes, pause and the audit trail.

use std::sync::Arc;

use axum::Json;
use axum::http::StatusCode;
use chrono::{DateTime, Utc};
use serde::Deserialize;
use utoipa::ToSchema;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::client::audit::{AuditFilter, AuditItem};
use crate::client::nodes::{InstallationStatus, NodeStatus};
use crate::client::{Page, Result};
use crate::http::auth::Caller;
use crate::http::extract::{JsonBody, Query};
use crate::http::state::AppState;

pub fn build_router() -> OpenApiRouter<Arc<AppState>> {
    OpenApiRouter::new()
        .routes(routes!(get_status))
        .routes(routes!(list_nodes))
        .routes(routes!(pause_cluster))
        .routes(routes!(resume_cluster))
        .routes(routes!(list_audit))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = Pause)]
struct PauseRequest {
    reason: Option<String>,
    /// When the pause ends. By default, it lasts until `/api/resume` is called.
    until: Option<DateTime<Utc>>,
}

/// Get the token's role, and whether runs can start
#[utoipa::path(
    get, path = "/api/status", tag = "site",
    responses((status = OK, description = "The status", body = InstallationStatus))
)]
async fn get_status(caller: Caller) -> Result<Json<InstallationStatus>> {
    caller.client.get_status().await.map(Json)
}

/// List the nodes
#[utoipa::path(
    get, path = "/api/nodes", tag = "site",
    responses((status = OK, description = "All nodes", body = Vec<NodeStatus>))
)]
async fn list_nodes(caller: Caller) -> Result<Json<Vec<NodeStatus>>> {
    caller.client.list_nodes().await.map(Json)
}

/// Pause all nodes, so that no run starts (administrators)
#[utoipa::path(
    post, path = "/api/pause", operation_id = "pause", tag = "site", request_body = PauseRequest,
    responses((status = NO_CONTENT, description = "The cluster is paused"))
)]
async fn pause_cluster(caller: Caller, JsonBody(request): JsonBody<PauseRequest>) -> Result<StatusCode> {
    caller.client.pause_nodes(request.reason.as_deref(), request.until).await.map(|()| StatusCode::NO_CONTENT)
}

/// End a pause (administrators)
#[utoipa::path(
    post, path = "/api/resume", operation_id = "resume", tag = "site",
    responses((status = NO_CONTENT, description = "The cluster is not paused"))
)]
async fn resume_cluster(caller: Caller) -> Result<StatusCode> {
    caller.client.resume_nodes().await.map(|()| StatusCode::NO_CONTENT)
}

/// List audit records, the newest first
#[utoipa::path(
    get, path = "/api/audit", tag = "site", params(AuditFilter),
    responses((status = OK, description = "A page of audit records", body = Page<AuditItem>))
)]
async fn list_audit(caller: Caller, Query(filter): Query<AuditFilter>) -> Result<Json<Page<AuditItem>>> {
    caller.client.list_audit_items(&filter).await.map(Json)
}
