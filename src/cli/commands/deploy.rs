//! `pgjobd deploy` and `undeploy`: install and remove modules directly in the database, with no modules directory.

use anyhow::anyhow;
use serde_json::json;

use crate::cli::args::client::ClientArgs;
use crate::cli::exit::ExitStatus;
use crate::cli::output::terminal::{format_count, print_stderr};

#[derive(clap::Args)]
pub struct DeployArgs {
    #[command(flatten)]
    client_args: ClientArgs,
    #[command(flatten)]
    source: super::check::CheckArgs,
}

pub async fn deploy_modules(DeployArgs { client_args, source }: DeployArgs) -> anyhow::Result<ExitStatus> {
    let (mut modules, mut errors) = (Vec::new(), Vec::new());
    for result in source.read_modules().await? {
        result.warnings.iter().for_each(|warning| print_stderr(&format!("warning: {warning}")));
        match result.content {
            Ok(module) => modules.push(module),
            Err(error) => errors.push(error),
        }
    }
    if !errors.is_empty() {
        print_stderr(&errors.join("\n"));
        return Err(anyhow!("nothing was deployed"));
    }
    for deployed in client_args.create_client()?.deploy_modules(&modules).await? {
        let message = format!(
            "{}: {}, {}, {}",
            format!("{} {}", deployed.name, deployed.version).trim_end(),
            if deployed.changed { "deployed" } else { "unchanged" },
            format_count(deployed.jobs, "job"),
            format_count(deployed.textresources, "text resource"),
        );
        client_args.print_response(&deployed, &message)?;
    }
    Ok(ExitStatus::Success)
}

#[derive(clap::Args)]
pub struct UndeployArgs {
    /// The module's name, without its version
    module: String,
    #[command(flatten)]
    client_args: ClientArgs,
}

pub async fn undeploy_module(UndeployArgs { module, client_args }: UndeployArgs) -> anyhow::Result<ExitStatus> {
    client_args.create_client()?.undeploy_module(&module).await?;
    client_args
        .print_response(&json!({ "name": module, "removed": true }), &format!("{module}: removed, with its jobs"))?;
    Ok(ExitStatus::Success)
}
