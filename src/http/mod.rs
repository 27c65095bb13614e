//! The admin HTTP server: the API, the web UI, metrics and operational routes.
//!
//! Handlers have no database privileges of their own. Each takes an [`auth::Caller`], whose client is logged in as the
//! token's role.

mod api;
mod auth;
mod config;
mod error;
mod extract;
mod metrics;
mod middleware;
mod server;
mod state;
mod subscription_listener;
mod tasks;
mod ui;

use std::sync::Arc;

use axum::Router;
use axum::middleware::{from_fn_with_state, map_response};
use axum::routing::get;
use tokio::net::TcpListener;

use crate::node::Node;
pub use config::HttpConfig;
use middleware::{body_timeout, fallback, security};
use state::AppState;

pub async fn serve(listener: TcpListener, node: Arc<Node>, config: HttpConfig) -> std::io::Result<()> {
    let state = Arc::new(AppState::new(node, config));
    let router = build_router(&state);
    let listener = listener.into_std()?;
    server::run_on_dedicated_thread(async move {
        tokio::select! {
            result = server::accept_connections(TcpListener::from_std(listener)?, router, &state.config) => result,
            never = state.authenticator.close_idle_connections_forever() => never,
            never = state.subscription_listener.clone().listen_forever(&state.node.server) => never,
        }
    })
    .await
}

fn build_router(state: &Arc<AppState>) -> Router {
    let router = tasks::build_router()
        .merge(api::build_router())
        .merge(ui::build_router())
        .route("/metrics", get(metrics::get_metrics))
        .fallback(fallback::handle_not_found)
        .with_state(state.clone());
    // The last layer is the outermost.
    Router::new()
        .fallback_service(router)
        .layer(map_response(fallback::describe_method_not_allowed))
        .layer(from_fn_with_state(state.clone(), body_timeout::apply_body_timeout))
        .layer(from_fn_with_state(state.clone(), security::enforce_origin_policy))
}
