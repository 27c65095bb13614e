//! Resolves the relative imports of an ES module to script resources.

use std::sync::Arc;

use super::analysis::analyze;
use super::context::build_source_message;
use super::error::classify_exit;
use super::process_pool::ProcessPool;
use crate::domain::attempt::{AttemptResult, Outcome};
use crate::executor::source_cache::ParsedSource;
use crate::script_runtime::protocol;

const MAX_MODULE_COUNT: usize = 1_000;
const EXTENSIONS: [&str; 4] = [".ts", ".js", ".mts", ".mjs"];

/// Finds the sources of imports: the owner's resources for a queued run, and files for a dry run.
pub(super) trait ImportResolver {
    /// Returns the first of `names` that exists, and its source.
    async fn find_source(&mut self, names: &[String]) -> Result<Option<(String, Arc<ParsedSource>)>, AttemptResult>;
}

struct GraphNode {
    /// The name against which the module's own imports are resolved.
    resource_name: String,
    parsed: Arc<ParsedSource>,
    imports: Vec<(String, usize)>,
}

/// A job's module, followed by all modules that it imports directly or indirectly.
pub(super) struct ModuleGraph(Vec<GraphNode>);

impl ModuleGraph {
    /// The error is the result of every run that needs the graph.
    pub async fn resolve(
        process_pool: &ProcessPool,
        role: &Arc<str>,
        resource_name: &str,
        parsed: &Arc<ParsedSource>,
        resolver: &mut impl ImportResolver,
    ) -> Result<ModuleGraph, AttemptResult> {
        let build_failure = |message: String| AttemptResult::with_error(Outcome::Failed, message);
        let mut nodes =
            vec![GraphNode { resource_name: resource_name.into(), parsed: parsed.clone(), imports: vec![] }];
        let mut importer_index = 0;
        while let Some(importer) = nodes.get(importer_index) {
            let (importer_name, importer) = (importer.resource_name.clone(), importer.parsed.clone());
            let analysis = analyze(process_pool, role, &importer).await.map_err(classify_exit)?;
            let analysis = analysis.as_ref().map_err(|error| build_failure(error.clone()))?;
            for specifier in analysis.static_imports.iter().chain(&analysis.dynamic_imports) {
                let names = list_candidate_names(&importer_name, specifier);
                let index = match nodes.iter().position(|node| node.resource_name == names[0]) {
                    Some(index) => index,
                    None => match resolver.find_source(&names).await? {
                        Some((resource_name, parsed)) => add_node(&mut nodes, resource_name, parsed),
                        None if !analysis.static_imports.contains(specifier) => continue,
                        None => {
                            let (name, first, second) = (importer.get_name(), &names[0], &names[1]);
                            return Err(build_failure(format!(
                                "{name}: cannot import {specifier:?}: there is no script resource {first:?} or {second:?}"
                            )));
                        }
                    },
                };
                nodes[importer_index].imports.push((specifier.clone(), index));
            }
            if nodes.len() > MAX_MODULE_COUNT {
                return Err(build_failure(format!("a job can import at most {MAX_MODULE_COUNT} modules; bundle them")));
            }
            importer_index += 1;
        }
        Ok(ModuleGraph(nodes))
    }

    /// Identifies the graph.
    pub fn list_source_ids(&self) -> Vec<i64> {
        self.0.iter().map(|node| node.parsed.source.id).collect()
    }

    pub fn build_request(&self) -> protocol::Request {
        let build_module = |node: &GraphNode| protocol::Module {
            source: build_source_message(&node.parsed),
            imports: node.imports.clone(),
        };
        protocol::Request::LoadModules(self.0.iter().map(build_module).collect())
    }
}

/// Returns the index of the node for `resource_name`, which is added unless it exists.
fn add_node(nodes: &mut Vec<GraphNode>, resource_name: String, parsed: Arc<ParsedSource>) -> usize {
    nodes.iter().position(|node| node.resource_name == resource_name).unwrap_or_else(|| {
        nodes.push(GraphNode { resource_name, parsed, imports: Vec::new() });
        nodes.len() - 1
    })
}

/// Joins the relative `specifier` to the resource name `importer_name`, as if both were paths.
pub fn resolve_specifier(importer_name: &str, specifier: &str) -> String {
    let mut segments: Vec<&str> = importer_name.split('/').collect();
    segments.pop();
    for segment in specifier.split('/') {
        match segment {
            "." => {}
            ".." if segments.last().is_some_and(|last| *last != "..") => drop(segments.pop()),
            _ => segments.push(segment),
        }
    }
    segments.join("/")
}

/// Returns the resource names that `specifier` can mean, in order of preference: the exact name, the name without its
/// extension, and that name with `.ts` or `.js`. There are at least two.
fn list_candidate_names(importer_name: &str, specifier: &str) -> Vec<String> {
    let exact_name = resolve_specifier(importer_name, specifier);
    let stem = EXTENSIONS.iter().find_map(|extension| exact_name.strip_suffix(extension)).unwrap_or(&exact_name);
    let mut names = vec![stem.to_owned(), format!("{stem}.ts"), format!("{stem}.js")];
    names.retain(|name| *name != exact_name);
    names.insert(0, exact_name);
    names
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn specifier_is_resolved_against_the_importers_name() {
        assert_eq!(list_candidate_names("job", "./sign.ts"), ["sign.ts", "sign", "sign.js"]);
        assert_eq!(list_candidate_names("job", "./sign"), ["sign", "sign.ts", "sign.js"]);
        assert_eq!(list_candidate_names("a/b/job", "../lib/./x.mjs")[..2], ["a/lib/x.mjs", "a/lib/x"]);
        assert_eq!(list_candidate_names("job", "../../x.js")[0], "../../x.js");
    }
}
