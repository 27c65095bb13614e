//! Starting, reloading and stopping a node: docs/daemon.md.

pub mod dev;
pub mod dev_server;
pub mod lifecycle;
