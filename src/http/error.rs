//! Converts client errors to HTTP responses.

use axum::Json;
use axum::http::header::{RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};

use crate::client::{Error, ErrorKind};

pub fn get_status_code(kind: ErrorKind) -> StatusCode {
    match kind {
        ErrorKind::Invalid => StatusCode::BAD_REQUEST,
        ErrorKind::Unauthorized => StatusCode::UNAUTHORIZED,
        ErrorKind::Forbidden => StatusCode::FORBIDDEN,
        ErrorKind::NotFound => StatusCode::NOT_FOUND,
        ErrorKind::Conflict => StatusCode::CONFLICT,
        ErrorKind::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
        ErrorKind::Internal => StatusCode::INTERNAL_SERVER_ERROR,
        ErrorKind::Busy | ErrorKind::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        ErrorKind::Timeout => StatusCode::GATEWAY_TIMEOUT,
    }
}

/// Builds a response with `body` and the status code and headers for `error`.
pub fn build_error_response(error: &Error, body: impl IntoResponse) -> Response {
    let mut response = (get_status_code(error.kind), body).into_response();
    let mut set_header = |name, value| drop(response.headers_mut().insert(name, HeaderValue::from_static(value)));
    match error.kind {
        ErrorKind::Unauthorized => set_header(WWW_AUTHENTICATE, "Bearer"),
        ErrorKind::Busy | ErrorKind::Unavailable => set_header(RETRY_AFTER, "1"),
        ErrorKind::Internal => tracing::warn!(error = error.message, "request failed"),
        _ => {}
    }
    response
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        build_error_response(&self, Json(&self))
    }
}
