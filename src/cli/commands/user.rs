//! Dispatches the subcommands that inspect and control jobs. Each logs in as the user's role, and needs no admin port.

use std::process::ExitCode;

use super::{control, deploy, doctor, dry_run, import, jobs, logs, manual, output, pause, runs, show, token};
use crate::cli::args::client::ClientArgs;
use crate::cli::exit::ExitStatus;
use crate::cli::output::terminal::{is_broken_pipe, print_stderr};
use crate::cli::runtime::block_on;

#[derive(clap::Subcommand)]
pub enum UserCommand {
    /// List jobs, with their next and last runs and their problems
    Jobs(jobs::JobsArgs),
    /// List runs, newest first
    Runs(runs::RunsArgs),
    /// Print the details of a run or a job
    Show(show::ShowArgs),
    /// Start a run of a job
    Submit(control::SubmitArgs),
    /// Print a run's log
    Logs(logs::LogsArgs),
    /// Print a run's output rows as CSV or JSON Lines
    Output(output::OutputArgs),
    /// Stop runs, with their children
    Cancel(control::CancelArgs),
    /// Run an ended run again
    Restart(control::RestartArgs),
    /// Enable jobs
    Enable(jobs::SetEnabledArgs),
    /// Stop jobs' ticks and hold their waiting runs. A running one finishes
    Disable(jobs::SetEnabledArgs),
    /// Start no more runs, on any node
    Pause(pause::PauseArgs),
    /// End a pause
    Resume(ClientArgs),
    /// Install or update modules directly in the database
    Deploy(deploy::DeployArgs),
    /// Remove a deployed module, with its jobs
    Undeploy(deploy::UndeployArgs),
    /// Run a .sql or .js file once, in a transaction that is rolled back
    Try(dry_run::DryRunArgs),
    /// Check the connection, privileges, clock, LISTEN, nodes and jobs, and suggest fixes
    Doctor(ClientArgs),
    /// Import the jobs of another scheduler
    #[command(subcommand)]
    Import(import::ImportCommand),
    /// Create, list and revoke tokens for the HTTP API and the web UI
    #[command(subcommand)]
    Token(token::TokenCommand),
    /// Print a shell's completion script
    Completions(manual::CompletionsArgs),
    /// Write the man pages
    Man(manual::ManArgs),
}

impl UserCommand {
    /// Runs the subcommand. `build_command` returns the clap definition of the whole command line.
    pub fn run(self, build_command: fn() -> clap::Command) -> ExitCode {
        let result = block_on(async {
            match self {
                UserCommand::Jobs(args) => jobs::list_jobs(args).await,
                UserCommand::Runs(args) => runs::run(args).await,
                UserCommand::Show(args) => show::run(args).await,
                UserCommand::Submit(args) => control::submit_run(args).await,
                UserCommand::Logs(args) => logs::run(args).await,
                UserCommand::Output(args) => output::run(args).await,
                UserCommand::Cancel(args) => control::cancel_runs(args).await,
                UserCommand::Restart(args) => control::restart_run(args).await,
                UserCommand::Enable(args) => jobs::set_jobs_enabled(args, true).await,
                UserCommand::Disable(args) => jobs::set_jobs_enabled(args, false).await,
                UserCommand::Pause(args) => pause::pause_nodes(args).await,
                UserCommand::Resume(args) => pause::resume_nodes(args).await,
                UserCommand::Deploy(args) => deploy::deploy_modules(args).await,
                UserCommand::Undeploy(args) => deploy::undeploy_module(args).await,
                UserCommand::Try(args) => dry_run::run(args).await,
                UserCommand::Doctor(args) => doctor::run(args).await,
                UserCommand::Import(args) => import::run(args).await,
                UserCommand::Token(args) => token::run(args).await,
                UserCommand::Completions(args) => manual::print_completions(args, build_command()),
                UserCommand::Man(args) => manual::write_man_pages(args, build_command()),
            }
        });
        match result {
            Ok(status) => status.into(),
            Err(error) if is_broken_pipe(&error) => ExitCode::SUCCESS,
            Err(error) => {
                print_stderr(&format!("pgjobd: {error:#}"));
                ExitStatus::from_error(&error).into()
            }
        }
    }
}
