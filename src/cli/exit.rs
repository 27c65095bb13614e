//! The exit codes that docs/command-line.md specifies.

use std::process::ExitCode;

use crate::client::runs::RunState;
use crate::client::{self, ErrorKind};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ExitStatus {
    Success = 0,
    /// The run failed, a check failed, or the request was rejected.
    Failure = 1,
    /// The arguments are invalid. clap reports most such errors itself.
    Usage = 2,
    NotFound = 3,
    NoDatabase = 4,
    Forbidden = 5,
    /// The run was canceled or skipped.
    Canceled = 6,
    TimedOut = 7,
    /// Standard output was closed before the run's outcome was known. Shells use this code for SIGPIPE.
    BrokenPipe = 141,
}

impl ExitStatus {
    /// Maps the state of a run after a wait. An unfinished run means that the wait timed out.
    pub fn from_state(state: RunState) -> ExitStatus {
        match state {
            RunState::Succeeded => ExitStatus::Success,
            RunState::Failed => ExitStatus::Failure,
            RunState::Canceled | RunState::Skipped => ExitStatus::Canceled,
            RunState::Waiting | RunState::Running => ExitStatus::TimedOut,
        }
    }

    pub fn from_error(error: &anyhow::Error) -> ExitStatus {
        match error.downcast_ref::<client::Error>().map(|error| error.kind) {
            Some(ErrorKind::NotFound) => ExitStatus::NotFound,
            Some(ErrorKind::Unavailable) => ExitStatus::NoDatabase,
            Some(ErrorKind::Forbidden) => ExitStatus::Forbidden,
            Some(ErrorKind::Timeout) => ExitStatus::TimedOut,
            _ => ExitStatus::Failure,
        }
    }
}

impl From<ExitStatus> for ExitCode {
    fn from(status: ExitStatus) -> ExitCode {
        ExitCode::from(status as u8)
    }
}
