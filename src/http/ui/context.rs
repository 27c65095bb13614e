//! The per-request data that every page is rendered with.

use std::sync::Arc;

use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use chrono_tz::Tz;
use maud::{Markup, html};

use super::shell::render_shell;
use crate::client::Client;
use crate::client::nodes::InstallationStatus;
use crate::http::auth::{Caller, get_bearer_token};
use crate::http::state::AppState;

/// The context of one page request. The extractor responds with the shell if the request has no token.
pub struct PageContext {
    pub client: Client,
    pub status: InstallationStatus,
    /// The browser's time zone, from the `time-zone` header.
    pub timezone: Tz,
}

impl FromRequestParts<Arc<AppState>> for PageContext {
    type Rejection = Response;

    async fn from_request_parts(parts: &mut Parts, state: &Arc<AppState>) -> Result<PageContext, Response> {
        if get_bearer_token(&parts.headers).is_none() {
            return Err(render_shell(&parts.headers));
        }
        let client = Caller::from_request_parts(parts, state).await.map_err(IntoResponse::into_response)?.client;
        let status = client.get_status().await.map_err(IntoResponse::into_response)?;
        let timezone = parts.headers.get("time-zone").and_then(|value| value.to_str().ok()?.parse().ok());
        Ok(PageContext { client, status, timezone: timezone.unwrap_or(Tz::UTC) })
    }
}

impl PageContext {
    /// Wraps `content` in the page container. `section` is the path of the navigation tab to highlight.
    pub fn render_layout(&self, section: &str, title: &str, content: Markup) -> Markup {
        html! {
            div #page data-title=(title) data-section=(section) data-role=(self.status.role) {
                @if let Some(pause_reason) = &self.status.paused {
                    div #pause_reason .notice.warn role="status" {
                        p { strong { "No run starts: " } (pause_reason) }
                        @if self.status.administrator { button data-post="/api/resume" { "Resume" } }
                    }
                }
                (content)
            }
        }
    }
}
