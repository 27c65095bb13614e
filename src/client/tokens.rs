//! Tokens for the HTTP API and the web UI.

use std::time::Duration;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::error::Result;
use super::handle::Client;

/// A row of the view `token`. The secret itself is never stored.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Token {
    pub name: String,
    /// The role that the token acts as.
    pub role: String,
    pub created_by: String,
    pub created: DateTime<Utc>,
    pub expires: Option<DateTime<Utc>>,
    /// The time of the last use, with a precision of one minute.
    pub last_used: Option<DateTime<Utc>>,
    /// Why the token is unusable, if it is.
    pub problem: Option<String>,
}

impl Client {
    pub async fn list_tokens(&self) -> Result<Vec<Token>> {
        self.query_rows("select * from pgjobd.token order by role, name", &[]).await
    }

    /// Creates a token and returns its secret. The token acts as `role`, of which the caller must be a member, or by
    /// default as the caller.
    pub async fn create_token(&self, name: &str, valid_for: Option<Duration>, role: Option<&str>) -> Result<String> {
        let seconds = valid_for.map(|duration| duration.as_secs_f64());
        self.query_value("pgjobd.create_token($1, make_interval(secs => $2), $3)", &[&name, &seconds, &role]).await
    }

    /// `role` is needed only where tokens of several roles have this name.
    pub async fn revoke_token(&self, name: &str, role: Option<&str>) -> Result<()> {
        self.acquire_connection().await?.execute("select pgjobd.revoke_token($1, $2)", &[&name, &role]).await.map(drop)
    }
}
