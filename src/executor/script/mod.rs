//! The daemon's side of script jobs, which V8 executes in child processes. `script_runtime` is the child's side.
//!
//! `attempt` has the one event loop and call dispatcher, and is generic over a `RunBackend`. `classic_runs` and
//! `module_runs` drive it for claimed runs with `QueueBackend`, and `dry_run` for `pgjobd try` with `DryRunBackend`.

mod analysis;
pub mod analyzer;
mod attempt;
mod backend;
mod channel;
mod classic_runs;
mod context;
mod database;
mod dry_run;
mod dry_run_backend;
mod error;
mod http_client;
mod module_graph;
mod module_pool;
mod module_runs;
mod pinned_imports;
pub mod process;
mod process_pool;
mod queue;
mod queue_backend;
mod resources;
mod router;
mod run_group;
mod script_slots;
mod secrets;
mod shared_process;
mod waiting;

pub(super) use dry_run::execute_dry_run;
pub use dry_run_backend::LocalModuleLoader;
pub use http_client::HttpClient;
pub use module_graph::resolve_specifier;
pub use process_pool::ProcessPool;
pub(super) use queue::execute_runs;
pub(super) use resources::ScriptResources;
pub use resources::{ScriptCapabilities, SlotDonation};
pub use script_slots::ScriptSlotPool;
pub use secrets::SecretStore;
