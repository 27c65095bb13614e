//! The flags that give scripts access to the network and to secrets.

use std::path::PathBuf;
use std::time::Duration;

use crate::domain::quantity::{parse_duration, parse_size};
use crate::executor::allowed_host::AllowedHost;
use crate::executor::script::{HttpClient, ScriptCapabilities, SecretStore};
use crate::postgres::config::settings::Settings;

#[derive(Clone)]
struct HostList(Vec<AllowedHost>);

fn parse_hosts(list: &str) -> Result<HostList, String> {
    let entries = list.split(|c: char| c == ',' || c.is_whitespace()).filter(|entry| !entry.is_empty());
    entries.map(str::parse).collect::<Result<_, _>>().map(HostList)
}

fn parse_directory(path: &str) -> Result<PathBuf, String> {
    Some(PathBuf::from(path)).filter(|path| path.is_dir()).ok_or("the path is not a directory".into())
}

#[derive(clap::Args)]
#[command(next_help_heading = "Web services")]
pub struct CapabilityArgs {
    /// The hosts that scripts may fetch from, comma-separated: host, host:port, *.domain, or public for any
    /// public address [default: none]
    #[arg(long, env = "PGJOBD_ALLOW_NET", value_parser = parse_hosts, value_name = "HOSTS")]
    allow_net: Vec<HostList>,
    /// The timeout of one fetch, including its redirects and its body
    #[arg(long, env = "PGJOBD_FETCH_TIMEOUT", default_value = "60s", value_parser = parse_duration, value_name = "TIME")]
    fetch_timeout: Duration,
    /// The maximum size of a fetch response's body
    #[arg(long, env = "PGJOBD_MAX_RESPONSE", default_value = "16MB", value_parser = parse_size, value_name = "SIZE")]
    max_response: u64,
    /// The directory in which job.secret(NAME) reads the file ROLE/NAME
    #[arg(long, env = "PGJOBD_SECRETS", value_parser = parse_directory, value_name = "DIR")]
    secrets: Option<PathBuf>,
}

impl CapabilityArgs {
    pub fn to_capabilities(&self, settings: &Settings) -> ScriptCapabilities {
        let allowed_hosts = self.allow_net.iter().flat_map(|hosts| hosts.0.clone()).collect();
        ScriptCapabilities {
            http_client: HttpClient::new(allowed_hosts, self.fetch_timeout, self.max_response),
            secrets: SecretStore { directory: self.secrets.clone(), admin_settings: settings.clone() },
        }
    }
}
