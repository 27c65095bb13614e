//! `pgjobd show`: prints the details of one run or one job.

use std::io::{self, Write};

use console::style;
use serde::Serialize;

use crate::cli::args::client::ClientArgs;
use crate::cli::exit::ExitStatus;
use crate::cli::output::terminal::{self, format_millis, format_time, get_style, indent_continuation};
use crate::client::Json;
use crate::client::jobs::JobDetail;
use crate::client::locks::LockWait;
use crate::client::runs::{Run, RunEvent, RunState};

const LABEL_WIDTH: usize = 13;
const MAX_JSON_BYTES: usize = 2_000;

#[derive(clap::Args)]
pub struct ShowArgs {
    /// A run's id, or a job's name
    #[arg(value_name = "RUN|JOB")]
    target: String,
    /// Treat the argument as a job's name, even if it is numeric
    #[arg(long)]
    job: bool,
    #[command(flatten)]
    client_args: ClientArgs,
}

#[derive(Serialize)]
struct RunDetail {
    #[serde(flatten)]
    run: Run,
    events: Vec<RunEvent>,
    /// The lock waits of the run's role on the run's node, which may belong to other runs.
    lock_waits: Vec<LockWait>,
}

pub async fn run(ShowArgs { target, job, client_args }: ShowArgs) -> anyhow::Result<ExitStatus> {
    let client = client_args.create_client()?;
    if let Some(id) = target.trim().parse().ok().filter(|_| !job) {
        let run = client.get_run(id).await?;
        let mut lock_waits = if run.state == RunState::Running { client.list_lock_waits().await? } else { Vec::new() };
        lock_waits.retain(|wait| Some(&wait.node) == run.node.as_ref() && wait.role == run.run_as);
        let detail = RunDetail { run, events: client.list_run_events(id).await?, lock_waits };
        if client_args.is_json() { terminal::print_json(&detail) } else { print_run(detail) }?;
    } else {
        let detail = client.get_job(&target).await?;
        if client_args.is_json() { terminal::print_json(&detail) } else { print_job(detail) }?;
    }
    Ok(ExitStatus::Success)
}

/// Prints each label and value, omitting fields whose value is `None` or empty.
fn print_fields(fields: &[(&str, Option<String>)]) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    for (label, value) in fields {
        if let Some(value) = value.as_ref().filter(|value| !value.is_empty()) {
            let styled_value = get_style(if label.ends_with("state") { value } else { "" })
                .apply_to(indent_continuation(value, LABEL_WIDTH));
            writeln!(stdout, "{:LABEL_WIDTH$}{styled_value}", style(label).bold())?;
        }
    }
    Ok(())
}

fn format_optional(value: Option<impl ToString>) -> Option<String> {
    value.map(|value| value.to_string())
}

fn truncate_json(json: &Json) -> String {
    match json.as_str() {
        json_text if json_text.len() <= MAX_JSON_BYTES => json_text.into(),
        json_text => format!(
            "{}… (--json prints all {} bytes)",
            &json_text[..json_text.floor_char_boundary(MAX_JSON_BYTES)],
            json_text.len()
        ),
    }
}

fn format_params(params: &Json) -> Option<String> {
    Some(params).filter(|params| params.as_str() != "{}").map(truncate_json)
}

fn print_run(RunDetail { run, events, lock_waits }: RunDetail) -> io::Result<()> {
    let locks = lock_waits.iter().map(|wait| format!("{wait}\n")).collect::<String>();
    let percent = run.progress.map(|percent| format!("{percent:.0}%"));
    let format_event = |event: &RunEvent| {
        let node = event.node.iter().map(|node| format!(" on {node}"));
        let error = event.error.iter().flat_map(|error| error.lines()).take(1).map(|error| format!(": {error}"));
        format!("{} {}{}", format_time(event.at), event.state, node.chain(error).collect::<String>())
    };
    print_fields(&[
        ("run", format_optional(Some(run.id))),
        ("job", run.job),
        ("description", run.description),
        ("state", format_optional(Some(run.state))),
        ("waiting for", run.waiting_for),
        ("locks", (!locks.is_empty()).then(|| locks + "(this run, or another of its role on its node)")),
        ("progress", Some(percent.into_iter().chain(run.progress_message).collect::<Vec<_>>().join(" "))),
        ("error", run.error),
        ("params", format_params(&run.params)),
        ("vars", run.vars.as_ref().and_then(format_params)),
        ("refresh", run.refresh),
        ("result", run.result.as_ref().map(truncate_json)),
        ("checkpoint", run.checkpoint.as_ref().map(truncate_json)),
        ("rows", format_optional(run.row_count)),
        ("warnings", format_optional(Some(run.warnings).filter(|count| *count > 0))),
        ("trigger", Some(run.trigger)),
        ("parent", format_optional(run.parent)),
        ("item", format_optional(run.item)),
        ("key", run.key),
        ("priority", format_optional(Some(run.priority).filter(|priority| *priority != 0))),
        ("attempt", format_optional(Some(run.attempt))),
        ("scheduled", Some(format_time(run.scheduled))),
        ("run time", run.run_ms.map(format_millis)),
        ("total time", run.total_ms.map(format_millis)),
        ("run by", Some(run.run_by)),
        ("run as", Some(run.run_as)),
        (
            "guarantee",
            format_optional(
                run.exactly_once.map(|is_exactly_once| if is_exactly_once { "exactly once" } else { "at least once" }),
            ),
        ),
        ("version", run.version),
        ("timeline", Some(events.iter().map(format_event).collect::<Vec<_>>().join("\n"))),
    ])
}

fn print_job(JobDetail { job, definition, .. }: JobDetail) -> io::Result<()> {
    let interval = super::jobs::format_interval(&job);
    print_fields(&[
        ("job", Some(job.name)),
        ("owner", Some(job.owner)),
        ("type", Some(job.r#type)),
        ("language", definition.language),
        ("enabled", format_optional(Some(if job.enabled { "yes" } else { "no" }))),
        ("problem", job.problem),
        ("overdue", format_optional(job.overdue.then_some("yes"))),
        ("interval", Some(interval)),
        ("meaning", job.interval_description),
        ("after", Some(definition.after.join(", "))),
        ("waiting for", definition.waiting_for),
        ("dataset", format_optional(definition.dataset.then_some("yes"))),
        ("sources", Some(definition.sources.join(", "))),
        ("vars", Some(definition.vars.join(", "))),
        ("next run", job.next_run.map(format_time)),
        ("last run", job.last_run.zip(job.last_run_id).map(|(at, id)| format!("{} (run {id})", format_time(at)))),
        ("last state", format_optional(job.last_state)),
        ("last error", job.last_error),
        ("params", format_params(&definition.params)),
        ("catch up", Some(definition.catch_up)),
        ("concurrency", format_optional(definition.concurrency)),
        ("timeout", definition.timeout),
        ("retries", format_optional(Some(definition.retries))),
        ("on crash", Some(definition.on_crash)),
        ("on failure", definition.on_failure),
        ("priority", format_optional(Some(definition.priority))),
        ("callers", Some(definition.callers.into_iter().flatten().collect::<Vec<_>>().join(", "))),
        ("database", definition.database),
        ("module", job.module),
        ("resource", definition.resource),
        ("version", definition.version),
        ("text", definition.text),
    ])
}
