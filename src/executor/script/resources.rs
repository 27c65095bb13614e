//! The resources that only script attempts use.

use std::sync::Arc;

use tokio::sync::{mpsc, oneshot};

use super::http_client::HttpClient;
use super::module_pool::ModulePool;
use super::process_pool::ProcessPool;
use super::script_slots::ScriptSlotPool;
use super::secrets::SecretStore;
use crate::domain::notification::QueueCursor;
use crate::postgres::pool::internal::InternalPool;

/// What scripts may access outside the database.
pub struct ScriptCapabilities {
    pub http_client: HttpClient,
    pub secrets: SecretStore,
}

/// Donates the slot of a script that is blocked in `job.wait` to a run that the script depends on.
pub struct SlotDonation {
    /// The queue position to claim from.
    pub cursor: QueueCursor,
    pub wait_depth: usize,
    /// Without a worker slot, only a script slot is donated, and the claim needs a free worker.
    pub has_worker_slot: bool,
    /// Signaled when the claimed run has ended, and dropped if no run was claimed.
    pub completion_sender: oneshot::Sender<()>,
}

pub(in crate::executor) struct ScriptResources {
    pub process_pool: ProcessPool,
    pub(super) module_pool: ModulePool,
    pub script_slots: Arc<ScriptSlotPool>,
    pub capabilities: ScriptCapabilities,
    /// Enqueues the children of a map, which can take long enough to exhaust the main internal pool.
    pub map_pool: InternalPool,
    pub donation_sender: mpsc::UnboundedSender<SlotDonation>,
}

impl ScriptResources {
    /// `max_connections` is the size of the job connection pool.
    pub fn new(
        process_pool: ProcessPool,
        script_slots: Arc<ScriptSlotPool>,
        max_connections: usize,
        capabilities: ScriptCapabilities,
        map_pool: InternalPool,
        donation_sender: mpsc::UnboundedSender<SlotDonation>,
    ) -> ScriptResources {
        let module_pool = ModulePool::new(process_pool.max_idle_count, max_connections);
        ScriptResources { process_pool, module_pool, script_slots, capabilities, map_pool, donation_sender }
    }

    pub fn close_idle_processes(&self) {
        self.process_pool.close_idle_processes();
        self.module_pool.close_idle_processes();
    }
}
