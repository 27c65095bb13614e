//! Maps database errors to attempt results.

use crate::domain::attempt::{AttemptResult, Outcome};
use crate::postgres::Error;
use crate::store::attempts;

/// Returns the attempt result for an `error` that the job's own code did not raise.
pub(super) fn classify_error(error: &Error) -> AttemptResult {
    let outcome = match (error, error.code()) {
        (Error::ConnectionLost(_) | Error::Unavailable(_), _) | (_, Some(attempts::SUPERSEDED)) => Outcome::Lost,
        // Only the first line is kept: the CONTEXT lines name only pgjobd's own functions.
        (_, Some(attempts::INTERRUPTED)) => {
            return AttemptResult::with_error(
                Outcome::Interrupted,
                error.to_string().lines().next().unwrap_or_default(),
            );
        }
        _ => Outcome::Failed,
    };
    AttemptResult::with_error(outcome, error)
}
