//! The client's error type, classified by how the caller can respond.

use crate::postgres;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, utoipa::ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = ErrorKind)]
pub enum ErrorKind {
    /// The input is invalid.
    Invalid,
    /// The input exceeds a limit.
    TooLarge,
    /// There is no valid token.
    Unauthorized,
    /// The role lacks a privilege, or cannot log in.
    Forbidden,
    /// The object does not exist, or is not visible to the role.
    NotFound,
    /// The object's state does not allow the operation.
    Conflict,
    /// The call was not executed, because too many calls are in progress.
    Busy,
    /// The query timed out and was canceled.
    Timeout,
    /// The database is unreachable or has no schema. A change may or may not have been committed.
    Unavailable,
    Internal,
}

#[derive(Debug, Clone, thiserror::Error, serde::Serialize, utoipa::ToSchema)]
#[error("{message}")]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Error {
        Error { kind, message: message.into() }
    }

    pub(super) fn missing_row() -> Error {
        Error::new(ErrorKind::Internal, "a query that must return one row returned none")
    }

    pub(super) fn run_not_found(id: i64) -> Error {
        Error::new(ErrorKind::NotFound, format!("there is no run {id}"))
    }
}

impl From<postgres::Error> for Error {
    fn from(error: postgres::Error) -> Error {
        let (kind, hint) = match (&error, error.code().unwrap_or_default()) {
            (postgres::Error::Refused(_), _) => (ErrorKind::Forbidden, ""),
            (postgres::Error::Server { message, .. }, "42501") if message.ends_with("schema pgjobd") => {
                (ErrorKind::Forbidden, "; an administrator gives access with pgjobd.grant_access(role)")
            }
            (_, "42501") => (ErrorKind::Forbidden, ""),
            (_, "42704") => (ErrorKind::NotFound, ""),
            (_, "3F000" | "42P01" | "42703" | "42883") => {
                (ErrorKind::Unavailable, "; is this the right database? pgjobd migrate installs or upgrades the schema")
            }
            (_, "23505" | "42710" | "42809" | "42P09" | "55000") => (ErrorKind::Conflict, ""),
            (_, "57014" | "55P03") => (ErrorKind::Timeout, ""),
            (_, code) if code.starts_with("54") => (ErrorKind::TooLarge, ""),
            (_, code) if code.starts_with("22") || code.starts_with("23") => (ErrorKind::Invalid, ""),
            _ if error.is_transient() => (ErrorKind::Unavailable, ""),
            _ => (ErrorKind::Internal, ""),
        };
        Error::new(kind, format!("{error}{hint}"))
    }
}

impl From<tokio_postgres::Error> for Error {
    fn from(error: tokio_postgres::Error) -> Error {
        postgres::Error::from(error).into()
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Error {
        Error::new(ErrorKind::Internal, format!("cannot decode the query result: {error}"))
    }
}
