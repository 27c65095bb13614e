//! `fetch`: sends a script's HTTP request, to allowed hosts only. This module follows redirects, to check each target.
//!
//! Errors include only a URL's host and port, because its path or query may contain a credential.

mod connection_pools;
mod content_encoding;
mod policy;
mod public_address;
mod resolver;

use std::time::Duration;

use bytes::Bytes;
use hyper_util::client::proxy::matcher::Matcher;
use reqwest::header::{self, HeaderMap, HeaderName, HeaderValue};
use reqwest::{Method, Response};
use url::Url;

use self::connection_pools::ConnectionPools;
use self::content_encoding::DecodeError;
use self::policy::{AddressScope, NetworkPolicy, format_host_port, format_non_public_error};
use self::resolver::NoPublicAddress;
use crate::executor::allowed_host::AllowedHost;
use crate::script_runtime::limits::format_size;
use crate::script_runtime::protocol::{FetchRequest, FetchResponse};

const MAX_REDIRECTS: usize = 20;

/// As in browsers, scripts cannot set these headers. `host` would select another virtual host at an allowed address.
const RESERVED_HEADERS: [&str; 10] = [
    "accept-encoding",
    "connection",
    "content-length",
    "expect",
    "host",
    "keep-alive",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];
const CREDENTIAL_HEADERS: [&str; 3] = ["authorization", "cookie", "proxy-authorization"];
const BODY_HEADERS: [&str; 4] = ["content-encoding", "content-language", "content-location", "content-type"];

pub struct HttpClient {
    policy: NetworkPolicy,
    /// Covers the whole request, including redirects and the response body.
    timeout: Duration,
    max_response_bytes: u64,
    pools: ConnectionPools,
}

impl HttpClient {
    pub fn new(allowed_hosts: Vec<AllowedHost>, timeout: Duration, max_response_bytes: u64) -> HttpClient {
        let policy = NetworkPolicy { allowed_hosts, proxies: Matcher::from_system() };
        HttpClient { policy, timeout, max_response_bytes, pools: ConnectionPools::default() }
    }

    /// Dropping the future cancels the request and closes its connection.
    pub(super) async fn fetch(&self, request: FetchRequest) -> Result<FetchResponse, String> {
        let url = Url::parse(&request.url).map_err(|error| format!("invalid URL: {error}"))?;
        let scope = self.policy.check_url(&url)?;
        let host = format_host_port(&url);
        tokio::time::timeout(self.timeout, self.send_with_redirects(url, scope, request)).await.unwrap_or_else(|_| {
            Err(format!(
                "{host} did not send a complete response within {} (--fetch-timeout)",
                humantime::format_duration(self.timeout)
            ))
        })
    }

    async fn send_with_redirects(
        &self,
        mut url: Url,
        mut scope: AddressScope,
        request: FetchRequest,
    ) -> Result<FetchResponse, String> {
        let method = Method::from_bytes(request.method.as_bytes()).ok();
        let method = method.filter(|method| ![Method::CONNECT, Method::TRACE].contains(method));
        let mut method = method.ok_or_else(|| format!("fetch cannot send a {} request", request.method))?;
        let (mut headers, mut body) = (build_header_map(&request.headers)?, request.body.map(Bytes::from));
        if body.is_none() && [Method::POST, Method::PUT].contains(&method) {
            // Some servers reject a POST or PUT without Content-Length.
            headers.insert(header::CONTENT_LENGTH, 0.into());
        }

        for redirect_count in 0..=MAX_REDIRECTS {
            let mut http_request = reqwest::Request::new(method.clone(), url.clone());
            (*http_request.headers_mut(), *http_request.body_mut()) = (headers.clone(), body.clone().map(Into::into));
            let client = self.pools.get_client(scope).await?;
            let response = client.execute(http_request).await.map_err(|error| format_request_error(&url, error))?;
            let status = response.status().as_u16();
            let should_redirect = [301, 302, 303, 307, 308].contains(&status) && request.redirect != "manual";
            let Some(location) = response.headers().get(header::LOCATION).filter(|_| should_redirect) else {
                return self.read_response(url, response, redirect_count > 0).await;
            };
            let format_redirect_error =
                |reason: &str| format!("{} responded with a redirect, but {reason}", format_host_port(&url));
            if request.redirect == "error" {
                return Err(format_redirect_error("the option redirect is \"error\""));
            }
            let next_url = url.join(&String::from_utf8_lossy(location.as_bytes()));
            let next_url = next_url
                .map_err(|error| format_redirect_error(&format!("its Location is not a valid URL: {error}")))?;
            scope = self.policy.check_url(&next_url).map_err(|reason| format_redirect_error(&reason))?;

            if next_url.origin() != url.origin() {
                CREDENTIAL_HEADERS.iter().for_each(|name| drop(headers.remove(*name)));
            }
            if (status == 303 && method != Method::HEAD) || (status < 303 && method == Method::POST) {
                (method, body) = (Method::GET, None);
                BODY_HEADERS.iter().chain(&["content-length"]).for_each(|name| drop(headers.remove(*name)));
            }
            url = next_url;
        }
        Err(format!("{} has redirected more than {MAX_REDIRECTS} times", format_host_port(&url)))
    }

