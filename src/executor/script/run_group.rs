//! What the execution of claimed runs has in common for both script forms: loading runs, and completing attempts.

use std::sync::Arc;

use super::context::AttemptContext;
use super::resources::ScriptResources;
use crate::domain::attempt::{AttemptResult, ClaimedRun, Outcome, Step};
use crate::executor::batch::{Batch, BatchTiming};
use crate::executor::error::classify_error;
use crate::executor::resources::ExecutorResources;
use crate::executor::run_loader::load_next_runs;
use crate::executor::source_cache::ParsedSource;
use crate::script_runtime::protocol::{self, RunKey};
use crate::store::attempts;

/// The shared inputs of a batch's runs that have the same source.
pub(super) struct RunGroup<'a> {
    pub resources: &'a ExecutorResources,
    pub script_resources: &'a ScriptResources,
    pub batch: &'a Batch,
    pub parsed: &'a Arc<ParsedSource>,
    /// For the children of a map: the name of the map function, and the params of the root run.
    pub map_context: Option<(String, String)>,
}

impl<'a> RunGroup<'a> {
    /// Takes up to `max_count` of the batch's next runs, which have one role. Completes those that call no function.
    pub async fn load_runs(&self, max_count: usize, timing: &mut BatchTiming) -> Vec<ClaimedRun> {
        let RunGroup { resources, script_resources, batch, parsed, .. } = *self;
        let mut runs = load_next_runs(resources, batch, parsed.source.id, max_count, timing).await;
        let finished_runs = runs.extract_if(.., |run| run.step == Step::Reduce && run.function.is_none()).collect();
        self.report_result_of_all(finished_runs, AttemptResult::new(Outcome::Succeeded)).await;
        for run in runs.extract_if(.., |run| run.step == Step::Children).collect::<Vec<_>>() {
            if let Err(error) = attempts::restart_children(&script_resources.map_pool, run.id, batch.claim.fence).await
            {
                self.report_result_of_all(vec![run], classify_error(&error)).await;
            }
        }
        runs
    }

    pub async fn report_result_of_all(&self, runs: Vec<ClaimedRun>, result: AttemptResult) {
        for run in runs {
            let (now, result) = (self.batch.clock.now(), AttemptResult { exactly_once: Some(false), ..result.clone() });
            self.resources.completer.report_attempt_result(self.batch, run.id, now, result).await;
        }
    }

    pub fn create_context<'r>(&self, run: &'r ClaimedRun) -> AttemptContext<'r>
    where
        'a: 'r,
    {
        AttemptContext::new(self.resources, self.script_resources, self.batch, self.parsed, run)
    }

    pub fn build_batch_message<'r>(&self, runs: impl IntoIterator<Item = &'r ClaimedRun>) -> protocol::Batch {
        let (map_function, root_params) = self.map_context.clone().unzip();
        let build_run_message = |run: &ClaimedRun| {
            let function = run.function.clone();
            let (step, params) = match run.step {
                Step::Start => (protocol::Step::Start { entry: function.or_else(|| map_function.clone()) }, None),
                Step::Children => unreachable!("`load_runs` removes runs with `Step::Children`"),
                Step::OnMapped => {
                    (protocol::Step::OnMapped { function: function.unwrap_or_default() }, root_params.as_ref())
                }
                Step::Reduce => {
                    (protocol::Step::Reduce { function: function.unwrap_or_default() }, root_params.as_ref())
                }
            };
            protocol::Run {
                key: RunKey::default(),
                id: run.id.0,
                attempt: run.attempt,
                scheduled_micros: run.scheduled_at.timestamp_micros(),
                params: params.or(run.params.as_ref()).cloned().unwrap_or_default(),
                checkpoint: run.checkpoint.clone(),
                step,
            }
        };
        protocol::Batch {
            source_id: self.parsed.source.id,
            job_name: self.batch.claim.job_name.clone(),
            runs: runs.into_iter().map(build_run_message).collect(),
            map_params: root_params,
            is_dataset: self.batch.claim.is_dataset,
        }
    }
}

/// Converts the script's `outcome` to an attempt result. Returns `None` if the run has become a parent by starting a
/// map, which leaves nothing to complete.
pub(super) async fn apply_outcome(
    context: &mut AttemptContext<'_>,
    outcome: protocol::Outcome,
) -> Option<AttemptResult> {
    let build_result = |outcome, result| AttemptResult { result, ..AttemptResult::new(outcome) };
    Some(match outcome {
        protocol::Outcome::Failed { error, result } => {
            AttemptResult { result, ..AttemptResult::with_error(Outcome::Failed, error) }
        }
        protocol::Outcome::NotStarted => AttemptResult::new(Outcome::Returned),
        _ if context.connection.in_transaction() => AttemptResult::with_error(
            Outcome::Failed,
            "the script begins a transaction and never ends it; it was rolled back",
        ),
        protocol::Outcome::Succeeded(_) if context.run.step == Step::OnMapped => AttemptResult::new(Outcome::Advanced),
        protocol::Outcome::Succeeded(result) => build_result(Outcome::Succeeded, result),
        protocol::Outcome::Resume(state) => build_result(Outcome::Resumed, Some(state)),
        protocol::Outcome::Map(options) => {
            context.has_called = true;
            // Flush logs first: `_start_map` resets `_queue.fence`, after which this attempt's log records are discarded.
            context.logger.flush().await;
            let options = serde_json::to_string(&options).expect("the options are serializable");
            let (map_pool, fence) = (&context.script_resources.map_pool, context.batch.claim.fence);
            let map_result = Box::pin(attempts::start_map(map_pool, context.run.id, fence, &options)).await;
            return map_result.err().map(|error| classify_error(&error));
        }
    })
}

/// Releases the attempt's connection, and returns `result` ready to store.
pub(super) async fn finish_attempt(
    mut context: AttemptContext<'_>,
    result: Option<AttemptResult>,
) -> Option<AttemptResult> {
    if context.has_called {
        Box::pin(context.connection.release()).await;
    }
    let result = AttemptResult { exactly_once: Some(false), ..result? };
    Some(context.logger.finish_attempt(result).await)
}
