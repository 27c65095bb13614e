//! The state of one script attempt, which the event loop and the backend share.

use super::database::ScriptConnection;
use super::resources::ScriptResources;
use crate::domain::attempt::{ClaimedRun, Source};
use crate::executor::batch::Batch;
use crate::executor::logger::AttemptLogger;
use crate::executor::resources::ExecutorResources;
use crate::executor::source_cache::ParsedSource;
use crate::script_runtime::protocol;

pub(super) struct AttemptContext<'a> {
    pub resources: &'a ExecutorResources,
    pub script_resources: &'a ScriptResources,
    pub batch: &'a Batch,
    pub parsed: &'a ParsedSource,
    pub run: &'a ClaimedRun,
    pub logger: AttemptLogger<'a>,
    pub connection: ScriptConnection<'a>,
    /// Whether the script has called the daemon, and so may have had a side effect.
    pub has_called: bool,
    /// Whether the script has made a call whose effect a restart would repeat.
    pub has_side_effects: bool,
    /// False for a run of an ES module that holds only a script slot.
    pub holds_worker_slot: bool,
}

impl<'a> AttemptContext<'a> {
    pub fn new(
        resources: &'a ExecutorResources,
        script_resources: &'a ScriptResources,
        batch: &'a Batch,
        parsed: &'a ParsedSource,
        run: &'a ClaimedRun,
    ) -> AttemptContext<'a> {
        let (logger, connection) =
            (AttemptLogger::new(resources, batch, run.id), ScriptConnection::new(resources, batch, run));
        AttemptContext {
            resources,
            script_resources,
            batch,
            parsed,
            run,
            logger,
            connection,
            has_called: false,
            has_side_effects: false,
            holds_worker_slot: true,
        }
    }
}

pub(super) fn build_source_message(parsed: &ParsedSource) -> protocol::Source {
    let Source { id, is_typescript, .. } = parsed.source;
    protocol::Source { id, name: parsed.get_name().to_owned(), text: parsed.source.text.clone(), is_typescript }
}
