//! Integration tests, which run the pgjobd binary against real PostgreSQL servers.

mod cli;
mod connections;
mod daemon;
mod docs;
mod error_messages;
mod events;
mod executor;
mod fuzz;
mod guarantees;
mod http;
mod jobs;
mod map_reduce;
mod modules;
mod operating;
mod pipelines;
mod roles;
mod runs;
mod schedules;
mod scripts;
mod support;
mod ui;
mod upgrades;
