//! `pgjobd dev`: a node on a private PostgreSQL, with the example module.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Context;
use rustix::process::{Signal, getpid, kill_process};
use tokio::signal::unix::{SignalKind, signal};

use crate::cli::args::daemon::DaemonArgs;
use crate::cli::output::terminal::quote_shell_word;
use crate::cli::runtime::block_on;
use crate::client::{Client, ErrorKind};
use crate::daemon;
use crate::dev_server::{Cluster, ClusterOptions};
use crate::postgres::config::settings::Settings;
use crate::postgres::connect;
use crate::store::migrate::{Migrator, Release};

/// The name of both the daemon's role and its database. As in production, the role is not a superuser.
const ROLE_NAME: &str = "pgjobd";

const EXAMPLE_FILES: [(&str, &str); 3] = [
    ("example.json", include_str!("../../../modules/example/example.json")),
    ("database-size.sql", include_str!("../../../modules/example/database-size.sql")),
    ("long-transactions.js", include_str!("../../../modules/example/long-transactions.js")),
];

#[derive(clap::Args)]
pub struct DevArgs {
    /// The directory for the database and the modules [default: ~/.local/share/pgjobd]
    #[arg(long, env = "PGJOBD_DATA_DIR", value_name = "DIR")]
    data_dir: Option<PathBuf>,
    #[command(flatten)]
    daemon: DaemonArgs,
}

pub fn run(mut args: DevArgs) -> anyhow::Result<ExitCode> {
    args.daemon.start_logging("info,pgjobd::run=debug")?;
    let data_directory = std::path::absolute(args.data_dir.map_or_else(Cluster::get_default_directory, Ok)?)?;
    let mut cluster = Cluster::start(&data_directory, ClusterOptions::default())?;
    let modules = match &args.daemon.modules {
        Some(modules) => modules.clone(),
        None => args.daemon.modules.insert(ensure_modules_directory(&data_directory)?).clone(),
    };
    // Ignore the user's PG* variables, which refer to another server.
    let build_settings = |role, database| Settings::with_environment(Some(&cluster.build_url(role, database)), []);

    block_on(async {
        let (listener, address) = args.daemon.bind_admin_port().await?;
        create_database(&build_settings("postgres", "postgres")?).await?;
        let release = Release::current();
        // If the upgrade has to wait, as for the lease of a node that was just killed, the daemon retries it.
        Migrator::connect(&build_settings(ROLE_NAME, ROLE_NAME)?, &release).await?.try_upgrade().await?;
        let psql_url = format!("{}&options=-csearch_path%3Dpublic,pgjobd", cluster.build_url(ROLE_NAME, ROLE_NAME));
        println!("\nweb UI   http://{address}/login#{}", replace_token(build_settings(ROLE_NAME, ROLE_NAME)?).await?);
        println!("admin    http://{address}\nmodules  {}", modules.display());
        println!("shell    export PGJOBD_DATABASE_URL={}", quote_shell_word(&cluster.build_url(ROLE_NAME, ROLE_NAME)));
        let psql_path = quote_shell_word(&cluster.get_binary_path("psql").to_string_lossy());
        println!("psql     {psql_path} {}", quote_shell_word(&psql_url));
        println!("as dba   {psql_path} {}\n", quote_shell_word(&cluster.build_url("postgres", ROLE_NAME)));
        println!("Ctrl-C stops pgjobd and PostgreSQL. The data stays in {}.\n", data_directory.display());
        if std::io::stdout().is_terminal() {
            tokio::spawn(terminate_on_terminal_close());
        }
        daemon::run(args.daemon.to_config(build_settings(ROLE_NAME, ROLE_NAME)?), listener).await
    })?;
    cluster.stop()?;
    Ok(ExitCode::SUCCESS)
}

/// Sends SIGTERM to this process when its terminal closes. SIGHUP normally requests a reload, but a closing terminal
/// sends it too, and Ctrl-C is then no longer possible.
async fn terminate_on_terminal_close() -> std::io::Result<()> {
    let mut hangup = signal(SignalKind::hangup())?;
    while std::io::stdout().is_terminal() {
        hangup.recv().await;
    }
    Ok(kill_process(getpid(), Signal::TERM)?)
}

/// Returns the modules directory. The example is written only when that is created, so that edits and deletions
/// persist.
fn ensure_modules_directory(data_directory: &Path) -> anyhow::Result<PathBuf> {
    let modules = data_directory.join("modules");
    if !modules.exists() {
        let example_directory = modules.join("example");
        std::fs::create_dir_all(&example_directory)
            .and_then(|()| {
                EXAMPLE_FILES.iter().try_for_each(|(name, text)| std::fs::write(example_directory.join(name), text))
            })
            .with_context(|| format!("cannot write the example module to {}", example_directory.display()))?;
    }
    Ok(modules)
}

async fn create_database(superuser: &Settings) -> anyhow::Result<()> {
    let (client, connection) = connect::open_writable_client(superuser).await?;
    tokio::spawn(connection);
    if client.query_opt("select from pg_roles where rolname = $1", &[&ROLE_NAME]).await?.is_none() {
        client.batch_execute(&format!("create role {ROLE_NAME} login")).await?;
    }
    if client.query_opt("select from pg_database where datname = $1", &[&ROLE_NAME]).await?.is_none() {
        client.batch_execute(&format!("create database {ROLE_NAME} owner {ROLE_NAME}")).await?;
    }
    Ok(())
}

/// Revokes the token of the previous start and returns a new one, since a token's secret cannot be retrieved again.
async fn replace_token(settings: Settings) -> anyhow::Result<String> {
    const TOKEN_NAME: &str = "pgjobd dev";
    let client = Client::new(settings);
    match client.revoke_token(TOKEN_NAME, Some(ROLE_NAME)).await {
        Err(error) if error.kind != ErrorKind::NotFound => Err(error.into()),
        _ => Ok(client.create_token(TOKEN_NAME, None, None).await?),
    }
}
