//! `pgjobd pause` and `resume`.

use std::time::{Duration, Instant};

use anyhow::ensure;
use chrono::{DateTime, Utc};
use serde_json::json;

use crate::cli::args::client::ClientArgs;
use crate::cli::exit::ExitStatus;
use crate::cli::output::terminal::{format_count, print_stderr};
use crate::client::Client;
use crate::client::runs::RunFilter;
use crate::domain::quantity::parse_duration;
use crate::domain::timestamp;

const POLL_INTERVAL: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
pub struct PauseArgs {
    /// The reason, which waiting runs display
    reason: Option<String>,
    /// Resume at this time, or after this long: 30m
    #[arg(long, value_parser = timestamp::parse_future_time, value_name = "TIME")]
    until: Option<DateTime<Utc>>,
    /// Return only when nothing is running any more
    #[arg(long, short)]
    wait: bool,
    /// Stop waiting after this long. The pause remains in effect
    #[arg(long, requires = "wait", value_parser = parse_duration, value_name = "TIME")]
    timeout: Option<Duration>,
    #[command(flatten)]
    client_args: ClientArgs,
}

pub async fn pause_nodes(
    PauseArgs { reason, until, wait, timeout, client_args }: PauseArgs,
) -> anyhow::Result<ExitStatus> {
    let client = client_args.create_client()?;
    client.pause_nodes(reason.as_deref(), until).await?;
    let running_count =
        if wait { wait_until_idle(&client, timeout).await? } else { count_running_runs(&client).await? };
    let pause_reason = client.get_status().await?.paused;
    ensure!(pause_reason.is_some(), "the pause has already ended");
    let message =
        format!("{}; {} running", pause_reason.as_deref().unwrap_or_default(), format_count(running_count, "run"));
    client_args.print_response(&json!({ "paused": pause_reason, "running": running_count }), &message)?;
    Ok(if wait && running_count > 0 { ExitStatus::TimedOut } else { ExitStatus::Success })
}

async fn count_running_runs(client: &Client) -> anyhow::Result<usize> {
    let filter = RunFilter { state: Some("running".into()), ..RunFilter::default() };
    Ok(client.count_runs(&filter, i64::MAX).await?.count as usize)
}

/// Waits until no run is running, `timeout` expires or the pause ends, and returns the number of running runs. Two
/// consecutive polls must count zero, since a claim that began just before the pause may commit after it.
async fn wait_until_idle(client: &Client, timeout: Option<Duration>) -> anyhow::Result<usize> {
    let (started_at, mut previous_count) = (Instant::now(), None);
    loop {
        let running_count = count_running_runs(client).await?;
        let is_timed_out = running_count > 0 && timeout.is_some_and(|timeout| started_at.elapsed() >= timeout);
        if (running_count, previous_count) == (0, Some(0))
            || is_timed_out
            || client.get_status().await?.paused.is_none()
        {
            return Ok(running_count);
        } else if running_count > 0 && previous_count != Some(running_count) {
            print_stderr(&format!("waiting for {} to end", format_count(running_count, "run")));
        }
        previous_count = Some(running_count);
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

pub async fn resume_nodes(client_args: ClientArgs) -> anyhow::Result<ExitStatus> {
    client_args.create_client()?.resume_nodes().await?;
    client_args.print_response(&json!({ "paused": null }), "resumed")?;
    Ok(ExitStatus::Success)
}
