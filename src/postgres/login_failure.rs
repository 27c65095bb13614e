//! [`LoginFailure`]: the error of one login attempt, with the server's message, classified by whether a retry can
//! succeed.

use std::error::Error as _;
use std::io;

use rustls::{AlertDescription, CertificateError};
use tokio_postgres::error::SqlState;

pub(super) struct LoginFailure {
    pub kind: LoginFailureKind,
    pub message: String,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum LoginFailureKind {
    /// A later attempt, or another host, may succeed.
    Unavailable,
    /// No attempt can succeed until the configuration changes.
    Refused,
    /// Rejected by pg_hba.conf or by certificate verification, as with libpq. `sslmode` may allow a second attempt.
    Rejected,
}

impl LoginFailure {
    pub fn new(kind: LoginFailureKind, message: impl Into<String>) -> LoginFailure {
        LoginFailure { kind, message: message.into() }
    }

    fn from_io_error(error: &io::Error) -> LoginFailure {
        let Some(tls_error) = error.get_ref().and_then(|inner| inner.downcast_ref::<rustls::Error>()) else {
            return LoginFailure::new(LoginFailureKind::Unavailable, error.to_string());
        };
        let hint = match tls_error {
            rustls::Error::InvalidCertificate(CertificateError::UnknownIssuer) => {
                " (no certificate in sslrootcert signed the server's certificate)"
            }
            rustls::Error::InvalidCertificate(CertificateError::Revoked) => {
                " (the server's certificate, or one that signed it, has been revoked)"
            }
            rustls::Error::InvalidCertificate(CertificateError::UnknownRevocationStatus) => {
                " (an issuer in the server's certificate chain has no list in sslcrl, sslcrldir or ~/.postgresql/root.crl)"
            }
            rustls::Error::InvalidCertificate(CertificateError::Other(_)) => {
                " (the server needs an X.509 version 3 server certificate, or one that is itself in sslrootcert)"
            }
            rustls::Error::AlertReceived(AlertDescription::HandshakeFailure | AlertDescription::ProtocolVersion)
            | rustls::Error::PeerIncompatible(_)
            | rustls::Error::PeerMisbehaved(_) => {
                " (the server's TLS version, ciphers, curve or key type is not among those that pgjobd supports and \
                 the connection settings allow)"
            }
            _ => "",
        };
        // Any other error may be a limitation of rustls, in a case where libpq would encrypt.
        let kind = match tls_error {
            rustls::Error::InvalidCertificate(
                CertificateError::UnknownIssuer
                | CertificateError::Revoked
                | CertificateError::Expired
                | CertificateError::ExpiredContext { .. }
                | CertificateError::NotValidYet
                | CertificateError::NotValidYetContext { .. }
                | CertificateError::ExpiredRevocationListContext { .. },
            ) => LoginFailureKind::Rejected,
            _ => LoginFailureKind::Refused,
        };
        LoginFailure::new(kind, format!("TLS failed: {tls_error}{hint}"))
    }
}

impl From<io::Error> for LoginFailure {
    fn from(error: io::Error) -> LoginFailure {
        LoginFailure::from_io_error(&error)
    }
}

impl From<tokio_postgres::Error> for LoginFailure {
    fn from(error: tokio_postgres::Error) -> LoginFailure {
        if let Some(error) = error.as_db_error() {
            // PgBouncer reports every error as a protocol violation, so only the message distinguishes them.
            let pooler_refusal_messages = ["authentication failed", "no such", "unsupported startup", "SSL required"];
            let kind = match error.code().code().get(..2) {
                _ if *error.code() == SqlState::INVALID_AUTHORIZATION_SPECIFICATION => LoginFailureKind::Rejected,
                // In order: a wrong password; an unknown database; a missing privilege or an unknown name in `options`;
                // an invalid value in `options`.
                Some("28" | "3D" | "42" | "22") => LoginFailureKind::Refused,
                Some("08") if pooler_refusal_messages.iter().any(|substring| error.message().contains(substring)) => {
                    LoginFailureKind::Refused
                }
                _ => LoginFailureKind::Unavailable,
            };
            let detail = error.detail().map(|detail| format!(" ({detail})")).unwrap_or_default();
            return LoginFailure::new(kind, format!("{}{detail}", error.message()));
        }
        match error.source() {
            Some(cause) => match cause.downcast_ref::<io::Error>() {
                Some(cause) => LoginFailure::from_io_error(cause),
                None => LoginFailure::new(LoginFailureKind::Refused, format!("{error}: {cause}")),
            },
            None => LoginFailure::new(LoginFailureKind::Unavailable, error.to_string()),
        }
    }
}
