//! `pgjobd submit`, `cancel` and `restart`.

use chrono::{DateTime, Utc};
use serde_json::json;

use super::follow::WaitArgs;
use super::runs::list_latest_runs;
use crate::cli::args::client::ClientArgs;
use crate::cli::args::params::ParamsArgs;
use crate::cli::exit::ExitStatus;
use crate::cli::output::terminal::{print_stderr, quote_shell_word};
use crate::client::Client;
use crate::client::control::Submission;
use crate::domain::timestamp;

/// The maximum number of a job's run ids that an error message lists.
const MAX_LISTED_RUNS: u32 = 10;

#[derive(clap::Args)]
pub struct SubmitArgs {
    /// A job's name, or owner/name
    job: String,
    #[command(flatten)]
    params: ParamsArgs,
    /// Start no earlier than this time, or after this long: 10m
    #[arg(long, value_parser = timestamp::parse_future_time, value_name = "TIME")]
    run_at: Option<DateTime<Utc>>,
    /// An idempotency key: if the job has a run with this key, that run is returned
    #[arg(long)]
    key: Option<String>,
    /// Higher starts first [default: the job's]
    #[arg(long, allow_negative_numbers = true, value_name = "N")]
    priority: Option<i32>,
    /// A note that shows in lists of runs
    #[arg(long, value_name = "TEXT")]
    description: Option<String>,
    /// Run this earlier version of the job's text
    #[arg(long = "text-version", value_name = "HASH")]
    version: Option<String>,
    /// The script's function to call [default: run]
    #[arg(long, value_name = "FUNCTION")]
    entry: Option<String>,
    /// Run with the privileges of this role, of which you are a member
    #[arg(long, value_name = "ROLE")]
    run_as: Option<String>,
    #[command(flatten)]
    wait: WaitArgs,
    #[command(flatten)]
    client_args: ClientArgs,
}

pub async fn submit_run(args: SubmitArgs) -> anyhow::Result<ExitStatus> {
    let SubmitArgs { job, params, run_at, key, priority, description, version, entry, run_as, wait, client_args } =
        args;
    let (params, client) = (Some(params.read_json()?), client_args.create_client()?);
    let submission = Submission { job, params, run_at, key, priority, description, version, entry, run_as };
    let submitted_at = if submission.key.is_some() { Some(client.get_status().await?.now) } else { None };
    let id = client.submit_run(&submission).await?;
    if let Some(submitted_at) = submitted_at
        && !client.is_created_since(id, submitted_at).await?
    {
        print_stderr(&format!(
            "run {id} already has this key, so nothing was queued and these params and options are ignored"
        ));
    }
    report_queued_run(&client, &client_args, &wait, id).await
}

/// Waits for run `id` with `--wait`, and prints its id otherwise.
async fn report_queued_run(
    client: &Client,
    client_args: &ClientArgs,
    wait: &WaitArgs,
    id: i64,
) -> anyhow::Result<ExitStatus> {
    if wait.wait {
        return wait.wait_for_run(client, client_args, id).await;
    }
    client_args.print_response(&json!({ "id": id }), &id.to_string())?;
    Ok(ExitStatus::Success)
}

#[derive(clap::Args)]
pub struct CancelArgs {
    /// A run's id
    #[arg(required = true, value_name = "RUN")]
    runs: Vec<String>,
    #[command(flatten)]
    client_args: ClientArgs,
}

/// Cancels the runs. Exits with `Failure` if a run had already ended in another state, as its work was not prevented.
pub async fn cancel_runs(CancelArgs { runs, client_args }: CancelArgs) -> anyhow::Result<ExitStatus> {
    let (client, mut exit_status) = (client_args.create_client()?, ExitStatus::Success);
    // Validate all ids first, so that a mistyped id cancels nothing.
    let mut ids = Vec::new();
    for run in &runs {
        let Ok(id) = run.trim().parse() else { return reject_cancel_of_job(&client, run).await };
        client.get_run_state(id).await?;
        ids.push(id);
    }
    for id in ids {
        let was_canceled = client.cancel_run(id).await?;
        let state = client.get_run_state(id).await?;
        let message = match ExitStatus::from_state(state) {
            ExitStatus::Canceled => format!("run {id} is {state}"),
            _ if was_canceled => format!("run {id} is being stopped"),
            _ if !state.has_ended() => format!("run {id} is already ending"),
            _ => {
                exit_status = ExitStatus::Failure;
                format!("run {id} has already {state}")
            }
        };
        client_args.print_response(&json!({ "id": id, "stopped": was_canceled, "state": state }), &message)?;
    }
    Ok(exit_status)
}

/// Reports that `cancel` got a job name. No run is selected automatically, since the job's waiting runs may belong to
/// other users.
async fn reject_cancel_of_job(client: &Client, job: &str) -> anyhow::Result<ExitStatus> {
    let unfinished_runs = list_latest_runs(client, job, "waiting,running", MAX_LISTED_RUNS).await?;
    let ids: Vec<_> = unfinished_runs.items.iter().map(|run| run.id.to_string()).collect();
    let quoted_name = quote_shell_word(job);
    let hint = match unfinished_runs.next {
        Some(_) => format!("pgjobd runs {quoted_name} --state waiting,running lists its unfinished runs"),
        None if ids.is_empty() => "it has no unfinished run".into(),
        None => format!("pgjobd cancel {} stops its unfinished runs", ids.join(" ")),
    };
    reject_job_name(job, &format!("{hint}\npgjobd disable {quoted_name} keeps further runs from starting"))
}

/// Reports that `restart` got a job name. No run is selected automatically, since a restart clears the run's outcome
/// and log.
async fn reject_restart_of_job(client: &Client, job: &str) -> anyhow::Result<ExitStatus> {
    let last_run = list_latest_runs(client, job, "succeeded,failed,canceled", 1).await?.items.pop();
    let restart_hint = last_run.map(|run| format!("pgjobd restart {} repeats its last run ({})\n", run.id, run.state));
    reject_job_name(
        job,
        &format!("{}pgjobd submit {} starts a new run", restart_hint.unwrap_or_default(), quote_shell_word(job)),
    )
}

fn reject_job_name(job: &str, hint: &str) -> anyhow::Result<ExitStatus> {
    print_stderr(&format!("pgjobd: \"{job}\" is a job, and this command takes a run's id\n{hint}"));
    Ok(ExitStatus::Usage)
}

#[derive(clap::Args)]
pub struct RestartArgs {
    /// The id of a run that has ended
    run: String,
    /// Keep the children that succeeded, and the checkpoint
    #[arg(long)]
    failed_only: bool,
    /// Leave the run as it is, and start a new one with its params
    #[arg(long, conflicts_with = "failed_only")]
    as_new: bool,
    #[command(flatten)]
    wait: WaitArgs,
    #[command(flatten)]
    client_args: ClientArgs,
}

pub async fn restart_run(
    RestartArgs { run, failed_only, as_new, wait, client_args }: RestartArgs,
) -> anyhow::Result<ExitStatus> {
    let client = client_args.create_client()?;
    let Ok(run) = run.trim().parse() else { return reject_restart_of_job(&client, &run).await };
    let id = if as_new {
        client.run_as_new(run).await?
    } else {
        client.restart_run(run, failed_only).await.map(|()| run)?
    };
    report_queued_run(&client, &client_args, &wait, id).await
}
