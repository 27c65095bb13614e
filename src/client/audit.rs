//! Reads the audit log.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::error::Result;
use super::handle::Client;
use super::json::Json;
use super::page::{self, Conditions, Page, non_blank};

/// A row of the view `audit`.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct AuditItem {
    pub id: i64,
    pub at: DateTime<Utc>,
    /// The role that performed the action.
    pub role: String,
    pub owner: String,
    pub action: String,
    pub kind: String,
    pub name: Option<String>,
    /// The run that the action applied to.
    pub run: Option<i64>,
    /// The run that performed the action.
    pub by_run: Option<i64>,
    pub message: Option<String>,
    #[schema(value_type = Option<Value>)]
    pub old: Option<Json>,
    #[schema(value_type = Option<Value>)]
    pub new: Option<Json>,
}

#[derive(Debug, Clone, Default, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct AuditFilter {
    /// The name of the job, text resource, role or token.
    pub name: Option<String>,
    pub owner: Option<String>,
    pub role: Option<String>,
    pub kind: Option<String>,
    pub action: Option<String>,
    pub run: Option<i64>,
    pub by_run: Option<i64>,
    pub cursor: Option<String>,
    /// Items per page: 50 by default, and at most 1,000.
    pub limit: Option<u32>,
}

impl Client {
    /// Returns a page of audit items, newest first.
    pub async fn list_audit_items(&self, filter: &AuditFilter) -> Result<Page<AuditItem>> {
        let limit = page::validate_limit(filter.limit, 50)?;
        let mut conditions = Conditions::default();
        conditions.add_if_some("name = $", non_blank(&filter.name));
        conditions.add_if_some("owner = $", non_blank(&filter.owner));
        conditions.add_if_some("role = $", non_blank(&filter.role));
        conditions.add_if_some("kind = lower($)", non_blank(&filter.kind));
        conditions.add_if_some("action = lower($)", non_blank(&filter.action));
        conditions.add_if_some("run = $", filter.run);
        conditions.add_if_some("by_run = $", filter.by_run);
        conditions.add_if_some("id < $", page::parse_id_cursor(&filter.cursor)?);
        let sql =
            format!("select * from pgjobd.audit where {} order by id desc limit {limit} + 1", conditions.to_sql());
        self.query_page(&sql, &conditions, limit, |item: &AuditItem| item.id.to_string()).await
    }
}
