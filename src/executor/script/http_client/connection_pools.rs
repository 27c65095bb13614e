//! The HTTP clients, one for each `AddressScope`, so that a connection is never reused under another scope.

use std::time::Duration;

use reqwest::{Certificate, Client};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::sync::OnceCell;

use super::policy::AddressScope;
use super::resolver::Resolver;

/// Bounds the idle sockets of a node that sends requests to many different hosts.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);

/// Each client is built at its first request, since building reads the system's certificates.
#[derive(Default)]
pub struct ConnectionPools {
    listed_client: OnceCell<Client>,
    public_client: OnceCell<Client>,
}

impl ConnectionPools {
    pub async fn get_client(&self, scope: AddressScope) -> Result<&Client, String> {
        let client = match scope {
            AddressScope::Any => &self.listed_client,
            AddressScope::Public => &self.public_client,
        };
        let initialize = || async move {
            let result = tokio::task::spawn_blocking(move || build_client(scope)).await;
            let result = result.map_err(|error| error.to_string())?;
            result.map_err(|error| format!("cannot set up fetch: {:#}", anyhow::Error::from(error)))
        };
        client.get_or_try_init(initialize).await
    }
}

fn build_client(scope: AddressScope) -> reqwest::Result<Client> {
    raise_open_file_limit();
    #[expect(deprecated, reason = "ring is the one provider that is linked")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let roots = rustls_native_certs::load_native_certs().certs;
    let builder = Client::builder()
        .tls_certs_only(roots.iter().filter_map(|root| Certificate::from_der(root).ok()))
        .redirect(reqwest::redirect::Policy::none())
        .user_agent(concat!("pgjobd/", env!("CARGO_PKG_VERSION")))
        .dns_resolver(Resolver::new(scope))
        .pool_idle_timeout(IDLE_TIMEOUT)
        .tcp_nodelay(true);
    match scope {
        AddressScope::Any => builder.build(),
        AddressScope::Public => builder.no_proxy().build(),
    }
}

/// Each concurrent request holds a socket, and the usual soft limit is 1,024. On failure that limit stays in effect.
fn raise_open_file_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}
