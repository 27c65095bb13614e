//! The queries and operations that the command line, the HTTP API and the web UI perform for a user.
//!
//! A [`Client`] is logged in as the user's own role and uses only the public functions and views, so PostgreSQL
//! alone enforces its permissions.

pub mod audit;
mod backend;
pub mod callable;
mod connection;
pub mod control;
mod diagnostics;
mod error;
pub mod gauges;
mod handle;
pub mod jobs;
mod json;
pub mod locks;
pub mod logs;
pub mod modules;
pub mod nodes;
pub mod output;
mod page;
mod parameter;
pub mod pg_cron;
mod pool;
mod run_filter;
mod run_state;
pub mod runs;
mod scan;
pub mod subscriptions;
mod timeout;
pub mod tokens;
pub mod topology;
mod transaction;
mod wait;
mod waiters;

pub use connection::Connection;
pub use diagnostics::ServerInfo;
pub use error::{Error, ErrorKind, Result};
pub use handle::Client;
pub use json::Json;
pub use page::Page;
pub use pool::{ClientPools, PoolLimits};
