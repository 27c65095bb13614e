//! `pgjobd check`: validates modules as the daemon would read them, and parses their scripts, with no database.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, ensure};

use crate::cli::args::limits::FileLimitArgs;
use crate::cli::output::terminal::{format_count, ignore_broken_pipe, print_stderr, print_stdout};
use crate::cli::runtime::block_on;
use crate::domain::schedule::describe_cron;
use crate::executor::script::analyzer::ScriptAnalyzer;
use crate::modules::loader::{FileLimits, ModuleParseResult, ParsedModule, read_module_file, scan_directory};

#[derive(clap::Args)]
#[group(id = "source")]
pub struct CheckArgs {
    /// A module file, or a modules directory
    path: PathBuf,
    /// The modules directory that contains the file, for urls relative to it [default: the file's own directory]
    #[arg(long, env = "PGJOBD_MODULES", value_name = "DIR")]
    modules: Option<PathBuf>,
    #[command(flatten)]
    limits: FileLimitArgs,
}

pub fn run(args: CheckArgs) -> anyhow::Result<ExitCode> {
    let results = block_on(args.read_modules())?;
    for ModuleParseResult { source, content, warnings } in &results {
        for warning in warnings {
            print_stderr(&format!("warning: {warning}"));
        }
        match content {
            Ok(module) => {
                ignore_broken_pipe(print_stdout(&format!(
                    "{source}: ok: {}, {}, {}, digest {:.12}",
                    format!("{} {}", module.name, module.version).trim_end(),
                    format_count(module.jobs.len(), "job"),
                    format_count(module.textresources.len(), "text resource"),
                    module.digest,
                )))?;
                print_cron_descriptions(module);
            }
            Err(errors) => print_stderr(errors),
        }
    }
    let failed_count = results.iter().filter(|result| result.content.is_err()).count();
    ensure!(failed_count == 0, "{failed_count} of {} failed", format_count(results.len(), "module"));
    Ok(ExitCode::SUCCESS)
}

/// Prints each cron schedule in English to standard error, so that standard output has one line per module.
fn print_cron_descriptions(module: &ParsedModule) {
    for job in &module.jobs {
        if let Some(description) = job.interval.as_deref().and_then(describe_cron) {
            print_stderr(&format!(
                "  job {:?}: {description} ({})",
                job.name,
                job.timezone.map_or("UTC", |zone| zone.0)
            ));
        }
    }
}

impl CheckArgs {
    /// Reads the modules at `path`. A module fails if one of its scripts has a syntax error.
    pub async fn read_modules(&self) -> anyhow::Result<Vec<ModuleParseResult>> {
        let mut results = read_path(self, &self.limits.to_limits())?;
        ensure!(!results.is_empty(), "no *.json file in {} or in its immediate subdirectories", self.path.display());
        let mut analyzer = ScriptAnalyzer::default();
        for ModuleParseResult { source, content, .. } in &mut results {
            let Ok(module) = content else { continue };
            let errors = analyzer.list_module_errors(source, module).await.context("cannot check the scripts")?;
            if !errors.is_empty() {
                *content = Err(errors.join("\n"));
            }
        }
        Ok(results)
    }
}

fn read_path(args: &CheckArgs, limits: &FileLimits) -> anyhow::Result<Vec<ModuleParseResult>> {
    let path = &args.path;
    if path.metadata().with_context(|| format!("cannot read {}", path.display()))?.is_dir() {
        return Ok(scan_directory(path, limits)?);
    }
    // The file may be a symlink. Its urls are resolved relative to the symlink, not to its target.
    let parent_directory = std::path::absolute(path)?.parent().unwrap_or(Path::new("/")).canonicalize()?;
    let modules_directory = args.modules.as_deref().and_then(|directory| directory.canonicalize().ok());
    let directory = modules_directory
        .as_deref()
        .filter(|directory| parent_directory.starts_with(directory))
        .unwrap_or(&parent_directory);
    Ok(vec![read_module_file(&parent_directory.join(path.file_name().unwrap_or_default()), directory, limits)])
}
