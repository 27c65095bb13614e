//! Starts and stops the daemon's services.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use sd_notify::NotifyState;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::SetOnce;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use crate::executor::script::{ProcessPool, ScriptCapabilities};
use crate::modules::directory::ModuleDirectory;
use crate::node::{Node, lease, run_periodically, startup};
use crate::postgres::config::settings::Settings;
use crate::postgres::pool::job_connections::JobConnectionPool;
use crate::store::migrate::Release;
use crate::{executor, http, maintenance, modules, scheduler, store, worker};

/// How long a stopping node waits for the database to release its runs and deregister it. After this timeout, the runs
/// are recovered by a takeover.
const DEREGISTER_TIMEOUT: Duration = Duration::from_secs(5);

pub struct DaemonConfig {
    pub settings: Settings,
    pub modules_directory: Option<PathBuf>,
    pub worker_count: usize,
    pub script_concurrency: usize,
    /// The limit on job connections. `None` means one per worker slot.
    pub max_connections: Option<usize>,
    pub lease_duration: Duration,
    pub grace_period: Duration,
    /// `None`, here or in `audit_retention`, keeps the period that earlier nodes configured.
    pub retention: Option<Duration>,
    pub audit_retention: Option<Duration>,
    /// The failure handler for jobs that have none.
    pub default_failure_handler: Option<String>,
    pub max_params_bytes: u64,
    pub file_limits: modules::loader::FileLimits,
    pub run_limits: executor::ExecutorLimits,
    pub script_capabilities: ScriptCapabilities,
    pub http_config: http::HttpConfig,
}