    async fn read_response(
        &self,
        mut url: Url,
        mut response: Response,
        redirected: bool,
    ) -> Result<FetchResponse, String> {
        let mut body = Vec::new();
        // `content_length` is the remaining length, so a body that is declared too large is rejected without being read.
        while body.len() as u64 + response.content_length().unwrap_or(0).min(u64::MAX / 2) <= self.max_response_bytes {
            let Some(chunk) = response.chunk().await.map_err(|error| format_request_error(&url, error))? else {
                let body = self.decode_body(&url, response.headers(), body).await?;
                url.set_fragment(None);
                let decode_header = |(name, value): (&HeaderName, &HeaderValue)| {
                    (name.to_string(), value.as_bytes().iter().copied().map(char::from).collect())
                };
                return Ok(FetchResponse {
                    url: url.into(),
                    redirected,
                    status: response.status().as_u16(),
                    status_text: response.status().canonical_reason().unwrap_or_default().into(),
                    headers: response.headers().iter().map(decode_header).collect(),
                    body,
                });
            };
            body.extend_from_slice(&chunk);
        }
        Err(format!(
            "the response of {} is larger than {} (--max-response)",
            format_host_port(&url),
            format_size(self.max_response_bytes)
        ))
    }

    async fn decode_body(&self, url: &Url, headers: &HeaderMap, body: Vec<u8>) -> Result<Vec<u8>, String> {
        content_encoding::decode_body(headers, body, self.max_response_bytes).await.map_err(|error| match error {
            DecodeError::TooLarge => format!(
                "the decompressed response of {} is larger than {} (--max-response)",
                format_host_port(url),
                format_size(self.max_response_bytes)
            ),
            DecodeError::Invalid(cause) => {
                format!("the response of {} cannot be decoded: {cause}", format_host_port(url))
            }
        })
    }
}

fn build_header_map(entries: &[(String, String)]) -> Result<HeaderMap, String> {
    let mut headers = HeaderMap::new();
    for (name, value) in entries {
        // As in browsers, each character is one byte.
        let bytes: Option<Vec<u8>> = value.chars().map(|c| u8::try_from(c).ok()).collect();
        let value = bytes.and_then(|bytes| HeaderValue::from_bytes(&bytes).ok());
        let format_error =
            || format!("the header {name} contains a character that is invalid in HTTP; encode its value");
        let (name, value) = HeaderName::try_from(name).ok().zip(value).ok_or_else(format_error)?;
        if !RESERVED_HEADERS.contains(&name.as_str()) {
            headers.try_append(name, value).map_err(|_| "the request has too many headers")?;
        }
    }
    Ok(headers)
}

fn format_request_error(url: &Url, error: reqwest::Error) -> String {
    let error = anyhow::Error::from(error.without_url());
    if error.root_cause().is::<NoPublicAddress>() {
        return format_non_public_error(url);
    }
    format!("the request to {} failed: {}", format_host_port(url), error.root_cause())
}
