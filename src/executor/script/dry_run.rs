//! The dry run of a script: executes its slices, children and reduce step sequentially, in one process and transaction.

use std::sync::Arc;

use super::attempt::{run_event_loop, run_until_aborted};
use super::context::{AttemptContext, build_source_message};
use super::dry_run_backend::{DryRunBackend, LocalModuleLoader};
use super::error::{AttemptError, CallFailure};
use super::module_graph::{ImportResolver, ModuleGraph};
use super::process::Process;
use super::resources::ScriptResources;
use crate::domain::attempt::{AttemptResult, ClaimedRun, Outcome, Source};
use crate::executor::batch::Batch;
use crate::executor::resources::ExecutorResources;
use crate::executor::source_cache::ParsedSource;
use crate::executor::transaction_control::CHECK_CONSTRAINTS_SQL;
use crate::postgres::Error;
use crate::script_runtime::protocol::{self, Json, MapOptions, Request, RunKey};

/// Must match the limit in `sql/internal/map/children.sql`.
const MAX_MAP_DEPTH: usize = 8;

/// Why the root run or a child has no result.
enum RunFailure {
    /// The run failed with this message. Its parent may continue.
    Failed(String),
    /// The whole dry run must end with this result.
    Aborted(AttemptResult),
}

impl From<AttemptError> for RunFailure {
    fn from(error: AttemptError) -> RunFailure {
        RunFailure::Aborted(match error {
            AttemptError::ProcessExited(exit) => AttemptResult::with_error(Outcome::Failed, exit),
            AttemptError::Aborted(result) => result,
        })
    }
}

impl From<CallFailure> for RunFailure {
    fn from(failure: CallFailure) -> RunFailure {
        match failure {
            CallFailure::Throw(error) => RunFailure::Failed(error.message),
            CallFailure::Abort(result) => RunFailure::Aborted(result),
        }
    }
}

enum StepOutput {
    Value(Option<Json>),
    Map(MapOptions),
}

/// Sequences the attempts that the queue would schedule for a run and its descendants.
struct DryRunDriver<'a> {
    context: AttemptContext<'a>,
    backend: DryRunBackend<'a>,
    process: Process,
}

pub(in crate::executor) async fn execute_dry_run(
    resources: &ExecutorResources,
    script_resources: &ScriptResources,
    batch: &Batch,
    parsed: &Arc<ParsedSource>,
    run: &ClaimedRun,
    load_local_module: LocalModuleLoader<'_>,
    sends_all_requests: bool,
) -> Result<AttemptResult, Error> {
    let process = script_resources.process_pool.acquire(&run.role, parsed.source.id).await;
    let process = process.map_err(|exit| Error::invalid_parameter(&exit.reason))?;
    let context = AttemptContext::new(resources, script_resources, batch, parsed, run);

    let mut driver =
        DryRunDriver { context, backend: DryRunBackend::new(load_local_module, sends_all_requests), process };
    let root_result = match driver.load_if_module(parsed).await {
        Ok(()) => driver.execute_run(run.function.clone(), run.params.as_deref().unwrap_or("{}"), 0).await,
        Err(failure) => Err(failure),
    };
    let AttemptContext { mut connection, mut logger, .. } = driver.context;
    let attempt_result = match root_result {
        Ok(result) if !driver.backend.is_connected => {
            AttemptResult { result, ..AttemptResult::new(Outcome::Succeeded) }
        }
        Ok(result) => match connection.execute_sql(CHECK_CONSTRAINTS_SQL, &[], false, &mut logger).await {
            Ok(_) => AttemptResult { result, ..AttemptResult::new(Outcome::Succeeded) },
            Err(error) => AttemptResult::with_error(Outcome::Failed, error),
        },
        Err(RunFailure::Failed(message)) => AttemptResult::with_error(Outcome::Failed, message),
        Err(RunFailure::Aborted(result)) => result,
    };
    connection.release().await;
    Ok(logger.finish_attempt(attempt_result).await)
}

impl ImportResolver for DryRunDriver<'_> {
    async fn find_source(&mut self, names: &[String]) -> Result<Option<(String, Arc<ParsedSource>)>, AttemptResult> {
        let found = self.backend.find_source(&mut self.context, names, names).await.map_err(|failure| {
            let message = match failure {
                CallFailure::Throw(error) => error.message,
                CallFailure::Abort(result) => result.error.unwrap_or_default(),
            };
            let message = format!("there is no file {}, and the script resources cannot be read: {message}", names[0]);
            AttemptResult::with_error(Outcome::Failed, message)
        })?;
        Ok(found.map(|(resource_name, protocol::Source { id, name, text, is_typescript })| {
            (resource_name, Arc::new(ParsedSource::new(Source { id, name, is_script: true, is_typescript, text })))
        }))
    }
}

