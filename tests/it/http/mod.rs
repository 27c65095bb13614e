//! The client layer, and the admin port that is built on it.

mod api;
mod client;
mod contract;
mod cross_origin;
mod events;
mod invalid_requests;
mod limits;
mod lists;
mod metrics;
mod requests;
mod tenants;
mod tokens;
