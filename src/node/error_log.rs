//! Rate-limits the warnings of a loop that keeps failing.

use std::time::{Duration, Instant};

use crate::postgres::Error;

const WARNING_INTERVAL: Duration = Duration::from_secs(60);

/// Logs a loop's errors as a warning at most once per `WARNING_INTERVAL`, and otherwise at debug level. A database
/// outage is always logged at debug level, because the heartbeat reports it.
#[derive(Clone)]
pub struct ThrottledErrorLog {
    /// A verb phrase that follows "cannot" in the message.
    operation: &'static str,
    last_warned_at: Option<Instant>,
}

impl ThrottledErrorLog {
    pub fn new(operation: &'static str) -> ThrottledErrorLog {
        ThrottledErrorLog { operation, last_warned_at: None }
    }

    pub fn log_error(&mut self, error: &Error) {
        let is_outage = matches!(error, Error::ConnectionLost(_) | Error::Unavailable(_));
        if is_outage || self.last_warned_at.is_some_and(|warned_at| warned_at.elapsed() < WARNING_INTERVAL) {
            return tracing::debug!("cannot {}: {error}", self.operation);
        }
        self.last_warned_at = Some(Instant::now());
        tracing::warn!("cannot {}: {error}", self.operation);
    }
}
