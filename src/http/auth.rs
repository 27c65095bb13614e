//! Token authentication: maps a bearer token to a client that is logged in as the token's role.
//!
//! Tokens are not cached. Every request queries the database, so a revocation takes effect on all nodes immediately.

use std::time::Duration;

use axum::http::HeaderMap;
use axum::http::header::AUTHORIZATION;
use serde::Deserialize;
use sha2::{Digest, Sha256};

use crate::client::{Client, ClientPools, Error, ErrorKind, PoolLimits, Result};
use crate::postgres::config::settings::Settings;

const fn build_pool_limits(max_total: usize, max_per_role: usize, statement_timeout_seconds: u64) -> PoolLimits {
    let statement_timeout = Some(Duration::from_secs(statement_timeout_seconds));
    PoolLimits {
        max_connections: max_total,
        max_connections_per_role: max_per_role,
        acquire_timeout: Duration::from_secs(10),
        statement_timeout,
    }
}

/// Token lookups use a separate pool, so that unauthenticated requests cannot exhaust the connections of authenticated
/// ones.
const AUTH_POOL_LIMITS: PoolLimits = build_pool_limits(2, 2, 10);
const SHORT_QUERY_POOL_LIMITS: PoolLimits = build_pool_limits(8, 4, 15);
const LONG_QUERY_POOL_LIMITS: PoolLimits = build_pool_limits(4, 2, 600);

pub struct Authenticator {
    auth_pools: ClientPools,
    daemon_client: Client,
    user_pools: ClientPools,
}

/// The authenticated sender of a request. The extractor requires `Authorization: Bearer`.
#[derive(Clone)]
pub struct Caller {
    pub client: Client,
    token_hash: Vec<u8>,
}

#[derive(Deserialize)]
struct TokenOwner {
    role: String,
    oid: u32,
    problem: Option<String>,
}

impl Authenticator {
    pub fn new(settings: &Settings) -> Authenticator {
        let auth_pools = ClientPools::new(settings.clone(), AUTH_POOL_LIMITS, AUTH_POOL_LIMITS);
        Authenticator {
            daemon_client: auth_pools.get_client(settings.user(), 0),
            auth_pools,
            user_pools: ClientPools::new(settings.clone(), SHORT_QUERY_POOL_LIMITS, LONG_QUERY_POOL_LIMITS),
        }
    }

    pub async fn authenticate(&self, token: &str) -> Result<Caller> {
        let token = token.trim();
        if !token.starts_with("pgjobd_") {
            return Err(build_unauthorized_error("invalid token format: a token must start with pgjobd_"));
        }
        // Send only the token's hash, because PostgreSQL may log query parameters.
        self.look_up_token(Sha256::digest(token).to_vec()).await
    }

    /// Verifies that `caller`'s token is still valid, during a long poll or an event stream.
    pub async fn reauthenticate(&self, caller: &Caller) -> Result<()> {
        self.look_up_token(caller.token_hash.clone()).await.map(drop)
    }

    async fn look_up_token(&self, token_hash: Vec<u8>) -> Result<Caller> {
        let owner = self.daemon_client.query_value::<Option<TokenOwner>>("pgjobd._use_token($1)", &[&token_hash]).await;
        match owner.map_err(redact_error)? {
            None => Err(build_unauthorized_error("the token is unknown, or has been revoked")),
            Some(TokenOwner { problem: Some(problem), .. }) => {
                Err(build_unauthorized_error(&format!("the token is invalid: {problem}")))
            }
            Some(TokenOwner { role, oid, .. }) => {
                Ok(Caller { client: self.user_pools.get_client(&role, oid), token_hash })
            }
        }
    }

    pub async fn close_idle_connections_forever(&self) -> ! {
        loop {
            tokio::time::sleep(Duration::from_secs(10)).await;
            self.auth_pools.close_idle_connections();
            self.user_pools.close_idle_connections();
        }
    }
}

pub fn build_unauthorized_error(message: &str) -> Error {
    Error::new(ErrorKind::Unauthorized, message)
}

/// Replaces a database error with a generic one, so that unauthenticated clients learn nothing about the database.
fn redact_error(error: Error) -> Error {
    tracing::debug!("token lookup failed: {error}");
    if error.kind == ErrorKind::Busy {
        error
    } else {
        Error::new(ErrorKind::Unavailable, "the database is unreachable")
    }
}

pub fn get_bearer_token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then_some(token)
}
