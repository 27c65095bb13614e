//! `pgjobd try`: runs a file once against the database, and rolls back its changes.

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{anyhow, bail, ensure};
use serde::Serialize;
use serde_json::value::RawValue;

use crate::cli::args::capabilities::CapabilityArgs;
use crate::cli::args::database::DatabaseArgs;
use crate::cli::args::format::FormatArgs;
use crate::cli::args::limits::{FileLimitArgs, RunLimitArgs};
use crate::cli::args::params::ParamsArgs;
use crate::cli::exit::ExitStatus;
use crate::cli::output::table::print_result;
use crate::cli::output::terminal::{self, format_count, format_log_line, print_stderr, print_stderr_styled};
use crate::client::runs::RunState;
use crate::domain::attempt::LogRecord;
use crate::executor::dry_run::{self, DryRun};
use crate::modules::loader::{self, FileLimits};
use crate::modules::url::is_typescript_path;

#[derive(clap::Args)]
pub struct DryRunArgs {
    /// A .sql, .js or .ts file
    #[arg(value_hint = clap::ValueHint::FilePath)]
    file: PathBuf,
    #[command(flatten)]
    params: ParamsArgs,
    /// The script's function to call [default: run]
    #[arg(long, value_name = "FUNCTION")]
    entry: Option<String>,
    /// Let the script's fetch send every method, not only GET and HEAD. A request cannot be rolled back
    #[arg(long)]
    send: bool,
    #[command(flatten)]
    database: DatabaseArgs,
    #[command(flatten)]
    format: FormatArgs,
    #[command(flatten)]
    file_limits: FileLimitArgs,
    #[command(flatten)]
    limits: RunLimitArgs,
    #[command(flatten)]
    capabilities: CapabilityArgs,
}

#[derive(Serialize)]
struct DryRunLogLine {
    at: chrono::DateTime<chrono::Utc>,
    level: &'static str,
    message: String,
}

#[derive(Serialize)]
struct DryRunReport {
    state: RunState,
    result: Option<Box<RawValue>>,
    error: Option<String>,
    row_count: Option<i64>,
    run_ms: f64,
    log: Vec<DryRunLogLine>,
}

pub async fn run(args: DryRunArgs) -> anyhow::Result<ExitStatus> {
    let is_script = match args.file.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
        Some("sql") => false,
        Some("js" | "cjs" | "mjs" | "ts" | "mts") => true,
        _ => bail!("{}: the name must end in .sql, .js or .ts, which determines its type", args.file.display()),
    };
    ensure!(is_script || args.entry.is_none(), "--entry names a function of a script, and this is SQL");
    let (file_limits, settings) = (args.file_limits.to_limits(), args.database.load_settings()?);
    let request = DryRun {
        name: args.file.display().to_string(),
        is_script,
        is_typescript: is_typescript_path(&args.file.to_string_lossy()),
        sends_all_requests: args.send,
        source_code: loader::read_text_file(&args.file, &file_limits).map_err(|error| anyhow!(error))?,
        params: args.params.read_json()?.as_str().to_owned(),
        entry: args.entry,
        limits: args.limits.to_limits(),
        capabilities: args.capabilities.to_capabilities(&settings),
        executable_path: std::env::current_exe()?,
        load_local_module: &|name| read_library(&args.file, name, &file_limits),
    };

    let (mut log, started) = (Vec::new(), Instant::now());
    let on_log_record =
        |LogRecord { logged_at: at, level, message, percent, .. }| match (level, message.unwrap_or_default()) {
            (Some(level), message) if args.format.json => {
                log.push(DryRunLogLine { at, level: level.as_str(), message })
            }
            (Some(level), message) => print_stderr_styled(&format_log_line(at, level.as_str(), &message, true)),
            (None, _) if args.format.json => {}
            (None, message) => {
                print_stderr_styled(&format_log_line(
                    at,
                    &percent.map(|percent| format!("{percent:.0}%")).unwrap_or_default(),
                    &message,
                    true,
                ));
            }
        };
    let attempt_result =
        dry_run::execute_dry_run(settings, request, on_log_record).await.map_err(crate::client::Error::from)?;
    let report = DryRunReport {
        state: if attempt_result.outcome.is_success() { RunState::Succeeded } else { RunState::Failed },
        result: attempt_result.result.map(RawValue::from_string).transpose()?,
        error: attempt_result.error,
        row_count: attempt_result.row_count,
        run_ms: started.elapsed().as_secs_f64() * 1_000.0,
        log,
    };
    terminal::ignore_broken_pipe(if args.format.json { terminal::print_json(&report) } else { print_report(&report) })?;
    Ok(ExitStatus::from_state(report.state))
}

/// Reads `relative_path` in the directory of `file`. Returns `None` if there is no such file.
fn read_library(file: &Path, relative_path: &str, limits: &FileLimits) -> Option<Result<String, String>> {
    let path = file.with_file_name(relative_path);
    path.is_file().then(|| loader::read_text_file(&path, limits))
}

fn print_report(report: &DryRunReport) -> std::io::Result<()> {
    let print_status = report.result.as_ref().map_or(Ok(()), |result| print_result(result.get()));
    if let Some(error) = &report.error {
        print_stderr(error);
        if ["inside a transaction block", "invalid transaction termination"]
            .iter()
            .any(|pattern| error.contains(pattern))
        {
            print_stderr("A job may do this, but try cannot, as it could not be rolled back.");
        }
    }
    let row_summary =
        report.row_count.map(|count| format!(", {}", format_count(count as usize, "row"))).unwrap_or_default();
    print_stderr(&format!("{} in {}{row_summary}; rolled back", report.state, terminal::format_millis(report.run_ms)));
    print_status
}
