//! Script jobs: docs/scripts.md.

pub mod api;
pub mod bundles;
pub mod engine;
pub mod event_loop;
pub mod fetch;
pub mod isolation;
pub mod jobs;
pub mod limits;
pub mod modules;
pub mod secrets;
pub mod typescript;
pub mod waiting;
pub mod web_apis;
