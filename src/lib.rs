//! A job scheduler daemon for PostgreSQL. A module imports only from the rows below its own.
//!
//! | module | what it owns |
//! |---|---|
//! | [`cli`] | the subcommands, their arguments and their output |
//! | `daemon` | starting and stopping the services |
//! | `http` | the admin port: the API, the web UI and the metrics endpoint |
//! | `scheduler`, `worker`, `maintenance` | the background services, which never import each other |
//! | [`client`] | the queries and commands of a user, executed as the user's own role |
//! | [`executor`] | executing attempts of SQL and script jobs, and dry runs |
//! | [`script_runtime`] | the child process that executes scripts; the only user of V8 |
//! | [`modules`] | reading, validating and installing modules |
//! | `node` | the state that services share, the lease, the listener and periodic tasks |
//! | [`store`] | the daemon's own queries and the migrations; the functions that they call are in `sql/` |
//! | [`dev_server`] | the private PostgreSQL server of `pgjobd dev` |
//! | [`postgres`] | connection settings, TLS, the wire protocol and connection pools |
//! | [`domain`] | types and rules, with no I/O |

// The futures of the script executors nest deeply.
#![recursion_limit = "256"]

pub mod cli;
pub mod client;
mod daemon;
pub mod dev_server;
pub mod domain;
pub mod executor;
mod http;
mod maintenance;
pub mod modules;
mod node;
pub mod postgres;
mod scheduler;
pub mod script_runtime;
pub mod store;
mod worker;
