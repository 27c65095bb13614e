//! Finds the syntax errors and the imports of scripts without executing them.
//!
//! A script process does the parsing, because a parser can overflow its stack.

use std::io;
use std::path::Path;
use std::time::Duration;

use super::process::Process;
use crate::modules::manifest::{ParsedModule, TextEntry};
use crate::modules::url::parse_relative_path;
use crate::script_runtime::limits::Limits;
use crate::script_runtime::protocol::{Analysis, Source};

/// This binary, even after an upgrade has replaced its file.
const EXECUTABLE_PATH: &str = "/proc/self/exe";
/// Independent of `--script-memory`, so that `check` and every node get the same result.
const LIMITS: Limits = Limits { memory_bytes: 256 << 20, result_bytes: 1 << 20, log_lines: 0 };
const ANALYSIS_TIMEOUT: Duration = Duration::from_secs(30);

pub enum AnalysisOutcome {
    Valid(Analysis),
    /// The error that a run of the script fails with.
    SyntaxError(String),
    /// The script made the parser crash or time out, for the given reason.
    Inconclusive(String),
}

/// Owns a script process, which is spawned on first use and killed on drop.
#[derive(Default)]
pub struct ScriptAnalyzer {
    process: Option<Process>,
}

impl ScriptAnalyzer {
    /// Fails only for a cause other than `source`: the process could not be spawned, or a signal killed it.
    pub async fn analyze(&mut self, source: Source) -> io::Result<AnalysisOutcome> {
        let mut process = self.process.take().map_or_else(|| Process::spawn(Path::new(EXECUTABLE_PATH), LIMITS), Ok)?;
        match tokio::time::timeout(ANALYSIS_TIMEOUT, process.analyze(source)).await {
            Ok(Ok(result)) => {
                self.process = Some(process);
                Ok(result.map_or_else(AnalysisOutcome::SyntaxError, AnalysisOutcome::Valid))
            }
            Ok(Err(exit)) if exit.was_killed => Err(io::Error::other(exit)),
            Ok(Err(exit)) => Ok(AnalysisOutcome::Inconclusive(exit.reason)),
            Err(_) => Ok(AnalysisOutcome::Inconclusive(format!("parsing timed out after {ANALYSIS_TIMEOUT:?}"))),
        }
    }

    /// Returns an error for each script in `module` that does not compile. `module_file` is the prefix of each error.
    pub async fn list_module_errors(&mut self, module_file: &str, module: &ParsedModule) -> io::Result<Vec<String>> {
        let mut errors = Vec::new();
        for (entry, id) in module.textresources.iter().filter(|entry| entry.is_script()).zip(1..) {
            let error = match self.analyze(build_source(id, entry)).await? {
                AnalysisOutcome::Valid(_) => continue,
                AnalysisOutcome::SyntaxError(error) => error,
                AnalysisOutcome::Inconclusive(reason) => format!("cannot parse the script: {reason}"),
            };
            errors.push(format!("{module_file}: text resource {:?}: {error}", entry.name));
        }
        Ok(errors)
    }
}

/// Names the source after its file, if it has one, so that an error's location refers to that file.
fn build_source(id: i64, entry: &TextEntry) -> Source {
    let name = entry.get_url().and_then(|url| parse_relative_path(url).ok()).unwrap_or_else(|| entry.name.clone());
    Source { id, name, text: entry.text.clone(), is_typescript: entry.is_typescript() }
}
