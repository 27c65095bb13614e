//! The client-side timeout that detects an unresponsive server.

use std::time::Duration;

use super::error::{Error, ErrorKind, Result};

/// How long after `statement_timeout` a server is considered unresponsive.
const RESPONSE_GRACE_PERIOD: Duration = Duration::from_secs(5);

/// Fails with `Unavailable` if `query` outlasts `statement_timeout` by more than [`RESPONSE_GRACE_PERIOD`].
pub(super) async fn run_with_timeout<T>(
    statement_timeout: Option<Duration>,
    query: impl Future<Output = Result<T>>,
) -> Result<T> {
    let Some(statement_timeout) = statement_timeout else { return query.await };
    let timeout_error = |_| Error::new(ErrorKind::Unavailable, "the database does not answer");
    tokio::time::timeout(statement_timeout + RESPONSE_GRACE_PERIOD, query).await.map_err(timeout_error)?
}
