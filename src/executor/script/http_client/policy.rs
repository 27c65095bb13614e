//! Decides whether `--allow-net` allows a URL, and which addresses a request to that URL may connect to.

use hyper_util::client::proxy::matcher::Matcher;
use url::{Host, Url};

use super::public_address::is_public_address;
use crate::executor::allowed_host::AllowedHost;
use crate::executor::secret_mask::HOST_NOT_ALLOWED_SUFFIX;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum AddressScope {
    /// The host is listed, so its DNS records are trusted.
    Any,
    /// Only the entry `public` allows the URL.
    Public,
}

pub struct NetworkPolicy {
    pub allowed_hosts: Vec<AllowedHost>,
    pub proxies: Matcher,
}

impl NetworkPolicy {
    pub fn check_url(&self, url: &Url) -> Result<AddressScope, String> {
        if !["http", "https"].contains(&url.scheme()) {
            Err(format!("fetch supports only http and https URLs, not {}", url.scheme()))
        } else if !url.username().is_empty() || url.password().is_some() {
            Err("a URL cannot contain a username or a password; send an authorization header".into())
        } else if self.allowed_hosts.iter().any(|host| host.matches_url(url)) {
            Ok(AddressScope::Any)
        } else if !self.allowed_hosts.iter().any(|host| host.allows_public_address(url)) {
            Err(format!("{}{HOST_NOT_ALLOWED_SUFFIX}", format_host_port(url)))
        } else if has_non_public_literal(url) {
            Err(format_non_public_error(url))
        } else if self.requires_proxy(url) {
            // A proxy would resolve the name again, and a direct connection would bypass the operator's proxy.
            Err(format!(
                "{}{HOST_NOT_ALLOWED_SUFFIX}, and \"public\" does not apply through a proxy; list the host, or add it \
                 to NO_PROXY",
                format_host_port(url)
            ))
        } else {
            Ok(AddressScope::Public)
        }
    }

    fn requires_proxy(&self, url: &Url) -> bool {
        // A URL that is not a valid `Uri` fails when it is sent.
        url.as_str().parse().is_ok_and(|uri| self.proxies.intercept(&uri).is_some())
    }
}

/// A client does not pass an IP literal to its resolver.
fn has_non_public_literal(url: &Url) -> bool {
    match url.host() {
        Some(Host::Ipv4(address)) => !is_public_address(address.into()),
        Some(Host::Ipv6(address)) => !is_public_address(address.into()),
        Some(Host::Domain(_)) | None => false,
    }
}

pub fn format_non_public_error(url: &Url) -> String {
    format!("{}{HOST_NOT_ALLOWED_SUFFIX}, and has no public address", format_host_port(url))
}

pub fn format_host_port(url: &Url) -> String {
    format!("{}:{}", url.host_str().unwrap_or_default(), url.port_or_known_default().unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check_url(entries: &str, proxies: Matcher, url: &str) -> Result<AddressScope, String> {
        let allowed_hosts = entries.split(',').map(|entry| entry.parse().unwrap()).collect();
        NetworkPolicy { allowed_hosts, proxies }.check_url(&url.parse().unwrap())
    }

    #[test]
    fn listed_host_takes_precedence_over_public() {
        for (url, expected) in [
            ("http://shop.test:81", Some(AddressScope::Any)),
            ("https://10.0.0.7", Some(AddressScope::Any)),
            ("https://shop.test", Some(AddressScope::Public)),
            ("https://public", Some(AddressScope::Public)),
            ("https://1.2.3.4", Some(AddressScope::Public)),
            ("http://1.2.3.4", None),
            ("https://10.0.0.8", None),
            ("https://0xa.8", None),
            ("https://[64:ff9b::10.0.0.7]", None),
        ] {
            let result = check_url("public:443,shop.test:81,10.0.0.7", Matcher::builder().build_lossy(), url);
            assert_eq!(result.ok(), expected, "{url}");
        }
    }

    #[test]
    fn public_applies_only_to_urls_without_a_proxy() {
        for (url, expected) in [
            ("https://other.test", None),
            ("https://shop.test", Some(AddressScope::Any)),
            ("https://direct.test", Some(AddressScope::Public)),
            ("http://other.test", Some(AddressScope::Public)),
        ] {
            let proxies = Matcher::builder().https("http://proxy.test").no("direct.test").build_lossy();
            assert_eq!(check_url("public,shop.test", proxies, url).ok(), expected, "{url}");
        }
    }
}
