//! `pgjobd output`: streams a run's output rows.

use std::io::{self, IsTerminal, Write};

use futures_util::TryStreamExt;

use crate::cli::args::client::ClientArgs;
use crate::cli::exit::ExitStatus;
use crate::cli::output::terminal::{escape_multiline, print_stderr};
use crate::client::output::OutputFormat;
use crate::client::runs::RunState;

#[derive(clap::Args)]
pub struct OutputArgs {
    /// A run's id, or a job's name for its latest run
    #[arg(value_name = "RUN|JOB")]
    target: String,
    /// [default: csv, or jsonl with --json]
    #[arg(long, ignore_case = true)]
    format: Option<OutputFormat>,
    /// The CSV columns, comma-separated [default: every key]
    #[arg(long, value_delimiter = ',', value_name = "NAMES")]
    columns: Vec<String>,
    #[command(flatten)]
    client_args: ClientArgs,
}

pub async fn run(OutputArgs { target, format, columns, client_args }: OutputArgs) -> anyhow::Result<ExitStatus> {
    let format = format.unwrap_or(if client_args.is_json() { OutputFormat::Jsonl } else { OutputFormat::Csv });
    anyhow::ensure!(
        format == OutputFormat::Csv || columns.is_empty(),
        "--columns is for CSV; JSON Lines has every key"
    );
    let columns: Vec<String> = columns.iter().map(|name| name.trim().to_owned()).collect();
    let client = client_args.create_client()?;
    let id = super::runs::resolve_run_id(&client, &target).await?;
    let state = client.get_run_state(id).await?;
    if state != RunState::Succeeded {
        print_stderr(&format!("the state of run {id} is {state}, and only a run that has succeeded has output"));
        return Ok(ExitStatus::Failure);
    }
    let mut chunks = client.stream_output(id, format, &columns).await?;
    let mut stdout = io::stdout().lock();
    // Control characters are escaped only for a terminal. A file or a pipe receives the data unchanged.
    let is_terminal = stdout.is_terminal();
    let mut is_empty = true;
    while let Some(chunk) = chunks.try_next().await? {
        is_empty &= chunk.is_empty();
        match is_terminal {
            true => stdout.write_all(escape_multiline(&String::from_utf8_lossy(&chunk)).as_bytes())?,
            false => stdout.write_all(&chunk)?,
        }
    }
    stdout.flush()?;
    if is_empty {
        print_stderr(&format!("run {id} has no output rows; pgjobd show {id} prints its result"));
    }
    Ok(ExitStatus::Success)
}
