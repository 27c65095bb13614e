//! The ways in which a script's call or attempt ends abnormally.

use super::process::ProcessExited;
use crate::domain::attempt::{AttemptResult, Outcome};
use crate::executor::error::classify_error;
use crate::postgres::Error;
use crate::script_runtime::protocol::CallError;

/// Why a call returns no value.
pub enum CallFailure {
    /// An error that is thrown in the script, which may catch it.
    Throw(CallError),
    /// The attempt must end with this result.
    Abort(AttemptResult),
}

impl CallFailure {
    pub fn from_message(message: impl Into<String>) -> CallFailure {
        CallFailure::Throw(CallError { message: message.into(), code: None })
    }
}

impl From<Error> for CallFailure {
    fn from(error: Error) -> CallFailure {
        match classify_error(&error) {
            result if result.outcome != Outcome::Failed || error.is_session_timeout() => CallFailure::Abort(result),
            _ => CallFailure::Throw(CallError { message: error.to_string(), code: error.code().map(str::to_owned) }),
        }
    }
}

pub fn classify_exit(exit: ProcessExited) -> AttemptResult {
    AttemptResult::with_error(if exit.was_killed { Outcome::Lost } else { Outcome::Failed }, exit)
}

/// Why an attempt ended before its script function returned.
pub enum AttemptError {
    ProcessExited(ProcessExited),
    /// The attempt ended with this result while the script was still executing.
    Aborted(AttemptResult),
}

impl From<ProcessExited> for AttemptError {
    fn from(exit: ProcessExited) -> AttemptError {
        AttemptError::ProcessExited(exit)
    }
}
