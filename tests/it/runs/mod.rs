//! Submitting, controlling and reading runs: docs/runs.md.

pub mod control;
pub mod large_params;
pub mod query_plans;
pub mod retention;
pub mod retries;
pub mod submit;
pub mod views;
