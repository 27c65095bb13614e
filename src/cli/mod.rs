//! The command line's entry point: parses the arguments and dispatches to a subcommand.

mod args;
mod commands;
mod exit;
mod output;
mod runtime;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use self::commands::{check, dev, migrate, next, script_process, serve, user};
use self::output::terminal;

#[derive(Parser)]
#[command(name = "pgjobd", version, about)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a node: install the schema, fire ticks and execute runs
    Serve(serve::ServeArgs),
    /// Run a node on a private PostgreSQL, with the example module
    Dev(dev::DevArgs),
    /// Only install or upgrade the schema
    Migrate(migrate::MigrateArgs),
    /// Validate modules, with no database
    Check(check::CheckArgs),
    /// Print the next times at which a schedule fires
    Next(next::NextArgs),
    #[command(flatten)]
    User(user::UserCommand),
    #[command(hide = true)]
    ScriptProcess(script_process::ScriptProcessArgs),
}

/// Ignores empty environment variables, which Compose files and systemd units use to mean unset.
fn ignore_empty_variables(command: clap::Command) -> clap::Command {
    let is_empty = |arg: &clap::Arg| arg.get_env().and_then(std::env::var_os).is_some_and(|value| value.is_empty());
    command.mut_args(|arg| if is_empty(&arg) { arg.env(None) } else { arg }).mut_subcommands(ignore_empty_variables)
}

/// Builds the clap definition. For `script-process` the other subcommands are omitted, since a run waits for that
/// process to start.
fn build_command() -> clap::Command {
    const SCRIPT_PROCESS: &str = "script-process";
    if std::env::args_os().nth(1).is_some_and(|name| name == SCRIPT_PROCESS) {
        let subcommand =
            <script_process::ScriptProcessArgs as clap::Args>::augment_args(clap::Command::new(SCRIPT_PROCESS));
        return clap::Command::new("pgjobd").subcommand(subcommand);
    }
    ignore_empty_variables(Cli::command())
}

pub fn main() -> ExitCode {
    let matches = build_command().get_matches();
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    let result = match cli.command {
        Command::Serve(args) => serve::run(args),
        Command::Dev(args) => dev::run(args),
        Command::Migrate(args) => migrate::run(args),
        Command::Check(args) => check::run(args),
        Command::Next(args) => next::run(args),
        Command::User(command) => return command.run(Cli::command),
        Command::ScriptProcess(args) => script_process::run(args),
    };
    result.unwrap_or_else(|error| {
        // Once logging is initialized, log consumers expect every line in the log format.
        if tracing::enabled!(tracing::Level::ERROR) {
            tracing::error!("{error:#}");
        } else {
            terminal::print_stderr(&format!("pgjobd: {error:#}"));
        }
        ExitCode::FAILURE
    })
}
