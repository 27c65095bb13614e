//! Parses an entry of `--allow-net`, and matches URLs against it.

use std::str::FromStr;

use url::{Host, Url};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct AllowedHost {
    pattern: HostPattern,
    /// `None` matches any port.
    port: Option<u16>,
}

/// Names and addresses are normalized as in a URL, so that all representations of one compare equal.
#[derive(Debug, Clone, PartialEq, Eq)]
enum HostPattern {
    Exact(String),
    /// The subdomains of a name, without that name itself.
    Subdomains(String),
    /// Any host, at its public addresses only.
    Public,
}

impl FromStr for AllowedHost {
    type Err = String;

    fn from_str(entry: &str) -> Result<AllowedHost, String> {
        let build_error =
            || format!("{entry:?} must have the form host, host:port, *.domain, [IPv6 address]:port or public");
        let entry = entry.trim().to_lowercase();
        let (authority, default_port) = match entry.split_once("://") {
            Some(("https", authority)) => (authority.strip_suffix('/').unwrap_or(authority), Some(443)),
            Some(("http", authority)) => (authority.strip_suffix('/').unwrap_or(authority), Some(80)),
            _ => (entry.as_str(), None),
        };
        let (name, port) = match authority.rsplit_once(':').filter(|_| !authority.ends_with(']')) {
            Some((name, port)) => (name, Some(port.parse().map_err(|_| build_error())?)),
            None => (authority, default_port),
        };
        let (name, is_wildcard) = name.strip_prefix("*.").map_or((name, false), |name| (name, true));
        let pattern = match Host::parse(name.strip_suffix('.').unwrap_or(name)).map_err(|_| build_error())? {
            Host::Domain(host) if host.contains('*') || host.starts_with('.') => return Err(build_error()),
            Host::Domain(host) if is_wildcard => HostPattern::Subdomains(host),
            _ if is_wildcard => return Err(build_error()),
            _ if name == "public" => HostPattern::Public,
            host => HostPattern::Exact(host.to_string()),
        };
        Ok(AllowedHost { pattern, port })
    }
}

impl AllowedHost {
    /// Whether this entry names the host of `url`, which allows any address of that host.
    pub fn matches_url(&self, url: &Url) -> bool {
        let host = url.host_str().unwrap_or_default();
        let host = host.strip_suffix('.').unwrap_or(host);
        let matches_host = match &self.pattern {
            HostPattern::Exact(name) => host == name,
            HostPattern::Subdomains(name) => host.strip_suffix(name).is_some_and(|prefix| prefix.ends_with('.')),
            HostPattern::Public => false,
        };
        matches_host && self.matches_port(url)
    }

    /// Whether this entry allows `url` provided that the request connects to a public address.
    pub fn allows_public_address(&self, url: &Url) -> bool {
        self.pattern == HostPattern::Public && self.matches_port(url)
    }

    fn matches_port(&self, url: &Url) -> bool {
        self.port.is_none_or(|port| url.port_or_known_default() == Some(port))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn is_allowed(entry: &str, url: &str) -> bool {
        entry.parse::<AllowedHost>().unwrap().matches_url(&url.parse().unwrap())
    }

    #[test]
    fn entries_are_normalized_before_matching() {
        for (entry, allowed_url, rejected_url) in [
            (" Shop.TEST ", "https://shop.test.:8443/a", "https://shop.test.other.test"),
            ("shop.test:443", "https://SHOP.test", "http://shop.test"),
            ("https://shop.test/", "https://shop.test/a", "https://shop.test:8443"),
            ("*.shop.test", "https://a.b.shop.test", "https://shop.test"),
            ("bücher.test", "https://xn--bcher-kva.test", "https://bucher.test"),
            ("27.0.0.1", "http://27.0.0.1:81", "http://127.0.0.1"),
            ("[::1]:81", "http://[0:0::1]:81", "http://[::1]"),
            ("public.", "http://public", "http://shop.test"),
            ("[::1]", "http://[::1]:81", "http://[::2]"),
        ] {
            assert!(is_allowed(entry, allowed_url) && !is_allowed(entry, rejected_url), "{entry}");
        }
        for entry in ["", "*", "a*.test", ".test", "shop.test/a", "shop.test:x", "::1", "*.10.0.0.1", "ftp://a", "a@b"]
        {
            assert!(entry.parse::<AllowedHost>().is_err(), "{entry}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn only_the_url_host_is_matched(name in "[a-m]{1,9}\\.test", other in "[n-w]{1,9}", wildcard in "(\\*\\.)?") {
            let entry = format!("{wildcard}{name}");
            for url in ["{o}{n}", "a.{n}.{o}", "a.{n}@{o}", "{o}/a.{n}", "{o}#a.{n}", "{o}\\@a.{n}", "{o}?a.{n}"] {
                let url = format!("https://{}", url.replace("{o}", &other).replace("{n}", &name));
                prop_assert!(!is_allowed(&entry, &url), "{}", url);
            }
        }
    }
}
