//! Protection against cross-site requests and DNS rebinding, and the default security headers.
//!
//! A cross-origin page has no token, but it can make a browser send requests that need none, such as the reload. The
//! browser identifies their origin in `Sec-Fetch-Site` or `Origin`. Under DNS rebinding, the page's own host name
//! resolves to this server, and only the `Host` header reveals the attack. No response has CORS headers.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use crate::client::{Error, ErrorKind, Result};
use crate::http::auth::get_bearer_token;
use crate::http::state::AppState;

/// Domain suffixes that do not exist in public DNS.
const PRIVATE_DOMAIN_SUFFIXES: [&str; 4] = [".localhost", ".internal", ".svc", ".cluster.local"];

/// Added to every response, unless the handler has set the same header.
const SECURITY_HEADERS: [(&str, &str); 6] = [
    ("cache-control", "no-store"),
    ("content-security-policy", "default-src 'none'; frame-ancestors 'none'"),
    ("cross-origin-resource-policy", "same-origin"),
    ("referrer-policy", "same-origin"),
    ("x-content-type-options", "nosniff"),
    ("x-frame-options", "DENY"),
];

/// Rejects a request with an untrusted `Host` or origin, unless it has a valid token, and adds [`SECURITY_HEADERS`].
pub async fn enforce_origin_policy(State(state): State<Arc<AppState>>, mut request: Request, next: Next) -> Response {
    let check_result = match (check_origin(&request, &state.config.allowed_hosts), get_bearer_token(request.headers()))
    {
        (Err(_), Some(token)) => {
            state.authenticator.authenticate(token).await.map(|caller| drop(request.extensions_mut().insert(caller)))
        }
        (result, _) => result,
    };
    let mut response = match check_result {
        Ok(()) => next.run(request).await,
        Err(error) => error.into_response(),
    };
    for (name, value) in SECURITY_HEADERS {
        response.headers_mut().entry(name).or_insert(HeaderValue::from_static(value));
    }
    response
}

fn get_header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name).map(|value| value.to_str().unwrap_or("?"))
}

fn check_origin(request: &Request, allowed_hosts: &[String]) -> Result<()> {
    let get_request_header = |name| get_header(request.headers(), name);
    let host = get_request_header("host");
    if let Some(host) = host.filter(|host| !is_trusted_host(host, allowed_hosts)) {
        let message = format!("the host name {host:?} is not allowed; add it to the daemon's --admin-host");
        return Err(Error::new(ErrorKind::Forbidden, message));
    }
    let is_navigation = request.method() == Method::GET && get_request_header("sec-fetch-dest") == Some("document");
    let is_allowed = match (get_request_header("sec-fetch-site"), get_request_header("origin")) {
        (Some(site), _) => matches!(site, "same-origin" | "none") || is_navigation,
        // Browsers send Sec-Fetch-Site only to HTTPS and loopback, but Origin with every POST.
        (None, Some(origin)) => origin.split_once("://").is_some_and(|(_, origin)| Some(origin) == host),
        (None, None) => true,
    };
    is_allowed.then_some(()).ok_or_else(|| Error::new(ErrorKind::Forbidden, "cross-origin requests are not allowed"))
}

/// Returns whether `host` is in `allowed_hosts` or is a name that an external attacker cannot resolve to this server.
fn is_trusted_host(host: &str, allowed_hosts: &[String]) -> bool {
    let Ok(authority) = host.parse::<Authority>() else { return false };
    let name = authority.host().to_ascii_lowercase();
    let relative_name = name.strip_suffix('.').unwrap_or(&name);
    name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
        || !name.contains('.')
        || PRIVATE_DOMAIN_SUFFIXES.iter().any(|suffix| relative_name.ends_with(suffix))
        || allowed_hosts.iter().any(|allowed| allowed == relative_name)
}
