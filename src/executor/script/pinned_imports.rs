//! The `ImportResolver` of queued runs: pins each imported resource's version for many runs at once.

use std::sync::Arc;

use super::module_graph::ImportResolver;
use crate::domain::attempt::{AttemptResult, ClaimedRun, Outcome};
use crate::executor::error::classify_error;
use crate::executor::resources::ExecutorResources;
use crate::executor::source_cache::ParsedSource;
use crate::store::attempts;

pub(super) struct PinnedImports<'a> {
    pub resources: &'a ExecutorResources,
    /// The runs that have the same versions as the first run. It is not empty.
    pub runs: Vec<ClaimedRun>,
    /// The runs that have pinned another version, and so need another graph.
    pub other_runs: Vec<ClaimedRun>,
}

impl ImportResolver for PinnedImports<'_> {
    async fn find_source(&mut self, names: &[String]) -> Result<Option<(String, Arc<ParsedSource>)>, AttemptResult> {
        // As for `require`: the owner could replace the resource with code that gets the role's privileges.
        if self.runs[0].runs_as_owner {
            self.other_runs.extend(self.runs.extract_if(.., |run| !run.runs_as_owner));
        } else {
            self.other_runs.extend(self.runs.extract_if(.., |run| run.runs_as_owner));
            let message = "a run that has run_as cannot import its job's owner's script resources";
            return Err(AttemptResult::with_error(Outcome::Failed, message));
        }
        let ExecutorResources { db, source_cache, .. } = self.resources;
        let pins = attempts::pin_first_script(db, &self.runs, names).await.map_err(|error| classify_error(&error))?;
        let mut has_other_pin = pins.iter().map(|pin| *pin != pins[0]);
        self.other_runs.extend(self.runs.extract_if(.., |_| has_other_pin.next() == Some(true)));
        let Some((name, source_id)) = pins.into_iter().next().flatten() else { return Ok(None) };
        let parsed = source_cache.get(db, source_id).await.map_err(|error| classify_error(&error))?;
        Ok(parsed.map(|parsed| (name, parsed)))
    }
}
