//! Installation-wide state: the nodes, their modules, and the pause.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::error::Result;
use super::handle::Client;

/// A row of the view `node`.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[schema(as = Node)]
pub struct NodeStatus {
    pub name: String,
    pub version: String,
    pub workers: i32,
    pub started: DateTime<Utc>,
    pub heartbeat: DateTime<Utc>,
    pub alive: bool,
}

/// A row of the view `module`. A tenant sees only the modules that it deployed.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[schema(as = Module)]
pub struct InstalledModule {
    pub name: String,
    pub version: Option<String>,
    pub source: Option<String>,
    pub installed: Option<DateTime<Utc>>,
    pub error: Option<String>,
}

/// The row of the view `status`, which includes the caller's role.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[schema(as = Status)]
pub struct InstallationStatus {
    pub role: String,
    pub administrator: bool,
    /// The reason and end time of the current pause, if any.
    pub paused: Option<String>,
    /// The number of live nodes.
    pub nodes: i64,
    /// The current time by the database's clock.
    pub now: DateTime<Utc>,
}

impl Client {
    pub async fn list_nodes(&self) -> Result<Vec<NodeStatus>> {
        self.query_rows("select * from pgjobd.node order by name", &[]).await
    }

    pub async fn list_modules(&self) -> Result<Vec<InstalledModule>> {
        self.query_rows("select * from pgjobd.module order by name, source", &[]).await
    }

    pub async fn get_status(&self) -> Result<InstallationStatus> {
        self.query_value("(select s from pgjobd.status s)", &[]).await
    }

    /// Prevents runs from starting until `until` or [`Client::resume_nodes`]. Administrators only.
    pub async fn pause_nodes(&self, reason: Option<&str>, until: Option<DateTime<Utc>>) -> Result<()> {
        self.acquire_connection().await?.execute("select pgjobd.pause($1, $2)", &[&reason, &until]).await.map(drop)
    }

    pub async fn resume_nodes(&self) -> Result<()> {
        self.acquire_connection().await?.execute("select pgjobd.resume()", &[]).await.map(drop)
    }
}
