//! The web UI. Pages are rendered on the server with `maud`, which escapes every value. Page routes are read-only:
//! buttons call `/api/`.
//!
//! The UI uses no cookie, because a browser would send it to every other port of the host and with cross-site requests.
//! A page request without a token returns the shell, which contains no data. The shell's script stores the token,
//! requests the same URL with it, and polls that URL to keep the page up to date.

mod charts;
mod cluster;
mod code_view;
mod components;
mod context;
mod graph;
mod highlight;
mod job_detail;
mod job_list;
mod links;
mod run_detail;
mod run_list;
mod run_tree;
mod shell;
mod topology;

use std::sync::Arc;

use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;

use super::state::AppState;
pub use shell::render_shell;

const CSS_CONTENT_TYPE: &str = "text/css; charset=utf-8";
const JAVASCRIPT_CONTENT_TYPE: &str = "text/javascript; charset=utf-8";
/// The path, content type and content of each static file.
const ASSETS: [(&str, &str, &str); 8] = [
    ("/assets/icon.svg", "image/svg+xml", include_str!("assets/icon.svg")),
    ("/assets/base.css", CSS_CONTENT_TYPE, include_str!("assets/base.css")),
    ("/assets/pages.css", CSS_CONTENT_TYPE, include_str!("assets/pages.css")),
    ("/assets/main.js", JAVASCRIPT_CONTENT_TYPE, include_str!("assets/main.js")),
    ("/assets/actions.js", JAVASCRIPT_CONTENT_TYPE, include_str!("assets/actions.js")),
    ("/assets/dom.js", JAVASCRIPT_CONTENT_TYPE, include_str!("assets/dom.js")),
    ("/assets/page.js", JAVASCRIPT_CONTENT_TYPE, include_str!("assets/page.js")),
    ("/assets/session.js", JAVASCRIPT_CONTENT_TYPE, include_str!("assets/session.js")),
];

pub fn build_router() -> Router<Arc<AppState>> {
    let pages = Router::new()
        .route("/", get(job_list::render_page))
        .route("/counts", get(job_list::get_job_counts))
        .route("/login", get(async |headers| render_shell(&headers)))
        .route("/jobs/{job}", get(job_detail::render_page))
        .route("/jobs/{job}/form", get(job_detail::render_run_form))
        .route("/runs", get(run_list::render_page))
        .route("/runs/{id}", get(run_detail::render_page))
        .route("/topology", get(topology::render_page))
        .route("/nodes", get(cluster::render_nodes_page))
        .route("/modules", get(cluster::render_modules_page));
    ASSETS.into_iter().fold(pages, |router, (path, content_type, content)| {
        router.route(path, get(async move || ([(CONTENT_TYPE, content_type)], content)))
    })
}
