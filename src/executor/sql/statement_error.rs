//! Attributes the error of a SQL attempt to the job, to its execution mode, or to pgjobd's own statements.

use crate::domain::attempt::{AttemptResult, Outcome};
use crate::executor::error::classify_error;
use crate::executor::source_cache::starts_with_any;
use crate::postgres::Error;
use crate::store::attempts::INTERRUPTED;

/// The statement cannot run inside a transaction block.
pub const ACTIVE_SQL_TRANSACTION: &str = "25001";
/// A routine executed COMMIT or ROLLBACK inside a transaction block.
const INVALID_TRANSACTION_TERMINATION: &str = "2D000";
/// The statement uses an enum value that the same transaction added.
const UNSAFE_NEW_ENUM_VALUE_USAGE: &str = "55P04";
const LOCK_NOT_AVAILABLE: &str = "55P03";
const TRANSACTION_TIMEOUT: &str = "25P04";

/// Identifies a statement that was sent to the server, so that each response can be attributed to its statement.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum QueuedStatement {
    Internal,
    User(usize),
    CommitMarker,
    Commit,
}

/// An error, with the statement that raised it if that is known.
pub struct StatementError {
    pub error: Error,
    pub origin: Option<QueuedStatement>,
}

impl From<Error> for StatementError {
    fn from(error: Error) -> StatementError {
        StatementError { error, origin: None }
    }
}

impl StatementError {
    /// Returns whether `statement`, which raised this error, may succeed outside a transaction block.
    pub fn needs_own_transaction(&self, statement: &str) -> bool {
        match self.error.code() {
            Some(ACTIVE_SQL_TRANSACTION | UNSAFE_NEW_ENUM_VALUE_USAGE) => true,
            Some(INVALID_TRANSACTION_TERMINATION) => starts_with_any(statement, &["call", "do"]),
            _ => false,
        }
    }

    /// Returns the attempt's result, unless the job is known to have caused the error. `dataset_query` is the index of
    /// the statement that runs inside `_store_query_rows`, and `exactly_once` is whether the error rolled back every
    /// statement of the job.
    pub fn classify_external(&self, dataset_query: Option<usize>, exactly_once: bool) -> Option<AttemptResult> {
        let (error, is_commit_marker) = (&self.error, self.origin == Some(QueuedStatement::CommitMarker));
        let is_dataset_query = dataset_query.is_some_and(|index| self.origin == Some(QueuedStatement::User(index)));
        let may_involve_queue = exactly_once && (self.origin == Some(QueuedStatement::Commit) || is_dataset_query);
        if is_commit_marker && error.code() == Some(LOCK_NOT_AVAILABLE) {
            let message = "an open transaction, such as one that has canceled this run, locked its row for over 1 s";
            Some(AttemptResult::with_error(Outcome::Interrupted, message))
        } else if (is_commit_marker && error.is_serialization_failure())
            || (may_involve_queue && error.is_dependency_cycle())
        {
            Some(AttemptResult::with_error(Outcome::Interrupted, format!("its transaction was rolled back: {error}")))
        } else if is_dataset_query && error.code() == Some(INTERRUPTED) {
            Some(classify_error(error))
        } else if error.is_session_timeout() && error.code() != Some(TRANSACTION_TIMEOUT) {
            // A SQL job's connection is idle only while it waits for the daemon.
            Some(AttemptResult::with_error(Outcome::Lost, Error::ConnectionLost(error.to_string())))
        } else {
            None
        }
    }
}
