//! The flags of every command that queries the database as the user's role.

use super::database::DatabaseArgs;
use super::format::FormatArgs;
use crate::cli::output::terminal;
use crate::client::Client;

#[derive(clap::Args)]
pub struct ClientArgs {
    #[command(flatten)]
    pub database: DatabaseArgs,
    #[command(flatten)]
    format: FormatArgs,
}

impl ClientArgs {
    pub fn create_client(&self) -> anyhow::Result<Client> {
        Ok(Client::new(self.database.load_settings()?))
    }

    pub fn is_json(&self) -> bool {
        self.format.json
    }

    /// Prints `json` with `--json`, and `text` otherwise. A broken pipe is not an error, since the command has already
    /// taken effect.
    pub fn print_response(&self, json: &impl serde::Serialize, text: &str) -> std::io::Result<()> {
        terminal::ignore_broken_pipe(if self.is_json() {
            terminal::print_json(json)
        } else {
            terminal::print_stdout(text)
        })
    }
}