/// Runs the daemon until SIGTERM, SIGINT or a fatal error, such as a newer schema.
pub async fn run(config: DaemonConfig, admin_listener: TcpListener) -> anyhow::Result<()> {
    let [mut terminate, mut interrupt, mut hangup] =
        [signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?, signal(SignalKind::hangup())?];
    let (node, receivers) = Node::new(config.settings);
    tracing::info!(node = node.name, admin = %admin_listener.local_addr()?, "pgjobd {} starting", env!("CARGO_PKG_VERSION"));

    // The producers stop first, so that a node that is shutting down queues no new runs.
    let mut producers = JoinSet::new();
    producers.spawn(run_periodically(node.clone(), scheduler::Rescheduler::default()));
    producers.spawn(run_periodically(node.clone(), scheduler::TickScheduler::new(&node)));
    producers.spawn(run_periodically(
        node.clone(),
        maintenance::HistoryPruner::new(config.retention, config.audit_retention),
    ));
    producers.spawn(run_periodically(node.clone(), maintenance::LoginChecker::default()));
    producers.spawn(run_periodically(node.clone(), maintenance::SyntaxChecker::default()));
    producers.spawn(run_periodically(node.clone(), maintenance::ObservedChangeSubmitter));
    producers.spawn(run_periodically(node.clone(), maintenance::TruncationDetector));
    producers.spawn(run_periodically(node.clone(), maintenance::AlertMonitor));
    producers.spawn(run_periodically(node.clone(), maintenance::CacheReconciler));
    producers.spawn(run_periodically(node.clone(), maintenance::ObsoleteOutputCleaner));
    producers.spawn(run_periodically(node.clone(), maintenance::RemovedJobCleaner));
    producers.spawn(run_periodically(node.clone(), maintenance::RoleReconciler));
    producers.spawn(run_periodically(node.clone(), startup::UpgradeFinisher));
    let directory = config.modules_directory.map(|path| ModuleDirectory::new(path, config.file_limits));
    producers.spawn(maintenance::Reloader { node: node.clone(), directory, requests: receivers.reload_requests }.run());

    // A service ends only with a fatal error.
    let mut services = JoinSet::<anyhow::Error>::new();
    let mut maintenance_tasks = JoinSet::new();
    maintenance_tasks.spawn(run_periodically(node.clone(), maintenance::DeferredRunStager));
    maintenance_tasks.spawn(run_periodically(node.clone(), maintenance::ClosedLaneCanceler));
    maintenance_tasks.spawn(run_periodically(node.clone(), maintenance::DeadNodeRescuer));
    maintenance_tasks.spawn(notify_watchdog());
    let newer_schema_error = SetOnce::new().into();
    let heartbeat = lease::Heartbeat {
        node: node.clone(),
        worker_count: config.worker_count,
        lease_duration: config.lease_duration,
        max_text_bytes: config.file_limits.text_bytes,
        max_params_bytes: config.max_params_bytes,
        default_failure_handler: config.default_failure_handler,
        release: Release::current(),
        newer_schema_error: Arc::clone(&newer_schema_error),
    };
    services.spawn(async move { newer_schema_error.wait().await.clone().into() });
    services.spawn(async { heartbeat.run().await.into() });
    let http_server = http::serve(admin_listener, node.clone(), config.http_config);
    services.spawn(async { anyhow!("the HTTP server on the admin port has stopped: {:?}", http_server.await) });

    let (draining, grace_expired) = (CancellationToken::new(), CancellationToken::new());
    let slot_count = worker::count_worker_slots(config.worker_count);
    let mut worker = tokio::spawn(
        worker::WorkerService {
            node: node.clone(),
            cursor_receiver: receivers.cursors,
            worker_count: config.worker_count,
            script_concurrency: config.script_concurrency,
            job_connections: JobConnectionPool::new(node.server.clone(), config.max_connections.unwrap_or(slot_count)),
            // With /proc/self/exe, script processes run this binary even after an upgrade has replaced the file.
            script_processes: ProcessPool::new("/proc/self/exe".into(), config.run_limits, slot_count),
            script_capabilities: config.script_capabilities,
            draining: draining.clone(),
            grace_expired: grace_expired.clone(),
        }
        .run(),
    );
    let _ = sd_notify::notify(&[NotifyState::Ready]);

    let exit_result = loop {
        tokio::select! {
            _ = terminate.recv() => break Ok(()),
            _ = interrupt.recv() => break Ok(()),
            _ = hangup.recv() => node.wakeups.reload.notify_one(),
            Some(reason) = services.join_next() => break Err(reason.unwrap_or_else(anyhow::Error::from)),
            Some(join_result) = producers.join_next() => break Err(anyhow!("a service has stopped: {join_result:?}")),
            Some(join_result) = maintenance_tasks.join_next() => break Err(anyhow!("a service has stopped: {join_result:?}")),
            join_result = &mut worker => return join_result.context("the worker has stopped"),
        }
    };

    let _ = sd_notify::notify(&[NotifyState::Stopping]);
    tracing::info!("stopping: running jobs have {} to finish", humantime::format_duration(config.grace_period));
    producers.abort_all();
    draining.cancel();
    let grace_deadline = Instant::now() + config.grace_period;
    let is_drained = tokio::select! {
        _ = &mut worker => true,
        () = sleep_until(grace_deadline) => false,
        _ = terminate.recv() => false,
        _ = interrupt.recv() => false,
    };
    // Without a lease the runs cannot be released, so another node takes them over when the lease expires.
    if let Some(lease) = node.get_lease() {
        let deregister = async {
            if !is_drained {
                grace_expired.cancel();
                let _ = (&mut worker).await;
            }
            services.shutdown().await;
            store::nodes::deregister_node(&node.db, lease.node_id, true).await
        };
        let _ = timeout(DEREGISTER_TIMEOUT, deregister).await;
    }
    worker.abort();
    exit_result
}

/// Notifies systemd's watchdog that the event loop is responsive. A database outage must not cause a restart.
async fn notify_watchdog() {
    let Some(watchdog_timeout) = sd_notify::watchdog_enabled() else { return std::future::pending().await };
    loop {
        let _ = sd_notify::notify(&[NotifyState::Watchdog]);
        sleep(watchdog_timeout / 3).await;
    }
}
