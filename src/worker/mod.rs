//! Claims runs, executes them on a fixed number of workers, and records their completions.
//!
//! ```text
//! notifications, poller ──▶ dispatcher ──▶ a task per batch (executor) ──▶ completer ──▶ database
//!                               ▲                ▲ cancellation_watcher        │
//!                               └──────────────────────────────────────────────┘ a lane has a free slot
//! ```

mod cancellation_watcher;
mod completer;
mod dispatcher;
mod event;
mod panics;
mod poller;
mod prewarm;
mod rescuer;
mod running_batches;
mod slots;

use std::sync::Arc;
use std::time::Duration;

use cancellation_watcher::CancellationWatcher;
use dispatcher::{Dispatcher, DispatcherInputs};
use panics::propagate_panic;
use poller::QueuePoller;
use running_batches::RunningBatches;
pub use slots::count_worker_slots;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::domain::notification::QueueCursor;
use crate::executor::script::{ProcessPool, ScriptCapabilities, ScriptSlotPool};
use crate::executor::{BatchExecutor, ReportSender};
use crate::node::{Node, run_periodically};
use crate::postgres::pool::job_connections::JobConnectionPool;

/// This interval plus a connection's idle timeout must stay below the five seconds that DROP DATABASE waits.
const IDLE_SWEEP_INTERVAL: Duration = Duration::from_millis(500);

pub struct WorkerService {
    pub node: Arc<Node>,
    pub cursor_receiver: mpsc::Receiver<QueueCursor>,
    pub worker_count: usize,
    pub script_concurrency: usize,
    pub job_connections: JobConnectionPool,
    pub script_processes: ProcessPool,
    pub script_capabilities: ScriptCapabilities,
    /// Once this token is canceled, no more runs are claimed.
    pub draining: CancellationToken,
    /// Once this token is canceled, running attempts are aborted and their runs are released.
    pub grace_expired: CancellationToken,
}

impl WorkerService {
    /// Returns when the service has been drained and every completion has been recorded.
    pub async fn run(self) {
        let (event_sender, event_receiver) = mpsc::unbounded_channel();
        let (donation_sender, donation_receiver) = mpsc::unbounded_channel();
        let (reports, report_receiver) = ReportSender::new();
        let (node, job_connections) = (self.node, self.job_connections);
        let batch_executor = Arc::new(BatchExecutor::new(
            node.db.clone(),
            job_connections.clone(),
            self.script_processes,
            ScriptSlotPool::new(self.script_concurrency),
            self.script_capabilities,
            reports.clone(),
            donation_sender,
        ));
        let running_batches = RunningBatches::default();

        let mut tasks = JoinSet::new();
        tasks.spawn(completer::run(node.clone(), reports.clone(), report_receiver, event_sender.clone()));
        tasks.spawn(run_periodically(node.clone(), QueuePoller { event_sender: event_sender.clone() }));
        tasks.spawn(run_periodically(node.clone(), CancellationWatcher::new(running_batches.clone())));
        tasks.spawn(prewarm::run(node.clone(), batch_executor.clone(), self.worker_count));
        tasks.spawn(close_idle_resources(batch_executor.clone()));
        tasks.spawn(validate_idle_connections(job_connections));

        let dispatcher =
            Dispatcher::new(node.clone(), batch_executor, reports, running_batches, self.worker_count, event_sender);
        tasks.spawn(rescuer::run(node, dispatcher.in_flight_claims.clone()));
        let inputs = DispatcherInputs {
            cursor_receiver: self.cursor_receiver,
            event_receiver,
            donation_receiver,
            draining: self.draining,
            grace_expired: self.grace_expired,
        };
        tokio::select! {
            () = dispatcher.run(inputs) => {}
            Some(join_result @ Err(_)) = tasks.join_next() => propagate_panic(join_result),
        }
    }
}

async fn close_idle_resources(batch_executor: Arc<BatchExecutor>) {
    loop {
        tokio::time::sleep(IDLE_SWEEP_INTERVAL).await;
        batch_executor.close_idle_resources();
    }
}

async fn validate_idle_connections(job_connections: JobConnectionPool) {
    loop {
        tokio::time::sleep(IDLE_SWEEP_INTERVAL).await;
        job_connections.validate_idle().await;
    }
}
