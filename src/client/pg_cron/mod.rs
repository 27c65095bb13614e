//! Migration from pg_cron: imports its jobs as the module `pg_cron`, and then switches over to them.
//!
//! A job's uuid is derived from its `jobid`, and its `module` holds a hash of the imported definition. No other state
//! is stored, and every step is idempotent.

mod import;
mod migration;
pub mod schedule;
mod switch;

pub use migration::{ImportEntry, PgCronMigration};
pub use switch::SwitchDirection;
