//! Resolves host names for `fetch`. A client connects only to the addresses that its resolver returns, so a name cannot
//! change its address between the check and the connection.

use std::collections::HashMap;
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::{Arc, Mutex};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use reqwest::dns::{Addrs, Name, Resolve, Resolving};

use super::policy::AddressScope;
use super::public_address::is_public_address;

type Lookup = Shared<BoxFuture<'static, Result<Vec<SocketAddr>, Arc<io::Error>>>>;

/// The addresses are omitted, so that a script cannot read internal DNS records.
#[derive(Debug, thiserror::Error)]
#[error("the host has no public address")]
pub struct NoPublicAddress;

pub struct Resolver {
    scope: AddressScope,
    /// By host name. A lookup blocks a thread, so concurrent connections to one host share a lookup.
    pending_lookups: Arc<Mutex<HashMap<String, Lookup>>>,
}

impl Resolver {
    pub fn new(scope: AddressScope) -> Resolver {
        Resolver { scope, pending_lookups: Arc::default() }
    }

    fn start_or_join_lookup(&self, host: &str) -> Lookup {
        let start_lookup = || {
            let (host, pending_lookups) = (host.to_owned(), self.pending_lookups.clone());
            let task = tokio::task::spawn_blocking(move || {
                let addresses = (host.as_str(), 0).to_socket_addrs().map(Iterator::collect);
                pending_lookups.lock().expect("no holder panics").remove(&host);
                addresses
            });
            async { task.await.map_err(io::Error::other).flatten().map_err(Arc::new) }.boxed().shared()
        };
        self.pending_lookups
            .lock()
            .expect("no holder panics")
            .entry(host.to_owned())
            .or_insert_with(start_lookup)
            .clone()
    }
}

impl Resolve for Resolver {
    fn resolve(&self, name: Name) -> Resolving {
        let (lookup, scope) = (self.start_or_join_lookup(name.as_str()), self.scope);
        Box::pin(async move { Ok(Box::new(filter_addresses(lookup.await?, scope)?.into_iter()) as Addrs) })
    }
}

fn filter_addresses(mut addresses: Vec<SocketAddr>, scope: AddressScope) -> Result<Vec<SocketAddr>, NoPublicAddress> {
    if scope == AddressScope::Public {
        addresses.retain(|address| is_public_address(address.ip()));
        if addresses.is_empty() {
            return Err(NoPublicAddress);
        }
    }
    Ok(addresses)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn public_scope_keeps_only_public_addresses() {
        let addresses: [SocketAddr; 3] = ["10.0.0.1:0", "1.2.3.4:0", "[::1]:0"].map(|text| text.parse().unwrap());
        assert_eq!(filter_addresses(addresses.into(), AddressScope::Any).unwrap(), addresses);
        assert_eq!(filter_addresses(addresses.into(), AddressScope::Public).unwrap(), [addresses[1]]);
        assert!(filter_addresses(vec![addresses[0], addresses[2]], AddressScope::Public).is_err());
    }
}
