//! `pgjobd runs`: lists the latest runs, filtered and paginated. Also resolves a job name to its runs for other
//! commands.

use chrono::{DateTime, Utc};

use crate::cli::args::client::ClientArgs;
use crate::cli::exit::ExitStatus;
use crate::cli::output::listing::Listing;
use crate::cli::output::table::Table;
use crate::cli::output::terminal::{format_millis, format_time};
use crate::client::runs::{Run, RunFilter, RunState};
use crate::client::{self, Client, Error, ErrorKind, Page};
use crate::domain::timestamp;

#[derive(clap::Args)]
pub struct RunsArgs {
    /// Only this job's runs
    job: Option<String>,
    /// Only runs in these states, comma-separated
    #[arg(long, short, value_delimiter = ',', ignore_case = true)]
    state: Vec<RunState>,
    /// Only runs of this role's jobs
    #[arg(long, value_name = "ROLE")]
    owner: Option<String>,
    /// Only runs that this role submitted
    #[arg(long, value_name = "ROLE")]
    run_by: Option<String>,
    /// Only runs with this trigger
    #[arg(long, ignore_case = true, value_parser = ["schedule", "submit", "parent", "upstream", "event"])]
    trigger: Option<String>,
    /// Only runs with this idempotency key
    #[arg(long)]
    key: Option<String>,
    /// The children of this run, in the order of their items
    #[arg(long, value_name = "RUN")]
    parent: Option<i64>,
    /// Exclude child runs
    #[arg(long, conflicts_with = "parent")]
    roots: bool,
    /// Created at or after this time, or within this long: 2h
    #[arg(long, value_parser = timestamp::parse_past_time, value_name = "TIME")]
    since: Option<DateTime<Utc>>,
    /// Created before this time
    #[arg(long, value_parser = timestamp::parse_past_time, value_name = "TIME")]
    until: Option<DateTime<Utc>>,
    /// Words and "phrases" in the params, result, error or log; -word must not occur
    #[arg(long, allow_hyphen_values = true, value_name = "QUERY")]
    search: Option<String>,
    /// The number of runs to print
    #[arg(long, short = 'n', default_value_t = 20, value_parser = clap::value_parser!(u64).range(1..), value_name = "N")]
    limit: u64,
    /// Print all matching runs
    #[arg(long, conflicts_with = "limit")]
    all: bool,
    /// Continue after the page that returned this cursor
    #[arg(long)]
    cursor: Option<String>,
    /// Print only the number of matching runs
    #[arg(long, conflicts_with_all = ["limit", "all", "cursor"])]
    count: bool,
    #[command(flatten)]
    client_args: ClientArgs,
}

pub async fn run(args: RunsArgs) -> anyhow::Result<ExitStatus> {
    let RunsArgs { job, owner, run_by, trigger, key, parent, since, until, search, client_args, .. } = args;
    let state = Some(args.state.iter().map(RunState::to_string).collect::<Vec<_>>().join(","));
    let roots = Some(args.roots);
    let filter = RunFilter {
        job,
        owner,
        state,
        run_by,
        trigger,
        key,
        parent,
        roots,
        since,
        until,
        search,
        ..RunFilter::default()
    };
    let client = client_args.create_client()?;
    let filter = client.resolve_job(filter).await?;
    if args.count {
        let run_count = client.count_runs(&filter, i64::MAX).await?;
        client_args.print_response(&run_count, &run_count.count.to_string())?;
        return Ok(ExitStatus::Success);
    }
    let listing = Listing {
        json: client_args.is_json(),
        table: Table::new(["ID", "JOB", "STATE", "TRIGGER", "SCHEDULED", "TOOK", "ROWS", "NOTE"])
            .with_state_column("STATE"),
        limit: if args.all { u64::MAX } else { args.limit },
        cursor: args.cursor,
        empty_message: "no run matches",
    };
    listing
        .print(async |cursor, limit| client.list_runs(&RunFilter { cursor, limit, ..filter.clone() }).await, format_row)
        .await?;
    Ok(ExitStatus::Success)
}

fn format_row(run: &Run) -> Vec<String> {
    let note = run.error.clone().or_else(|| describe_activity(run)).or_else(|| run.description.clone());
    let note = note.or_else(|| Some(format!("{} {}", run.refresh.as_ref()?, run.vars.as_ref()?.as_str())));
    vec![
        run.id.to_string(),
        run.job.clone().unwrap_or_default(),
        run.state.to_string(),
        run.trigger.clone(),
        format_time(run.scheduled),
        run.run_ms.map(format_millis).unwrap_or_default(),
        run.row_count.map(|count| count.to_string()).unwrap_or_default(),
        note.iter().flat_map(|note| note.lines()).take(1).collect(),
    ]
}

/// Returns an unfinished run's wait reason or progress message.
pub fn describe_activity(run: &Run) -> Option<String> {
    let wait_reason = run.waiting_for.as_ref().map(|reason| format!("waiting for {reason}"));
    wait_reason.or_else(|| run.progress_message.clone()).filter(|_| !run.state.has_ended())
}

/// Resolves `target`, which is a run id, or a job name that selects the job's latest run that was not skipped.
pub async fn resolve_run_id(client: &Client, target: &str) -> anyhow::Result<i64> {
    if let Ok(id) = target.trim().parse() {
        return Ok(id);
    }
    let run = list_latest_runs(client, target, "waiting,running,succeeded,failed,canceled", 1).await?.items.pop();
    Ok(run.ok_or_else(|| Error::new(ErrorKind::NotFound, format!("job \"{target}\" has not run yet")))?.id)
}

/// Returns up to `limit` of the newest root runs of `job` in the comma-separated `states`.
pub async fn list_latest_runs(client: &Client, job: &str, states: &str, limit: u32) -> client::Result<Page<Run>> {
    let [job, owner] = client.find_job(job).await?.map(Some);
    let state = Some(states.into());
    client
        .list_runs(&RunFilter { job, owner, state, roots: Some(true), limit: Some(limit), ..RunFilter::default() })
        .await
}
