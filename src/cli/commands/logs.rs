//! `pgjobd logs`: prints a run's log.

use std::io::{self, BufWriter, Write};

use super::follow::{follow_run, format_summary, read_log};
use crate::cli::args::client::ClientArgs;
use crate::cli::exit::ExitStatus;
use crate::cli::output::terminal::{self, format_log_line, print_stderr_styled};
use crate::client::logs::{LogFilter, LogLine};
use crate::domain::attempt::Level;

#[derive(clap::Args)]
pub struct LogsArgs {
    /// A run's id, or a job's name for its latest run
    #[arg(value_name = "RUN|JOB")]
    target: String,
    /// Keep printing until the run ends, and exit with its outcome
    #[arg(long, short)]
    follow: bool,
    /// The minimum level to print
    #[arg(long, ignore_case = true)]
    level: Option<Level>,
    #[command(flatten)]
    client_args: ClientArgs,
}

pub async fn run(args: LogsArgs) -> anyhow::Result<ExitStatus> {
    let client = args.client_args.create_client()?;
    let id = super::runs::resolve_run_id(&client, &args.target).await?;
    let mut filter = LogFilter { level: args.level, ..LogFilter::default() };
    let mut print_lines = |lines: &[LogLine]| {
        let mut stdout = BufWriter::new(io::stdout().lock());
        for line in lines {
            match args.client_args.is_json() {
                true => terminal::write_json(&mut stdout, line)?,
                false => writeln!(stdout, "{}", format_log_line(line.at, line.level.as_str(), &line.message, false))?,
            }
        }
        stdout.flush()
    };
    if !args.follow {
        return read_log(&client, id, &mut filter, &mut print_lines).await.map(|()| ExitStatus::Success);
    }
    // Fail now if the database is unreachable. `follow_run` retries only outages that begin later.
    client.get_run_state(id).await?;
    let run = match follow_run(&client, id, filter, None, print_lines, |_| {}).await {
        Err(error) if terminal::is_broken_pipe(&error) => return Ok(ExitStatus::BrokenPipe),
        run => run?,
    };
    print_stderr_styled(&format_summary(&run, None));
    Ok(ExitStatus::from_state(run.state))
}
