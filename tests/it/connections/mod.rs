//! Connection settings, TLS and poolers: docs/connections.md.

pub mod login;
pub mod poolers;
pub mod settings;
pub mod tls;
pub mod tls_algorithms;
