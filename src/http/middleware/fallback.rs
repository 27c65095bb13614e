//! The responses to requests that match no route (404) or no method (405).

use axum::Json;
use axum::http::header::{ACCEPT, ALLOW};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};

use crate::client::{Error, ErrorKind};
use crate::http::ui::render_shell;

/// Responds with 404. A browser receives the web UI's shell, whose script repeats the request and displays the error.
pub async fn handle_not_found(headers: HeaderMap) -> Response {
    let accept_header = headers.get(ACCEPT).and_then(|value| value.to_str().ok());
    if accept_header.is_some_and(|media_types| media_types.contains("text/html")) {
        return (StatusCode::NOT_FOUND, render_shell(&headers)).into_response();
    }
    Error::new(ErrorKind::NotFound, "there is no such path; /api/openapi.json lists the API's").into_response()
}

/// Adds a JSON body to the router's 405 response. This layer must wrap the entire router, which sets `Allow` after its
/// own layers have run.
pub async fn describe_method_not_allowed(response: Response) -> Response {
    let Some(allow_header) =
        response.headers().get(ALLOW).filter(|_| response.status() == StatusCode::METHOD_NOT_ALLOWED)
    else {
        return response;
    };
    let methods = allow_header.to_str().unwrap_or_default().replace(',', ", ");
    let error = Error::new(ErrorKind::Invalid, format!("this path accepts only {methods}"));
    (response.status(), [(ALLOW, allow_header.clone())], Json(error)).into_response()
}
