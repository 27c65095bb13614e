//! `pgjobd try`: executes a source once, with no daemon and no queued run, in a transaction that is never committed.
//!
//! The source's own transactions become savepoints. `DRY_RUN_SETUP_SQL` also makes the server reject any commit.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use chrono::Utc;
use tokio::sync::mpsc;

use super::batch::Batch;
use super::encoding::StorageEncoding;
use super::reports::{Report, ReportSender};
use super::resources::{ExecutorLimits, ExecutorResources};
use super::script::{self, LocalModuleLoader, ProcessPool, ScriptCapabilities, ScriptResources, ScriptSlotPool};
use super::source_cache::ParsedSource;
use super::sql;
use crate::domain::attempt::{AttemptResult, ClaimContext, ClaimedRun, LogRecord, Source, Step};
use crate::domain::ids::{FencingToken, LaneId, RunId};
use crate::domain::time::{DatabaseClock, Lease};
use crate::postgres::config::settings::Settings;
use crate::postgres::pool::InternalPools;
use crate::postgres::pool::internal::NodeConnector;
use crate::postgres::pool::job_connections::JobConnectionPool;
use crate::postgres::{Error, connect};

/// A dry run has no heartbeat, so its lease must outlast it.
const LEASE_DURATION: Duration = Duration::from_secs(365 * 86_400);

pub struct DryRun<'a> {
    /// The source's name in error messages.
    pub name: String,
    pub is_script: bool,
    pub is_typescript: bool,
    pub source_code: String,
    /// A JSON object.
    pub params: String,
    pub entry: Option<String>,
    pub limits: ExecutorLimits,
    pub capabilities: ScriptCapabilities,
    /// The path of the pgjobd binary, which is spawned as the script process.
    pub executable_path: PathBuf,
    /// Whether `fetch` may use methods other than GET and HEAD.
    pub sends_all_requests: bool,
    pub load_local_module: LocalModuleLoader<'a>,
}

/// Executes `dry_run`. A source that fails yields `Ok` with a failed result; `Err` means that it could not be started.
pub async fn execute_dry_run(
    settings: Settings,
    dry_run: DryRun<'_>,
    mut on_log_record: impl FnMut(LogRecord),
) -> Result<AttemptResult, Error> {
    // A script that uses the database gets this error from its first statement.
    connect::resolve_role(&settings).await.or_else(|error| if dry_run.is_script { Ok(()) } else { Err(error) })?;
    let (role, server) = (settings.user().into(), NodeConnector::new(settings.with_pinned_backend(), "try"));
    let (report_sender, mut report_receiver) = ReportSender::new();
    // A dry run never queries the internal pool, so the pool never connects.
    let unused_pool = InternalPools::new(&server).build_shared_pool();
    let resources = ExecutorResources {
        encoding: StorageEncoding::unrestricted(),
        ..ExecutorResources::new(
            unused_pool.clone(),
            JobConnectionPool::new(server, 1),
            dry_run.limits,
            report_sender.clone(),
        )
    };
    let process_pool = ProcessPool::new(dry_run.executable_path, dry_run.limits, 1);
    let (script_slots, donation_sender) = (ScriptSlotPool::new(1), mpsc::unbounded_channel().0);
    let script_resources =
        ScriptResources::new(process_pool, script_slots, 1, dry_run.capabilities, unused_pool, donation_sender);
    let batch = build_empty_batch(dry_run.name.clone());
    let run = ClaimedRun {
        id: RunId(0),
        attempt: 1,
        scheduled_at: batch.clock.now(),
        source_id: 0,
        role,
        runs_as_owner: true,
        params: Some(dry_run.params),
        checkpoint: None,
        step: Step::Start,
        function: dry_run.entry,
    };
    let parsed = ParsedSource::new(Source {
        id: 0,
        name: dry_run.name,
        is_script: dry_run.is_script,
        is_typescript: dry_run.is_typescript,
        text: dry_run.source_code,
    });

    let execution = async {
        if parsed.source.is_script {
            let (parsed, loader, sends_all) = (Arc::new(parsed), dry_run.load_local_module, dry_run.sends_all_requests);
            return script::execute_dry_run(&resources, &script_resources, &batch, &parsed, &run, loader, sends_all)
                .await;
        }
        let mut session =
            resources.job_pool.acquire_connection(&resources.get_login(&batch, &run.role), batch.claimed_at).await?;
        sql::dry_run::execute_dry_run(&resources, &batch, parsed, &run, &mut session).await
    };
    let mut forward_report = |report: Report| {
        report_sender.release_capacity(report.count_bytes());
        if let Report::Log(record) = report {
            on_log_record(record);
        }
    };
    tokio::pin!(execution);
    let result = loop {
        tokio::select! {
            result = &mut execution => break result,
            Some(report) = report_receiver.recv() => forward_report(report),
        }
    };
    std::iter::from_fn(|| report_receiver.try_recv().ok()).for_each(forward_report);
    result
}

fn build_empty_batch(job_name: String) -> Batch {
    let claim = ClaimContext {
        lane_id: LaneId::ONE_OFF,
        fence: FencingToken(0),
        job_name: Some(job_name),
        timeout: None,
        database: None,
        has_concurrency_limit: false,
        is_dataset: false,
        is_at_most_once: false,
        is_tick: false,
        is_at_concurrency_limit: false,
    };
    let lease = Lease::new(0, Instant::now() + LEASE_DURATION);
    Batch::new(Arc::new(claim), DatabaseClock::new(Utc::now()), Arc::new(lease), 0, Vec::new())
}
