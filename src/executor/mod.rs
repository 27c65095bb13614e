//! Executes a batch of claimed runs, and reports each attempt's result to the completer.
//!
//! Every run of a batch is reported exactly once, as `Returned` if it did not start. A failed job is an
//! `AttemptResult`, not a Rust error.

pub mod allowed_host;
mod batch;
mod batch_executor;
mod completer_handle;
mod connections;
pub mod dry_run;
mod encoding;
mod error;
mod logger;
mod login_problems;
mod reports;
mod resources;
mod results;
pub mod rows;
mod run_loader;
pub mod script;
pub mod secret_mask;
mod source_cache;
mod sql;
pub mod transaction_control;

pub use batch::{Batch, BatchTiming, StopSignal};
pub use batch_executor::{BatchExecutor, execute_batch};
pub(crate) use encoding::StorageEncoding;
pub use reports::{Report, ReportSender};
pub use resources::ExecutorLimits;
pub use script::SlotDonation;
