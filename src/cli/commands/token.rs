//! `pgjobd token`: tokens for the HTTP API and the web UI.

use std::time::Duration;

use serde_json::json;

use crate::cli::args::client::ClientArgs;
use crate::cli::exit::ExitStatus;
use crate::cli::output::listing::Listing;
use crate::cli::output::table::Table;
use crate::cli::output::terminal::{self, format_time, print_stderr};
use crate::client::Page;
use crate::client::tokens::Token;
use crate::domain::quantity::parse_duration;

#[derive(clap::Subcommand)]
pub enum TokenCommand {
    /// Create a token and print it. It cannot be shown again
    Create {
        #[command(flatten)]
        token: TokenArgs,
        /// How long the token is valid: 90days [default: until it is revoked]
        #[arg(long, value_parser = parse_duration, value_name = "TIME")]
        valid_for: Option<Duration>,
    },
    /// List tokens, without their secrets
    List(ClientArgs),
    /// Revoke a token immediately
    Revoke(TokenArgs),
}

#[derive(clap::Args)]
pub struct TokenArgs {
    /// What the token is for
    name: String,
    /// The role that the token acts as, of which you are a member [default: you]
    #[arg(long)]
    role: Option<String>,
    #[command(flatten)]
    client_args: ClientArgs,
}

pub async fn run(command: TokenCommand) -> anyhow::Result<ExitStatus> {
    match command {
        TokenCommand::Create { token: TokenArgs { name, role, client_args }, valid_for } => {
            let secret = client_args.create_client()?.create_token(&name, valid_for, role.as_deref()).await?;
            match client_args.is_json() {
                true => terminal::print_json(&json!({ "name": name, "token": secret }))?,
                false => {
                    terminal::print_stdout(&secret).map(|()| print_stderr("keep it now: it cannot be shown again"))?
                }
            }
        }
        TokenCommand::List(client_args) => {
            let (client, table) =
                (client_args.create_client()?, Table::new(["NAME", "ROLE", "CREATED", "EXPIRES", "LAST USED", "NOTE"]));
            let empty_message = "no tokens yet: make one with pgjobd token create NAME";
            let listing = Listing { json: client_args.is_json(), table, limit: u64::MAX, cursor: None, empty_message };
            listing.print(async |_, _| Ok(Page { items: client.list_tokens().await?, next: None }), format_row).await?;
        }
        TokenCommand::Revoke(TokenArgs { name, role, client_args }) => {
            client_args.create_client()?.revoke_token(&name, role.as_deref()).await?;
            client_args.print_response(&json!({ "name": name, "revoked": true }), &format!("{name} is revoked"))?;
        }
    }
    Ok(ExitStatus::Success)
}

fn format_row(token: &Token) -> Vec<String> {
    vec![
        token.name.clone(),
        token.role.clone(),
        format_time(token.created),
        token.expires.map_or("never".into(), format_time),
        token.last_used.map_or("never".into(), format_time),
        token.problem.clone().unwrap_or_default(),
    ]
}
