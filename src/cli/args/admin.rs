//! The flags for the admin port's limits.

use std::time::Duration;

use crate::domain::quantity::parse_duration_of_at_least_one_second;
use crate::http;
use crate::modules::loader::FileLimits;

#[derive(clap::Args)]
#[command(next_help_heading = "Admin port")]
pub struct AdminArgs {
    /// The DNS names under which browsers and token-free callers reach the port. Addresses and localhost need none
    #[arg(long, env = "PGJOBD_ADMIN_HOST", value_delimiter = ',', value_parser = parse_host, value_name = "NAMES")]
    admin_host: Vec<String>,
    /// The maximum number of HTTP connections
    #[arg(long, env = "PGJOBD_ADMIN_CONNECTIONS", default_value_t = 512, value_parser = clap::value_parser!(u16).range(2..), value_name = "N")]
    admin_connections: u16,
    /// The timeout for a client to send a request's head or its body, or to read a response
    #[arg(long, env = "PGJOBD_ADMIN_TIMEOUT", default_value = "30s", value_parser = parse_duration_of_at_least_one_second, value_name = "TIME")]
    admin_timeout: Duration,
}

/// Parses an `--admin-host` value, which may also be a name with a port, or a URL.
fn parse_host(text: &str) -> Result<String, String> {
    let text = text.trim();
    let uri = text.parse::<axum::http::Uri>().ok();
    match uri.as_ref().and_then(|uri| uri.host()).filter(|name| !name.contains('*')) {
        Some(name) => Ok(name.trim_end_matches('.').to_ascii_lowercase()),
        None if text.is_empty() => Ok(String::new()),
        None => Err("write a whole name, such as jobs.example.com".into()),
    }
}

impl AdminArgs {
    pub fn to_config(&self, params_bytes: u64, file_limits: FileLimits) -> http::HttpConfig {
        http::HttpConfig {
            allowed_hosts: self.admin_host.clone(),
            max_connections: self.admin_connections.into(),
            timeout: self.admin_timeout,
            max_params_bytes: params_bytes,
            file_limits,
        }
    }
}
