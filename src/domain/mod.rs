//! Types and rules, with no I/O.

pub mod attempt;
pub mod claim_planner;
pub mod display;
pub mod ids;
pub mod notification;
pub mod quantity;
pub mod schedule;
pub mod sql_statement;
pub mod suggest;
pub mod tick;
pub mod time;
pub mod timestamp;
