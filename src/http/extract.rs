//! Request extractors for the API and the web UI. Their rejections use the API's error format.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{FromRequest, FromRequestParts, Request};
use axum::http::Uri;
use axum::http::header::CONTENT_LENGTH;
use axum::http::request::Parts;
use futures_util::TryStreamExt;
use serde::de::DeserializeOwned;
use url::form_urlencoded;

use super::auth::{Caller, build_unauthorized_error, get_bearer_token};
use super::state::AppState;
use crate::client::{Error, ErrorKind, Result};

/// The allowance in a JSON body for fields other than `params`.
const MAX_ENVELOPE_BYTES: u64 = 64 << 10;

/// Query parameters with enumerated values, which are trimmed and lower-cased before parsing.
const CASE_INSENSITIVE_PARAMETERS: [&str; 5] = ["failed_only", "format", "health", "level", "roots"];

pub fn invalid_input_error(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Invalid, message)
}

/// Builds an error from `cause` and the expected formats, which the parsers' messages omit.
fn parse_error(cause: String) -> Error {
    invalid_input_error(format!(
        "{cause}. A body is JSON, a time is like 2030-01-31T09:00:00Z, and a duration is a number of seconds \
         except in since and until; /api/openapi.json has each field"
    ))
}

impl FromRequestParts<Arc<AppState>> for Caller {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, state: &Arc<AppState>) -> Result<Caller> {
        match (parts.extensions.get::<Caller>(), get_bearer_token(&parts.headers)) {
            (Some(authenticated), _) => Ok(authenticated.clone()),
            (None, Some(token)) => state.authenticator.authenticate(token).await,
            (None, None) => Err(build_unauthorized_error(
                "send Authorization: Bearer TOKEN; select pgjobd.create_token('name') creates a token",
            )),
        }
    }
}

pub struct Path<T>(pub T);

impl<T: DeserializeOwned + Send, S: Send + Sync> FromRequestParts<S> for Path<T> {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        let path = axum::extract::Path::from_request_parts(parts, state).await;
        path.map(|path| Path(path.0)).map_err(|rejection| invalid_input_error(rejection.body_text()))
    }
}

/// The query string. A parameter with an empty value is treated as absent.
pub struct Query<T>(pub T);

impl<T: DeserializeOwned, S: Send + Sync> FromRequestParts<S> for Query<T> {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let pairs = form_urlencoded::parse(parts.uri.query().unwrap_or_default().as_bytes());
        let pairs = pairs.filter(|(_, value)| !value.is_empty()).map(|(name, value)| {
            let is_case_insensitive = CASE_INSENSITIVE_PARAMETERS.contains(&&*name);
            (name, if is_case_insensitive { value.trim().to_lowercase().into() } else { value })
        });
        let uri = format!("/?{}", form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish());
        let uri = Uri::try_from(uri).map_err(|error| invalid_input_error(error.to_string()))?;
        axum::extract::Query::try_from_uri(&uri)
            .map(|query| Query(query.0))
            .map_err(|rejection| parse_error(rejection.body_text()))
    }
}

/// A JSON body. `Content-Type` is ignored, because `curl -d` sends a form type. An empty body is parsed as `{}`.
pub struct JsonBody<T>(pub T);

impl<T: DeserializeOwned> FromRequest<Arc<AppState>> for JsonBody<T> {
    type Rejection = Error;

    async fn from_request(request: Request, state: &Arc<AppState>) -> Result<Self> {
        let text = read_body(request, state.config.max_params_bytes + MAX_ENVELOPE_BYTES, "--max-params").await?;
        let json = Some(text.trim_start_matches('\u{feff}')).filter(|json| !json.trim().is_empty()).unwrap_or("{}");
        serde_json::from_str(json).map(JsonBody).map_err(|error| parse_error(format!("the body: {error}")))
    }
}

/// Reads a UTF-8 body of at most `max_bytes`. A larger `Content-Length` is rejected before reading. `limit_flag` is the
/// command-line flag to name in the error.
pub async fn read_body(request: Request<Body>, max_bytes: u64, limit_flag: &str) -> Result<String> {
    let check_size = |byte_count: u64| match byte_count <= max_bytes {
        true => Ok(()),
        false => Err(Error::new(
            ErrorKind::TooLarge,
            format!("the body is over {max_bytes} bytes; the daemon's {limit_flag} sets the limit"),
        )),
    };
    let content_length = request.headers().get(CONTENT_LENGTH).and_then(|value| value.to_str().ok()?.parse().ok());
    check_size(content_length.unwrap_or(0))?;
    let (mut chunks, mut body) = (request.into_body().into_data_stream(), Vec::new());
    while let Some(chunk) =
        chunks.try_next().await.map_err(|error| invalid_input_error(format!("cannot read the body: {error}")))?
    {
        check_size((body.len() + chunk.len()) as u64)?;
        body.extend_from_slice(&chunk);
    }
    String::from_utf8(body).map_err(|error| invalid_input_error(format!("the body must be UTF-8: {error}")))
}
