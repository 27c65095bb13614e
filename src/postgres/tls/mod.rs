//! TLS for connections to PostgreSQL, by the rules of libpq.

mod certificate;
pub(super) mod channel_binding;
pub(super) mod client_config;
mod pem;
mod provider;
pub(super) mod revocation;
mod verifier;
