//! Connections to PostgreSQL: settings, TLS, login, the wire protocol of job connections, and the pools.

mod address;
pub mod config;
pub mod connect;
mod connector;
mod error;
mod file_permissions;
pub(crate) mod listen;
mod login;
mod login_failure;
pub(crate) mod pool;
pub(crate) mod pooler;
pub(crate) mod protocol;
mod tls;
mod transport;

pub use error::Error;
