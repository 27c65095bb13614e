//! Observers and alerts: docs/events.md and docs/alerts.md.

pub mod alerts;
pub mod observer_chains;
pub mod observers;
