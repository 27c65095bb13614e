//! `pgjobd serve`: runs a node.

use std::process::ExitCode;

use crate::cli::args::daemon::DaemonArgs;
use crate::cli::args::database::DatabaseArgs;
use crate::cli::runtime::block_on;
use crate::daemon;

#[derive(clap::Args)]
pub struct ServeArgs {
    #[command(flatten)]
    database: DatabaseArgs,
    #[command(flatten)]
    daemon: DaemonArgs,
}

pub fn run(args: ServeArgs) -> anyhow::Result<ExitCode> {
    args.daemon.start_logging("info")?;
    let config = args.daemon.to_config(args.database.load_settings()?);
    block_on(async { daemon::run(config, args.daemon.bind_admin_port().await?.0).await })?;
    Ok(ExitCode::SUCCESS)
}
