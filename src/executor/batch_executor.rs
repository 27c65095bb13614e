//! The executor's entry point: routes a batch's runs to the SQL or script executor, and prewarms their resources.

use std::sync::Arc;

use tokio::sync::mpsc;

use super::batch::{Batch, BatchTiming};
use super::reports::ReportSender;
use super::resources::ExecutorResources;
use super::script::{self, ProcessPool, ScriptCapabilities, ScriptResources, ScriptSlotPool, SlotDonation};
use super::sql;
use crate::domain::attempt::{AttemptResult, Outcome, PrewarmRequirements};
use crate::postgres::Error;
use crate::postgres::pool::InternalPools;
use crate::postgres::pool::internal::InternalPool;
use crate::postgres::pool::job_connections::JobConnectionPool;
use crate::script_runtime::limits::BATCH_START_TIMEOUT;

pub struct BatchExecutor {
    resources: ExecutorResources,
    script_resources: ScriptResources,
}

impl BatchExecutor {
    pub fn new(
        db: InternalPool,
        job_pool: JobConnectionPool,
        process_pool: ProcessPool,
        script_slots: Arc<ScriptSlotPool>,
        capabilities: ScriptCapabilities,
        report_sender: ReportSender,
        donation_sender: mpsc::UnboundedSender<SlotDonation>,
    ) -> BatchExecutor {
        let map_pool = InternalPools::new(&job_pool.connector).build_map_pool();
        let max_connections = job_pool.max_connections;
        BatchExecutor {
            resources: ExecutorResources::new(db, job_pool, process_pool.limits, report_sender),
            script_resources: ScriptResources::new(
                process_pool,
                script_slots,
                max_connections,
                capabilities,
                map_pool,
                donation_sender,
            ),
        }
    }

    pub fn get_script_slots(&self) -> &Arc<ScriptSlotPool> {
        &self.script_resources.script_slots
    }

    /// Closes the connections and processes that have exceeded their idle timeout.
    pub fn close_idle_resources(&self) {
        self.resources.job_pool.close_stale_connections();
        self.script_resources.close_idle_processes();
    }

    /// Loads the sources, and starts the processes and connections, that `requirements` list. Uses only spare capacity.
    pub async fn prewarm(&self, requirements: &[PrewarmRequirements], worker_count: usize) -> Result<(), Error> {
        let ExecutorResources { db, job_pool, source_cache, .. } = &self.resources;
        source_cache.preload(db, requirements.iter().flat_map(|requirement| &requirement.source_ids)).await?;
        for requirement in requirements {
            if requirement.has_scripts {
                self.script_resources.process_pool.prewarm(&requirement.role);
            }
            let login = self.resources.build_login(requirement.database.as_deref(), &requirement.role);
            for _ in job_pool.count_idle(&login)..requirement.source_ids.len().min(worker_count) {
                // A failed login is reported by the first run that needs the connection.
                let Ok(Some(mut session)) = job_pool.try_open_connection(&login).await else { break };
                if login.database.is_none() {
                    sql::prewarm_connection(&mut session).await?;
                }
            }
        }
        Ok(())
    }

    async fn execute_runs(&self, batch: &Batch, timing: &mut BatchTiming) {
        let resources = &self.resources;
        while let Some(source_id) = batch.peek_source_id() {
            match resources.source_cache.get(&resources.db, source_id).await {
                Ok(Some(parsed)) if parsed.source.is_script => {
                    script::execute_runs(resources, &self.script_resources, batch, &parsed, timing).await;
                }
                Ok(Some(parsed)) => sql::execute_runs(resources, batch, &parsed, timing).await,
                Ok(None) => {
                    let result =
                        AttemptResult::with_error(Outcome::Failed, "the run's text version is no longer stored");
                    for run in batch.take_runs(source_id, usize::MAX) {
                        resources
                            .completer
                            .report_attempt_result(batch, run.id, batch.clock.now(), result.clone())
                            .await;
                    }
                }
                Err(_) => resources.completer.back_off(batch, Vec::new()).await,
            }
        }
    }
}

/// Executes `batch`. Runs that have not been taken within `BATCH_START_TIMEOUT` are released to the queue.
pub async fn execute_batch(executor: &BatchExecutor, batch: &Batch) -> BatchTiming {
    let mut timing = BatchTiming::default();
    {
        let execution = executor.execute_runs(batch, &mut timing);
        if batch.len() == 1 {
            execution.await;
        } else {
            tokio::pin!(execution);
            tokio::select! {
                biased;
                () = &mut execution => {}
                () = tokio::time::sleep(BATCH_START_TIMEOUT) => {
                    executor.resources.completer.release_runs(batch, batch.take_remaining_runs());
                    execution.await;
                }
            }
        }
    }
    executor.resources.clear_login_problems().await;
    timing
}
