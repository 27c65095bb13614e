//! The error type of connections and queries.

#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    /// The server rejected the statement. The connection is still usable, unless [`Error::is_session_timeout`] is true.
    #[error("{message}")]
    Server { code: String, message: String, position: Option<usize> },
    /// The login was refused, and retrying cannot succeed until the configuration changes.
    #[error("{0}")]
    Refused(String),
    #[error("the schema pgjobd has version {found}, and this pgjobd knows only up to {known}; upgrade it")]
    NewerSchema { found: i32, known: i32 },
    /// No connection is currently available, so the statement was not sent.
    #[error("{0}")]
    Unavailable(String),
    /// The connection failed or timed out, so the statement may or may not have taken effect.
    #[error("lost the connection to the database: {0}")]
    ConnectionLost(String),
}

impl Error {
    pub(super) fn from_server_fields(
        code: &str,
        message: &str,
        supplements: [Option<&str>; 3],
        position: Option<usize>,
    ) -> Error {
        let mut message = message.to_owned();
        for (label, text) in ["DETAIL", "HINT", "CONTEXT"].into_iter().zip(supplements) {
            message.extend(text.map(|text| format!("\n{label}: {text}")));
        }
        Error::Server { code: code.to_owned(), message, position }
    }

    /// Creates an `invalid_parameter_value` error for a problem in a user's SQL that pgjobd itself detects.
    pub fn invalid_parameter(message: &str) -> Error {
        Error::from_server_fields("22023", message, [None; 3], None)
    }

    /// Returns the SQLSTATE, if the server reported one.
    pub fn code(&self) -> Option<&str> {
        match self {
            Error::Server { code, .. } => Some(code),
            _ => None,
        }
    }

    /// Returns whether a retry may succeed: the cause is a lock, a conflict, insufficient resources or a failover.
    pub fn is_transient(&self) -> bool {
        self.code().is_none_or(|code| matches!(&code[..2], "40" | "53" | "55" | "57" | "58")) || self.is_read_only()
    }

    /// Whether the server closed the connection because of `idle_in_transaction_session_timeout`,
    /// `transaction_timeout` or `idle_session_timeout`. Only job connections report these with their SQLSTATE.
    pub fn is_session_timeout(&self) -> bool {
        matches!(self.code(), Some("25P03" | "25P04" | "57P05"))
    }

    /// Whether a REPEATABLE READ or SERIALIZABLE transaction conflicted with a concurrent one.
    pub fn is_serialization_failure(&self) -> bool {
        self.code() == Some("40001")
    }

    /// Whether this is a serialization failure from a cycle of read/write dependencies, which does not say whose reads
    /// and writes formed it. The server does not translate that detail.
    pub fn is_dependency_cycle(&self) -> bool {
        self.is_serialization_failure() && self.to_string().contains("DETAIL: Reason code:")
    }

    /// Whether the server rejected a write. On an internal connection, this means that the server is no longer the
    /// primary.
    pub fn is_read_only(&self) -> bool {
        self.code() == Some("25006")
    }

    /// Whether the server rejected only this statement, so that the connection can be reused.
    pub fn is_connection_reusable(&self) -> bool {
        self.code().is_some() && !self.is_read_only()
    }
}

impl From<tokio_postgres::Error> for Error {
    fn from(error: tokio_postgres::Error) -> Error {
        match error.as_db_error() {
            Some(db_error) if db_error.parsed_severity() == Some(tokio_postgres::error::Severity::Error) => {
                Error::from_server_fields(
                    db_error.code().code(),
                    db_error.message(),
                    [db_error.detail(), db_error.hint(), None],
                    None,
                )
            }
            Some(db_error) => Error::ConnectionLost(db_error.message().to_owned()),
            None => Error::ConnectionLost(format!("{:#}", anyhow::Error::from(error))),
        }
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Error {
        Error::ConnectionLost(error.to_string())
    }
}
