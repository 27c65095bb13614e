//! `pgjobd migrate`: installs or upgrades the schema, or prints the upgrade plan.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::ensure;

use crate::cli::args::database::DatabaseArgs;
use crate::cli::output::terminal;
use crate::cli::runtime::block_on;
use crate::domain::quantity::parse_duration;
use crate::store::migrate::{Migrator, Release, Requirement, UpgradeOutcome, UpgradePlan, format_release_number};

const RETRY_DELAY: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct MigrateArgs {
    #[command(flatten)]
    database: DatabaseArgs,
    /// Change nothing; show the schema's version, the pending migrations and what they wait for
    #[arg(long)]
    status: bool,
    /// Change nothing; as --status, and list each object that would change and each lock
    #[arg(long, conflicts_with = "status")]
    dry_run: bool,
    /// How long to keep trying while other transactions hold locks
    #[arg(long, default_value = "1min", value_parser = parse_duration, value_name = "TIME")]
    timeout: Duration,
    /// How long one attempt may block other sessions while it waits for its locks [default: 750ms]
    #[arg(long, value_parser = parse_duration, value_name = "TIME")]
    lock_timeout: Option<Duration>,
}

pub fn run(args: MigrateArgs) -> anyhow::Result<ExitCode> {
    let (settings, release) = (args.database.load_settings()?, Release::current());
    block_on(async {
        let mut migrator = Migrator::connect(&settings, &release).await?;
        migrator.lock_timeout = args.lock_timeout.unwrap_or(migrator.lock_timeout);
        if !args.status && !args.dry_run {
            return upgrade_schema(&mut migrator, &release, args.timeout).await;
        }
        let plan = migrator.plan().await?;
        terminal::ignore_broken_pipe(print_plan(&plan, &release, args.dry_run))?;
        Ok(plan.refusal.map_or(Ok(()), Err)?)
    })?;
    Ok(ExitCode::SUCCESS)
}

async fn upgrade_schema(migrator: &mut Migrator<'_>, release: &Release, timeout: Duration) -> anyhow::Result<()> {
    let (started_at, mut last_message) = (Instant::now(), String::new());
    loop {
        match migrator.try_upgrade().await? {
            UpgradeOutcome::Applied => {
                break println!("the schema pgjobd is now at version {}", release.get_schema_version());
            }
            UpgradeOutcome::Unchanged => {
                break println!("the schema pgjobd is already at version {}", migrator.plan().await?.installed.version);
            }
            // Exit with success, so that a deployment proceeds to restart the nodes.
            outcome @ UpgradeOutcome::WaitingForNodes(_) => {
                println!(
                    "deferred: {outcome}\nRestart them with this version; the first new node then upgrades the schema."
                );
                return Ok(());
            }
            outcome => {
                let (message, timeout_text) = (outcome.to_string(), humantime::format_duration(timeout));
                ensure!(
                    started_at.elapsed() < timeout,
                    "nothing was changed within {timeout_text} (--timeout): {message}"
                );
                if message != last_message {
                    terminal::print_stderr(&message);
                }
                last_message = message;
                tokio::time::sleep(RETRY_DELAY).await;
            }
        }
    }
    migrator.drop_obsolete_objects().await?;
    let indexes = migrator.plan().await?.missing_indexes;
    if !indexes.is_empty() {
        println!("building {} concurrently, which first waits for open transactions to end", indexes.join(", "));
        if migrator.build_indexes().await?.is_none() {
            println!("another session is already building it");
        }
    }
    Ok(())
}

fn print_plan(plan: &UpgradePlan, release: &Release, lists_objects: bool) -> std::io::Result<()> {
    use std::io::Write;
    let mut stdout = std::io::stdout().lock();
    let mut print_field = |label: &str, text: &str| writeln!(stdout, "{label:12}{text}");
    let describe_version =
        |version: i32, number: &[i32]| format!("schema version {version}, release {}", format_release_number(number));
    match plan.installed.version {
        0 => print_field("installed", "nothing")?,
        version => print_field("installed", &describe_version(version, &plan.installed.release))?,
    }
    print_field("this binary", &describe_version(release.get_schema_version(), &release.number))?;
    for (index, migration) in release.migrations.iter().enumerate().skip(plan.installed.version as usize) {
        let compatibility_note = match migration.older_nodes_may_continue {
            _ if plan.installed.version == 0 => "",
            true => "; older nodes may continue",
            false => "; older nodes must stop first",
        };
        print_field("pending", &format!("migration {}{compatibility_note}", index + 1))?;
    }
    match plan.requirement {
        Requirement::UpToDate if plan.missing_indexes.is_empty() => print_field("pending", "nothing")?,
        Requirement::UpToDate => {}
        Requirement::NewerCompatible => print_field("pending", "nothing; this binary can use the newer schema")?,
        Requirement::OtherBuild => {
            print_field("pending", "functions and views, which another build of this release installed")?
        }
        Requirement::Migrations | Requirement::Definitions => print_field("pending", "functions and views")?,
    }
    for index in plan.missing_indexes.iter().filter(|_| plan.installed.version > 0) {
        print_field("pending", &format!("index {index}, which is built without blocking"))?;
    }
    for node in &plan.blocking_nodes {
        print_field("waits for", &format!("node {node} to stop"))?;
    }
    if !plan.lock_holders.is_empty() {
        print_field(
            "waits for",
            &format!("a lock: {}", crate::store::lock_holders::describe_lock_holders(&plan.lock_holders)),
        )?;
    }
    if lists_objects && !plan.requirement.is_satisfied() {
        let locks = match plan.requirement {
            _ if plan.locked_relations.is_empty() => "no table or view".into(),
            Requirement::Migrations => "every table and view in the schema pgjobd, until it commits".into(),
            _ => plan.locked_relations.join(", "),
        };
        print_field("would lock", &locks)?;
        plan.definition_changes.iter().try_for_each(|change| print_field("would", change))?;
    }
    Ok(())
}
