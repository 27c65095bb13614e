//! Determines a script's form and imports. A script process does the parsing, which can overflow a stack.

use std::sync::Arc;

use super::context::build_source_message;
use super::process::ProcessExited;
use super::process_pool::ProcessPool;
use crate::executor::source_cache::ParsedSource;
use crate::script_runtime::protocol::Analysis;

/// An analysis, or the source's syntax error.
pub type AnalysisResult = Result<Analysis, String>;

/// Returns the cached analysis of `parsed`, or has a process of `role` make it.
pub(super) async fn analyze<'p>(
    process_pool: &ProcessPool,
    role: &Arc<str>,
    parsed: &'p ParsedSource,
) -> Result<&'p AnalysisResult, ProcessExited> {
    let analyze_in_process = async || {
        // A module has one of these keywords, so other texts need no process.
        if !["import", "export"].iter().any(|keyword| parsed.source.text.contains(keyword)) {
            return Ok(Ok(Analysis::default()));
        }
        let mut process = process_pool.acquire(role, parsed.source.id).await?;
        let analysis = process.analyze(build_source_message(parsed)).await?;
        process_pool.release(role.clone(), parsed.source.id, process, true);
        Ok(analysis)
    };
    parsed.analysis.get_or_try_init(analyze_in_process).await
}
