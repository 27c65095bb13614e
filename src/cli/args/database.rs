//! The flag that selects the database.

use crate::postgres::config::settings::Settings;

#[derive(clap::Args)]
pub struct DatabaseArgs {
    /// A URL or a key=value string. Defaults to DATABASE_URL, and libpq's PG* variables supply missing parameters
    #[arg(long, env = "PGJOBD_DATABASE_URL", hide_env_values = true, value_name = "URL")]
    database_url: Option<String>,
}

impl DatabaseArgs {
    pub fn load_settings(&self) -> anyhow::Result<Settings> {
        Settings::new(self.database_url.clone().or_else(|| std::env::var("DATABASE_URL").ok()).as_deref())
    }
}
