//! Behaviour under failures: docs/guarantees.md.

pub mod chaos;
pub mod failover;
pub mod nodes;
pub mod open_transactions;
pub mod silent_connections;
