//! The handlers for `/api/modules`.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::client::modules::{DeployedModule, validate_inline_module};
use crate::client::nodes::InstalledModule;
use crate::client::{Error, ErrorKind, Result};
use crate::executor::script::analyzer::ScriptAnalyzer;
use crate::http::auth::Caller;
use crate::http::extract::{Path, Query, read_body};
use crate::http::state::AppState;
use crate::modules::manifest::ParsedModule;

/// The placeholder in error messages for a module without a name.
const UNNAMED_MODULE: &str = "(body)";

pub fn build_router() -> OpenApiRouter<Arc<AppState>> {
    OpenApiRouter::new().routes(routes!(list_modules, deploy_module)).routes(routes!(undeploy_module))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct DeployQuery {
    /// The module name, used in place of a file name. Required if no entry has a `module`.
    name: Option<String>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Deployment)]
struct DeployResponse {
    module: DeployedModule,
    warnings: Vec<String>,
}

/// List the modules
#[utoipa::path(
    get, path = "/api/modules", tag = "modules",
    responses((status = OK, description = "All modules that the role can see", body = Vec<InstalledModule>))
)]
async fn list_modules(caller: Caller) -> Result<Json<Vec<InstalledModule>>> {
    caller.client.list_modules().await.map(Json)
}

/// Install or update a module atomically
#[utoipa::path(
    post, path = "/api/modules", operation_id = "deploy", tag = "modules", params(DeployQuery),
    request_body(content = Object, description = "A module whose texts are all inline"),
    responses((status = OK, description = "The module is installed", body = DeployResponse))
)]
async fn deploy_module(
    State(state): State<Arc<AppState>>,
    caller: Caller,
    Query(DeployQuery { name }): Query<DeployQuery>,
    request: Request,
) -> Result<Json<DeployResponse>> {
    let to_busy_error = |_| Error::new(ErrorKind::Busy, "too many concurrent deployments; try again");
    let _permit = state.deployment_permits.try_acquire().map_err(to_busy_error)?;
    let limits = state.config.file_limits;
    let json = read_body(request, limits.module_bytes, "--max-module").await?;
    let validation = tokio::task::spawn_blocking(move || {
        validate_inline_module(name.as_deref().unwrap_or(UNNAMED_MODULE), &json, &limits)
    });
    let (module, warnings) = validation.await.map_err(|error| Error::new(ErrorKind::Internal, error.to_string()))??;
    if module.name == UNNAMED_MODULE {
        return Err(Error::new(ErrorKind::Invalid, "no entry has a \"module\", so name the module with ?name="));
    }
    reject_syntax_errors(&module).await?;
    Ok(Json(DeployResponse { module: caller.client.deploy_modules(&[module]).await?.swap_remove(0), warnings }))
}

async fn reject_syntax_errors(module: &ParsedModule) -> Result<()> {
    match ScriptAnalyzer::default().list_module_errors(&format!("{}.json", module.name), module).await {
        Ok(errors) if errors.is_empty() => Ok(()),
        Ok(errors) => Err(Error::new(ErrorKind::Invalid, errors.join("\n"))),
        Err(error) => Err(Error::new(ErrorKind::Internal, format!("cannot check the scripts: {error}"))),
    }
}

/// Remove a deployed module with its jobs and text resources
#[utoipa::path(
    delete, path = "/api/modules/{name}", operation_id = "undeploy", tag = "modules", params(("name" = String, Path)),
    responses((status = NO_CONTENT, description = "The module is removed"))
)]
async fn undeploy_module(caller: Caller, Path(name): Path<String>) -> Result<StatusCode> {
    caller.client.undeploy_module(&name).await.map(|()| StatusCode::NO_CONTENT)
}
