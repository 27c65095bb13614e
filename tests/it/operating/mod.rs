//! Backups and server configurations: docs/operating.md.

pub mod restore;
pub mod server_settings;
