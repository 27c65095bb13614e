//! The groups of flags that subcommands share.
//!
//! clap derives flag names from field names, and help text from doc comments, including a doc comment on a struct.

pub mod admin;
pub mod capabilities;
pub mod client;
pub mod daemon;
pub mod database;
pub mod format;
pub mod limits;
pub mod params;
