//! Routes claimed script runs to the executor of their script's form.

use std::sync::Arc;

use super::analysis::analyze;
use super::classic_runs::execute_classic_runs;
use super::error::classify_exit;
use super::module_runs::execute_module_runs;
use super::resources::ScriptResources;
use super::run_group::RunGroup;
use crate::domain::attempt::{AttemptResult, Outcome};
use crate::executor::batch::{Batch, BatchTiming};
use crate::executor::resources::ExecutorResources;
use crate::executor::source_cache::ParsedSource;
use crate::store::attempts;

/// Executes the batch's next runs of the source `parsed`.
pub(in crate::executor) async fn execute_runs(
    resources: &ExecutorResources,
    script_resources: &ScriptResources,
    batch: &Batch,
    parsed: &Arc<ParsedSource>,
    timing: &mut BatchTiming,
) {
    let mut group = RunGroup { resources, script_resources, batch, parsed, map_context: None };
    if batch.claim.lane_id.is_children() {
        match attempts::get_map_context(&resources.db, batch.claim.lane_id).await {
            Ok(Some(map_context)) => group.map_context = Some(map_context),
            _ => return resources.completer.back_off(batch, Vec::new()).await,
        }
    }
    let Some(role) = batch.peek_role() else { return };
    let failure = match analyze(&script_resources.process_pool, &role, parsed).await {
        Ok(Ok(analysis)) if analysis.is_module => return Box::pin(execute_module_runs(&group, timing)).await,
        Ok(Ok(_)) => return execute_classic_runs(&group, timing).await,
        Ok(Err(syntax_error)) => AttemptResult::with_error(Outcome::Failed, syntax_error),
        Err(exit) => classify_exit(exit),
    };
    group.report_result_of_all(group.load_runs(usize::MAX, timing).await, failure).await;
}
