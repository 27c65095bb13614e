//! `job.wait`: polls the awaited run, and lets the runs that it depends on start in the waiting script's slot.

use std::time::{Duration, Instant};

use tokio::sync::oneshot;
use tokio::time::sleep;

use super::backend::CallResult;
use super::context::AttemptContext;
use super::resources::SlotDonation;
use crate::domain::ids::RunId;
use crate::script_runtime::protocol::Answer;
use crate::store::attempts;

const MIN_POLL_INTERVAL: Duration = Duration::from_millis(1);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// The future does not borrow `context`, so that a module's run can make other calls meanwhile.
pub(super) fn wait_for_run<'a>(
    context: &AttemptContext<'a>,
    run_id: RunId,
    timeout: Option<Duration>,
) -> impl Future<Output = CallResult<Answer>> + Send + use<'a> {
    let AttemptContext { resources, script_resources, batch, run, holds_worker_slot, .. } = *context;
    async move {
        let started_at = Instant::now();
        loop {
            let status = attempts::get_awaited_run(&resources.db, &run.role, run_id).await?;
            let remaining = timeout.map_or(Duration::MAX, |timeout| timeout.saturating_sub(started_at.elapsed()));
            if status.has_ended || remaining.is_zero() {
                return Ok(Answer::Json(status.summary_json));
            }
            if let Some(cursor) = status.ready_dependency {
                let (completion_sender, receiver) = oneshot::channel();
                let wait_depth = batch.wait_depth + 1;
                let donation =
                    SlotDonation { cursor, wait_depth, has_worker_slot: holds_worker_slot, completion_sender };
                let _ = script_resources.donation_sender.send(donation);
                // A message means that a run was executed. A closed channel means that no run could be claimed.
                if let Ok(Ok(())) = tokio::time::timeout(remaining, receiver).await {
                    continue;
                }
            }
            sleep((started_at.elapsed() / 10).clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL).min(remaining)).await;
        }
    }
}
