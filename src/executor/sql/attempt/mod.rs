//! One attempt of a SQL job on its connection.

mod boundaries;
mod execution;
mod state;

pub use state::{SqlAttempt, prewarm_connection};
