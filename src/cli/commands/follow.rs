//! Follows a run until it ends, streaming its log and its progress. Implements `--wait` and `logs --follow`.

use std::io;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};

use super::runs::describe_activity;
use crate::cli::args::client::ClientArgs;
use crate::cli::exit::ExitStatus;
use crate::cli::output::table::print_result;
use crate::cli::output::terminal::{
    self, escape_line, format_count, format_log_line, format_millis, get_style, print_stderr, print_stderr_styled,
};
use crate::client::logs::{LogFilter, LogLine};
use crate::client::runs::Run;
use crate::client::{self, Client, ErrorKind};
use crate::domain::quantity::parse_duration;

const REFRESH_INTERVAL: Duration = Duration::from_millis(200);
/// If the progress bar is hidden, the reason why a run is waiting is printed after this delay.
const WAIT_REASON_DELAY: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct WaitArgs {
    /// Show its log and progress until it ends, print its result, and exit with its outcome
    #[arg(long, short)]
    pub wait: bool,
    /// Stop waiting after this long. The run continues
    #[arg(long, requires = "wait", value_parser = parse_duration, value_name = "TIME")]
    timeout: Option<Duration>,
}

impl WaitArgs {
    pub async fn wait_for_run(&self, client: &Client, client_args: &ClientArgs, id: i64) -> anyhow::Result<ExitStatus> {
        // The progress bar is drawn only on a terminal.
        let bar = ProgressBar::new(1_000).with_style(ProgressStyle::default_spinner());
        let (started_at, mut reported_activity) = (Instant::now(), None);
        let print_lines = |lines: &[LogLine]| {
            bar.suspend(|| {
                lines.iter().for_each(|line| {
                    print_stderr_styled(&format_log_line(line.at, line.level.as_str(), &line.message, true))
                })
            });
            Ok(())
        };
        let update_progress = |run: &Run| {
            let activity = describe_activity(run).unwrap_or_else(|| "running".into());
            if bar.is_hidden()
                && run.waiting_for.is_some()
                && started_at.elapsed() > WAIT_REASON_DELAY
                && reported_activity.is_none()
            {
                print_stderr(&format!("run {id} is {activity}"));
                reported_activity = Some(activity.clone());
            }
            let bar_template = if run.progress.is_some() { "[{bar:24}] {percent:>3}% " } else { "" };
            let style =
                ProgressStyle::with_template(&format!("{{spinner}} run {id} {bar_template}{{elapsed}} {{wide_msg}}"));
            bar.set_style(style.expect("the template is valid").progress_chars("=> "));
            bar.set_position((run.progress.unwrap_or(0.0) * 10.0) as u64);
            bar.set_message(escape_line(&activity).into_owned());
            bar.tick();
        };
        let run = follow_run(client, id, LogFilter::default(), self.timeout, print_lines, update_progress).await;
        bar.finish_and_clear();

        let run = run?;
        terminal::ignore_broken_pipe(match &run.result {
            _ if client_args.is_json() => terminal::print_json(&run),
            Some(result) => print_result(result.as_str()),
            None => Ok(()),
        })?;
        print_stderr_styled(&format_summary(&run, reported_activity));
        Ok(ExitStatus::from_state(run.state))
    }
}

/// Formats the run's final status line, omitting the activity if it equals `reported_activity`.
pub fn format_summary(run: &Run, reported_activity: Option<String>) -> String {
    let state = get_style(&run.state.to_string()).for_stderr().apply_to(run.state);
    if !run.state.has_ended() {
        let reason = describe_activity(run)
            .filter(|activity| reported_activity.as_ref() != Some(activity))
            .map(|activity| format!(" ({})", escape_line(&activity)));
        return format!("timed out: run {} is still {state}, and continues{}", run.id, reason.unwrap_or_default());
    }
    let details = [
        run.run_ms.map(|elapsed_ms| format!(" in {}", format_millis(elapsed_ms))),
        run.row_count.map(|count| format!(", {}", format_count(count as usize, "row"))),
        run.refresh.as_ref().map(|refresh| format!(", {refresh}")),
        run.error.as_ref().map(|error| format!(": {}", terminal::indent_continuation(error, 2))),
    ];
    format!("run {} {state}{}", run.id, details.into_iter().flatten().collect::<String>())
}

/// Returns the run once it has ended and its last log line has been printed, or in its current state after `timeout`.
/// Retries during a database outage, since the run survives a database restart.
pub async fn follow_run(
    client: &Client,
    id: i64,
    mut filter: LogFilter,
    timeout: Option<Duration>,
    mut print_lines: impl FnMut(&[LogLine]) -> io::Result<()>,
    mut update_progress: impl FnMut(&Run),
) -> anyhow::Result<Run> {
    let (started_at, mut is_reachable) = (Instant::now(), true);
    let remaining_time = || timeout.map_or(Duration::MAX, |timeout| timeout.saturating_sub(started_at.elapsed()));
    loop {
        let poll = async {
            let run = client.wait_for_run(id, Some(REFRESH_INTERVAL.min(remaining_time()))).await?;
            read_log(client, id, &mut filter, &mut print_lines).await.map(|()| run)
        };
        match poll.await {
            Ok(run) if run.state.has_ended() || remaining_time().is_zero() => return Ok(run),
            Ok(run) => {
                is_reachable = true;
                update_progress(&run);
            }
            Err(error) if is_outage(&error) && !remaining_time().is_zero() => {
                if std::mem::take(&mut is_reachable) {
                    print_stderr(&format!("{error}; still waiting for run {id}"));
                }
                tokio::time::sleep(Duration::from_secs(1).min(remaining_time())).await;
            }
            Err(error) => return Err(error),
        }
    }
}

fn is_outage(error: &anyhow::Error) -> bool {
    error.downcast_ref::<client::Error>().is_some_and(|error| error.kind == ErrorKind::Unavailable)
}

/// Passes the log lines that exist now to `print_lines`, and advances `filter.after` past them.
pub async fn read_log(
    client: &Client,
    id: i64,
    filter: &mut LogFilter,
    print_lines: &mut impl FnMut(&[LogLine]) -> io::Result<()>,
) -> anyhow::Result<()> {
    loop {
        let logs = client.list_log_lines(id, filter).await?;
        filter.after = Some(logs.after);
        if !logs.items.is_empty() {
            print_lines(&logs.items)?;
        }
        if !logs.more {
            return Ok(());
        }
    }
}
