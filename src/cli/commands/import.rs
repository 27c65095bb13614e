//! `pgjobd import pg_cron`.

use std::io::Write;
use std::time::Duration;

use serde_json::json;

use crate::cli::args::client::ClientArgs;
use crate::cli::exit::ExitStatus;
use crate::cli::output::table::Table;
use crate::cli::output::terminal::{self, format_count, print_stderr};
use crate::client::pg_cron::{ImportEntry, PgCronMigration, SwitchDirection};
use crate::domain::quantity::parse_duration;

#[derive(clap::Subcommand)]
pub enum ImportCommand {
    /// Convert cron.job into the module pg_cron, whose jobs are initially disabled
    #[command(name = "pg_cron", alias = "pg-cron")]
    PgCron(PgCronArgs),
}

#[derive(clap::Args)]
pub struct PgCronArgs {
    /// Print the module, and change nothing
    #[arg(long, group = "action")]
    print: bool,
    /// Import, then disable the jobs in pg_cron and enable them in pgjobd together
    #[arg(long, group = "action")]
    cutover: bool,
    /// Disable the imported jobs in pgjobd and enable them in pg_cron together
    #[arg(long, group = "action")]
    undo: bool,
    /// Call pgjobd.grant_access for the jobs' roles
    #[arg(long, conflicts_with_all = ["print", "undo"])]
    grant_access: bool,
    /// Switch immediately, even if jobs are running or no daemon could run them
    #[arg(long, requires = "action", conflicts_with = "print")]
    force: bool,
    /// How long to wait for running jobs to end
    #[arg(long, default_value = "5m", value_parser = parse_duration, value_name = "TIME")]
    timeout: Duration,
    /// The database with pg_cron, on the same server [default: this one, or else cron.database_name]
    #[arg(long, value_name = "NAME")]
    cron_database: Option<String>,
    /// The time zone of the schedules [default: cron.timezone]
    #[arg(long, value_name = "ZONE")]
    timezone: Option<String>,
    #[command(flatten)]
    client_args: ClientArgs,
}

/// The timeout for a daemon to complete a probe run.
const PROBE_TIMEOUT: Duration = Duration::from_secs(60);

pub async fn run(ImportCommand::PgCron(args): ImportCommand) -> anyhow::Result<ExitStatus> {
    let settings = args.client_args.database.load_settings()?;
    // `--undo` writes no schedule, so it must not fail because the time zone is unknown.
    let timezone = if args.undo { Some("UTC") } else { args.timezone.as_deref() };
    let mut migration = PgCronMigration::load(settings, args.cron_database.as_deref(), timezone).await?;
    if migration.own_jobs_only {
        print_stderr("pg_cron shows this role only its own jobs; a superuser sees all");
    }
    if args.print {
        let module = serde_json::to_string_pretty(&migration.build_module())?;
        for entry in migration.entries.iter().filter(|entry| !entry.movable) {
            print_stderr(&format!("left out {}: {}", entry.name, entry.note.as_deref().unwrap_or_default()));
        }
        let mut stdout = std::io::stdout().lock();
        module.lines().try_for_each(|line| writeln!(stdout, "{}", terminal::escape_json(line)))?;
        return Ok(ExitStatus::Success);
    }

    let imported_count = if args.undo {
        migration.reconcile_entries().await.map(|_| 0)?
    } else {
        migration.import_jobs(args.grant_access).await?
    };
    let direction = [(args.cutover, SwitchDirection::Cutover), (args.undo, SwitchDirection::Undo)]
        .into_iter()
        .find(|(is_requested, _)| *is_requested);
    let mut switched_count = 0;
    if let Some((_, direction)) = direction {
        if !args.force {
            if args.cutover {
                migration.check_ready(PROBE_TIMEOUT).await?;
            }
            migration
                .wait_until_idle(direction, args.timeout, |names| {
                    print_stderr(&format!("waiting for these to end: {names}"))
                })
                .await?;
        }
        switched_count = migration.switch_jobs(direction).await?;
    }
    for (index, problem) in (0..).zip(migration.list_problems().await?) {
        let note = &mut migration.entries[index].note;
        *note = [note.take(), problem].into_iter().flatten().reduce(|note, problem| format!("{note}; {problem}"));
    }

    if args.client_args.is_json() {
        let response = json!({ "imported": imported_count, "switched": switched_count, "jobs": migration.entries });
        terminal::ignore_broken_pipe(terminal::print_json(&response))?;
        return Ok(ExitStatus::Success);
    }
    terminal::ignore_broken_pipe(print_table(&migration.entries))?;
    print_stderr(&match (args.cutover, args.undo) {
        (true, _) => format!("switched {} to pgjobd; --undo switches back", format_count(switched_count, "job")),
        (_, true) => format!("switched {} back to pg_cron", format_count(switched_count, "job")),
        _ => format!(
            "imported {}, disabled, in zone {}; --cutover switches over",
            format_count(imported_count, "job"),
            migration.timezone
        ),
    });
    let unmovable_count = migration.entries.iter().filter(|entry| !entry.movable && entry.on_in_pg_cron).count();
    if unmovable_count > 0 {
        print_stderr(&format!(
            "{} cannot move: see the notes before you remove pg_cron",
            format_count(unmovable_count, "job")
        ));
    }
    Ok(ExitStatus::Success)
}

fn print_table(entries: &[ImportEntry]) -> std::io::Result<()> {
    let mut table = Table::new(["JOBID", "NAME", "OWNER", "SCHEDULE", "INTERVAL", "ON IN", "NOTE"]);
    for entry in entries {
        let enabled_in = match (entry.on_in_pg_cron, entry.on_in_pgjobd) {
            (true, true) => "both",
            (true, false) => "pg_cron",
            (false, true) => "pgjobd",
            (false, false) => "neither",
        };
        let [interval, note] = [&entry.interval, &entry.note].map(|text| text.as_deref().unwrap_or_default());
        table.add_row([
            &entry.jobid.to_string(),
            &entry.name,
            &entry.owner,
            &entry.schedule,
            interval,
            enabled_in,
            note,
        ]);
    }
    table.print()
}
