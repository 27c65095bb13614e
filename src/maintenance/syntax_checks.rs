//! Checks the syntax of each new version of a script, so that an error becomes the job's problem before a run fails.

use std::time::{Duration, Instant};

use tokio::sync::Notify;

use crate::domain::attempt::Source;
use crate::domain::time::Lease;
use crate::executor::StorageEncoding;
use crate::executor::script::analyzer::{AnalysisOutcome, ScriptAnalyzer};
use crate::executor::script::resolve_specifier;
use crate::node::{Node, POLL_INTERVAL, PeriodicTask, Wakeups};
use crate::postgres::Error;
use crate::script_runtime::protocol;
use crate::store::attempts;
use crate::store::syntax_checks::{self, SyntaxCheckResult};

const MAX_BATCH_TEXTS: i64 = 1_000;
const MAX_BATCH_BYTES: i64 = 4 << 20;
/// A batch stores its results after this long, and leaves its remaining texts to the next batch.
const MAX_BATCH_DURATION: Duration = Duration::from_secs(2);
const MAX_ERROR_BYTES: usize = 2_000;

#[derive(Default)]
pub struct SyntaxChecker {
    encoding: StorageEncoding,
}

impl PeriodicTask for SyntaxChecker {
    const OPERATION: &str = "check the syntax of scripts";

    fn get_wakeup(wakeups: &Wakeups) -> Option<&Notify> {
        Some(&wakeups.syntax_checks)
    }

    async fn run_once(&mut self, node: &Node, _: &Lease) -> Result<Duration, Error> {
        let text_ids = syntax_checks::list_unchecked_script_ids(&node.db, MAX_BATCH_TEXTS).await?;
        if text_ids.is_empty() {
            return Ok(5 * POLL_INTERVAL);
        }
        let started_at = Instant::now();
        let (mut analyzer, mut results) = (ScriptAnalyzer::default(), Vec::new());
        for source in attempts::load_sources(&node.db, &text_ids, MAX_BATCH_BYTES).await? {
            results.push(self.check_source(node, &mut analyzer, source).await?);
            if started_at.elapsed() > MAX_BATCH_DURATION {
                break;
            }
        }
        drop(analyzer);
        syntax_checks::record_results(&node.db, &results).await?;
        // Limit the duty cycle to a half, so that a backlog of texts leaves the CPU to runs.
        tokio::time::sleep(started_at.elapsed().min(MAX_BATCH_DURATION)).await;
        Ok(Duration::ZERO)
    }
}

impl SyntaxChecker {
    async fn check_source(
        &self,
        node: &Node,
        analyzer: &mut ScriptAnalyzer,
        Source { id, name, text, is_typescript, .. }: Source,
    ) -> Result<SyntaxCheckResult, Error> {
        let outcome = analyzer.analyze(protocol::Source { id, name: name.clone(), text, is_typescript }).await;
        let mut result = SyntaxCheckResult { text_id: id, imports: Vec::new(), error: None };
        match outcome.map_err(|error| Error::Unavailable(error.to_string()))? {
            AnalysisOutcome::Valid(analysis) => {
                let names = analysis.static_imports.iter().map(|specifier| resolve_specifier(&name, specifier));
                result.imports = names.collect();
            }
            AnalysisOutcome::SyntaxError(mut error) => {
                error.truncate(error.floor_char_boundary(MAX_ERROR_BYTES));
                result.error = Some(error);
            }
            // The text counts as checked, since another attempt would end in the same way.
            AnalysisOutcome::Inconclusive(reason) => tracing::warn!("cannot check the syntax of {name:?}: {reason}"),
        }
        // An escape sequence in a script can denote a character that the database cannot store.
        for value in result.imports.iter_mut().chain(&mut result.error) {
            *value = value.replace('\0', "\u{fffd}");
            self.encoding.make_storable(&node.db, value).await;
        }
        Ok(result)
    }
}