impl DryRunDriver<'_> {
    /// Evaluates `parsed` and its imports, if it is an ES module.
    async fn load_if_module(&mut self, parsed: &Arc<ParsedSource>) -> Result<(), RunFailure> {
        let analysis = self.process.analyze(build_source_message(parsed)).await.map_err(AttemptError::from)?;
        if !analysis.clone().map_err(RunFailure::Failed)?.is_module {
            return Ok(());
        }
        let _ = parsed.analysis.set(analysis);
        let (process_pool, role) = (&self.context.script_resources.process_pool, &self.context.run.role);
        let file_name = parsed.get_name().rsplit('/').next().unwrap_or_default();
        let graph =
            ModuleGraph::resolve(process_pool, role, file_name, parsed, self).await.map_err(RunFailure::Aborted)?;
        match self.execute_attempt(&graph.build_request()).await? {
            protocol::Outcome::Failed { error, .. } => Err(RunFailure::Failed(error)),
            _ => Ok(()),
        }
    }

    /// Executes all steps of one run, and returns its result. `depth` is 0 for the root run.
    async fn execute_run(
        &mut self,
        entry: Option<String>,
        params: &str,
        depth: usize,
    ) -> Result<Option<Json>, RunFailure> {
        self.backend.map_items.clear();
        self.backend.child_results.clear();
        let options = match self.execute_step(|| protocol::Step::Start { entry: entry.clone() }, params, depth).await? {
            StepOutput::Value(result) => return Ok(result),
            StepOutput::Map(_) if depth >= MAX_MAP_DEPTH => {
                return Err(RunFailure::Failed(format!("maps nest at most {depth} deep")));
            }
            StepOutput::Map(options) => options,
        };
        self.backend.child_results = self.execute_children(&options, depth + 1).await?;

        if let Some(function) = options.on_mapped {
            self.execute_parent_step(|| protocol::Step::OnMapped { function: function.clone() }, depth).await?;
        }
        let Some(function) = options.reduce else { return Ok(None) };
        self.execute_parent_step(|| protocol::Step::Reduce { function: function.clone() }, depth).await
    }

    /// Executes a child for each map item of the current run, and returns the children's results.
    async fn execute_children(&mut self, options: &MapOptions, child_depth: usize) -> Result<Vec<Json>, RunFailure> {
        let items = std::mem::take(&mut self.backend.map_items);
        self.backend.check_item_sizes(&mut self.context, &items).await.map_err(CallFailure::from)?;
        let mut results = Vec::new();
        for (index, item) in items.into_iter().enumerate() {
            results.push(match Box::pin(self.execute_run(Some(options.map.clone()), item.get(), child_depth)).await {
                Ok(result) => result.unwrap_or_else(|| "null".into()),
                Err(RunFailure::Failed(message)) if options.continue_on_error => {
                    format!(r#"{{"success":false,"message":{},"item":{item}}}"#, serde_json::Value::from(message))
                }
                Err(RunFailure::Failed(message)) => {
                    return Err(RunFailure::Failed(format!("item {index} ({:.200}) failed: {message}", item.get())));
                }
                Err(aborted) => return Err(aborted),
            });
        }
        Ok(results)
    }

    /// Executes the `onMapped` or reduce step, which receives the root run's params and must not map again.
    async fn execute_parent_step(
        &mut self,
        build_step: impl Fn() -> protocol::Step,
        depth: usize,
    ) -> Result<Option<Json>, RunFailure> {
        let root_params = self.context.run.params.as_deref().unwrap_or("{}");
        match self.execute_step(build_step, root_params, depth).await? {
            StepOutput::Value(result) => Ok(result),
            StepOutput::Map(_) => {
                Err(RunFailure::Failed("a run can map only once; let its children map instead".into()))
            }
        }
    }

    /// Calls one script function, and repeats the call while the function returns `job.resume`.
    async fn execute_step(
        &mut self,
        build_step: impl Fn() -> protocol::Step,
        params: &str,
        depth: usize,
    ) -> Result<StepOutput, RunFailure> {
        let mut checkpoint = None;
        loop {
            let outcome = self.execute_attempt(&self.build_request(build_step(), params, checkpoint, depth)).await?;
            let rollback_result = self.backend.roll_back_open_transactions(&mut self.context).await;
            let had_open_transaction = rollback_result
                .map_err(|error| RunFailure::Aborted(AttemptResult::with_error(Outcome::Failed, error)))?;
            match outcome {
                protocol::Outcome::Failed { error, .. } => return Err(RunFailure::Failed(error)),
                _ if had_open_transaction => {
                    return Err(RunFailure::Failed("the script begins a transaction and never ends it".into()));
                }
                protocol::Outcome::Succeeded(result) => return Ok(StepOutput::Value(result)),
                protocol::Outcome::Map(options) => return Ok(StepOutput::Map(options)),
                protocol::Outcome::Resume(state) => checkpoint = Some(state),
                protocol::Outcome::NotStarted => unreachable!("a batch's first run is always started"),
            }
        }
    }

    fn build_request(&self, step: protocol::Step, params: &str, checkpoint: Option<Json>, depth: usize) -> Request {
        let AttemptContext { parsed, run, .. } = self.context;
        let scheduled_micros = run.scheduled_at.timestamp_micros();
        Request::Batch(protocol::Batch {
            source_id: parsed.source.id,
            job_name: Some(parsed.get_name().to_owned()),
            map_params: run.params.clone().filter(|_| depth > 0),
            is_dataset: false,
            runs: vec![protocol::Run {
                key: RunKey::default(),
                id: 0,
                attempt: 1,
                scheduled_micros,
                params: params.into(),
                checkpoint,
                step,
            }],
        })
    }

    async fn execute_attempt(&mut self, request: &Request) -> Result<protocol::Outcome, AttemptError> {
        self.process.queue(request);
        let (batch, run_id) = (self.context.batch, self.context.run.id);
        // `request` has a single run, so there are no later runs to release.
        let execution = run_event_loop(&mut self.context, &mut self.backend, &mut self.process, |_| {});
        let (outcome, _) = run_until_aborted(batch, run_id, execution).await?;
        Ok(outcome)
    }
}
