//! The deadline for receiving a request body.

use std::io;
use std::sync::Arc;

use axum::body::{Body, HttpBody};
use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use futures_util::{StreamExt, stream};
use tokio::time::{Instant, timeout_at};

use crate::http::state::AppState;

pub async fn apply_body_timeout(State(state): State<Arc<AppState>>, request: Request, next: Next) -> Response {
    let deadline = Instant::now() + state.config.timeout;
    next.run(request.map(|body| with_deadline(body, deadline))).await
}

fn with_deadline(body: Body, deadline: Instant) -> Body {
    if body.is_end_stream() {
        return body;
    }
    Body::from_stream(stream::try_unfold(body.into_data_stream(), move |mut chunks| async move {
        let to_timeout_error = |_| io::Error::new(io::ErrorKind::TimedOut, "timed out after --admin-timeout");
        let chunk = timeout_at(deadline, chunks.next()).await.map_err(to_timeout_error)?;
        let chunk = chunk.transpose().map_err(io::Error::other)?;
        io::Result::Ok(chunk.map(|chunk| (chunk, chunks)))
    }))
}
