//! The daemon's own queries, one file per subject. An operation that must be atomic is one call of a function in `sql/`.

pub mod attempts;
mod columns;
pub mod events;
mod ids;
pub mod lock_holders;
pub mod logins;
pub mod migrate;
pub mod modules;
pub mod nodes;
pub mod pipelines;
pub mod queue;
pub mod retention;
pub mod schedules;
pub mod syntax_checks;
