//! The `--params` flag: a run's params, from the argument, a file or standard input.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, ensure};

use crate::cli::output::terminal::quote_shell_word;
use crate::client::Json;

/// Limits how much is read, so that an endless input is rejected. Far above any practical `--max-params`.
const MAX_PARAMS_BYTES: u64 = 256 << 20;

#[derive(clap::Args)]
pub struct ParamsArgs {
    /// A JSON object, @FILE to read one from a file, or - for standard input
    #[arg(long, short, default_value = "{}", value_name = "JSON")]
    params: String,
}

impl ParamsArgs {
    pub fn read_json(&self) -> anyhow::Result<Json> {
        let mut text = String::new();
        let mut read_source = |source: &mut dyn Read| source.take(MAX_PARAMS_BYTES).read_to_string(&mut text).map(drop);
        match (self.params.trim(), self.params.trim().strip_prefix('@')) {
            ("-", _) => read_source(&mut std::io::stdin()),
            (_, Some(path)) => std::fs::File::open(path).and_then(|mut file| read_source(&mut file)),
            (json, None) => read_source(&mut json.as_bytes()),
        }
        .map_err(|error| anyhow::anyhow!("cannot read --params {}: {error}", self.params))?;
        let json: Json = text.parse().with_context(|| match self.params.trim() {
            path if text == path && (path.ends_with(".json") || Path::new(path).is_file()) => {
                format!(
                    "--params is not JSON; to read that file, write --params {}",
                    quote_shell_word(&format!("@{path}"))
                )
            }
            _ => r#"--params is not JSON such as '{"day": "2027-01-04"}'"#.into(),
        })?;
        ensure!(json.as_str().starts_with('{'), r#"--params must be a JSON object; wrap the value: {{"value": ...}}"#);
        Ok(json)
    }
}
