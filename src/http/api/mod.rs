//! `/api/`. The router and the OpenAPI document are generated from the same declarations, so they cannot diverge.

mod cluster;
mod download;
mod jobs;
mod modules;
mod runs;
mod subscriptions;

use std::sync::Arc;

use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use bytes::Bytes;
use utoipa::OpenApi;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa::openapi::{Content, Ref, ResponseBuilder};
use utoipa_axum::router::OpenApiRouter;

use super::auth::Caller;
use super::state::AppState;
use crate::client::Error;

#[derive(OpenApi)]
#[openapi(components(schemas(Error)), security(("token" = [])))]
struct ApiDocument;

pub fn build_router() -> Router<Arc<AppState>> {
    let routers = [
        jobs::build_router(),
        runs::build_router(),
        subscriptions::build_router(),
        modules::build_router(),
        cluster::build_router(),
    ];
    let router = routers.into_iter().fold(OpenApiRouter::with_openapi(ApiDocument::openapi()), OpenApiRouter::merge);
    let (router, mut document) = router.split_for_parts();
    add_common_definitions(&mut document);
    let document = Bytes::from(document.to_pretty_json().expect("the document is serializable"));
    router.route("/api/openapi.json", get(async |_: Caller| ([(CONTENT_TYPE, "application/json")], document)))
}

fn add_common_definitions(document: &mut utoipa::openapi::OpenApi) {
    let scheme = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_default().add_security_scheme("token", scheme);
    let error_response = ResponseBuilder::new()
        .description("An error")
        .content("application/json", Content::new(Some(Ref::from_schema_name("Error"))))
        .build();
    for path in document.paths.paths.values_mut() {
        for operation in [&mut path.get, &mut path.post, &mut path.put, &mut path.delete].into_iter().flatten() {
            operation
                .responses
                .responses
                .extend(["4XX", "5XX"].map(|range| (range.into(), error_response.clone().into())));
        }
    }
}
