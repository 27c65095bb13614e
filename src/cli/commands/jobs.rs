//! `pgjobd jobs`, `enable` and `disable`.

use serde_json::json;

use crate::cli::args::client::ClientArgs;
use crate::cli::exit::ExitStatus;
use crate::cli::output::listing::Listing;
use crate::cli::output::table::Table;
use crate::cli::output::terminal::{format_time, print_stderr};
use crate::client::Page;
use crate::client::callable::CallableJob;
use crate::client::jobs::{Job, JobFilter, JobHealth};

#[derive(clap::Args)]
pub struct JobsArgs {
    /// Only jobs with this in their name
    search: Option<String>,
    /// Only this role's jobs
    #[arg(long, value_name = "ROLE")]
    owner: Option<String>,
    /// Only the jobs of this module, as name-version
    #[arg(long)]
    module: Option<String>,
    /// Only jobs in this condition
    #[arg(long, ignore_case = true)]
    health: Option<JobHealth>,
    /// List the jobs that you may submit instead, also those of which you are only a caller
    #[arg(long, conflicts_with_all = ["search", "owner", "module", "health"])]
    callable: bool,
    #[command(flatten)]
    client_args: ClientArgs,
}

pub async fn list_jobs(
    JobsArgs { search, owner, module, health, callable, client_args }: JobsArgs,
) -> anyhow::Result<ExitStatus> {
    if callable {
        return list_callable_jobs(&client_args).await;
    }
    let is_filtered = search.is_some() || owner.is_some() || module.is_some() || health.is_some();
    let (client, filter) =
        (client_args.create_client()?, JobFilter { search, owner, module, health, ..JobFilter::default() });
    let listing = Listing {
        json: client_args.is_json(),
        table: Table::new(["NAME", "OWNER", "INTERVAL", "MEANING", "NEXT RUN", "LAST RUN", "STATE", "NOTE"])
            .with_state_column("STATE"),
        limit: u64::MAX,
        cursor: None,
        empty_message: if is_filtered {
            "no job matches"
        } else {
            "no jobs yet: add some with pgjobd deploy, or pgjobd.schedule()"
        },
    };
    listing
        .print(async |cursor, limit| client.list_jobs(&JobFilter { cursor, limit, ..filter.clone() }).await, format_row)
        .await?;
    if !is_filtered && !client_args.is_json() {
        let caller_jobs = client.list_callable_jobs().await?.into_iter().filter(|job| !job.own);
        let jobs: Vec<_> = caller_jobs.map(|job| format!("{}/{}", job.owner, job.name)).collect();
        if !jobs.is_empty() {
            print_stderr(&format!("as a caller you may submit: {}", jobs.join(", ")));
        }
    }
    Ok(ExitStatus::Success)
}

async fn list_callable_jobs(client_args: &ClientArgs) -> anyhow::Result<ExitStatus> {
    let (client, table) = (client_args.create_client()?, Table::new(["NAME", "OWNER", "YOU ARE"]));
    let listing = Listing {
        json: client_args.is_json(),
        table,
        limit: u64::MAX,
        cursor: None,
        empty_message: "you may submit no job",
    };
    let format_row =
        |job: &CallableJob| vec![job.name.clone(), job.owner.clone(), if job.own { "owner" } else { "caller" }.into()];
    listing.print(async |_, _| Ok(Page { items: client.list_callable_jobs().await?, next: None }), format_row).await?;
    Ok(ExitStatus::Success)
}

fn format_row(job: &Job) -> Vec<String> {
    vec![
        job.name.clone(),
        job.owner.clone(),
        format_interval(job),
        job.interval_description.clone().unwrap_or_default(),
        if job.enabled { job.next_run.map(format_time).unwrap_or_default() } else { "disabled".into() },
        job.last_run.map(format_time).unwrap_or_default(),
        job.last_state.map(|state| state.to_string()).unwrap_or_default(),
        job.problem
            .as_deref()
            .or(job.overdue.then_some("overdue"))
            .or(job.last_error.as_deref())
            .into_iter()
            .flat_map(|note| note.lines())
            .take(1)
            .collect(),
    ]
}

pub fn format_interval(job: &Job) -> String {
    match &job.interval {
        None => "on demand".into(),
        Some(interval) if job.timezone == "UTC" => interval.clone(),
        Some(interval) => format!("{interval} ({})", job.timezone),
    }
}

#[derive(clap::Args)]
pub struct SetEnabledArgs {
    /// A job's name, or owner/name
    #[arg(required = true, value_name = "JOB")]
    jobs: Vec<String>,
    #[command(flatten)]
    client_args: ClientArgs,
}

pub async fn set_jobs_enabled(
    SetEnabledArgs { jobs, client_args }: SetEnabledArgs,
    enabled: bool,
) -> anyhow::Result<ExitStatus> {
    let client = client_args.create_client()?;
    // Resolve all names first, so that a mistyped name changes no job.
    for job in &jobs {
        client.find_job(job).await?;
    }
    for job in &jobs {
        client.set_job_enabled(job, enabled).await?;
        let message = format!("{job} is {}", if enabled { "enabled" } else { "disabled" });
        client_args.print_response(&json!({ "job": job, "enabled": enabled }), &message)?;
    }
    Ok(ExitStatus::Success)
}
