//! Reads a run's log.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::error::Result;
use super::handle::Client;
use super::page::{self, Conditions};
use crate::domain::attempt::Level;

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct LogLine {
    pub id: i64,
    pub at: DateTime<Utc>,
    pub attempt: i32,
    pub level: Level,
    pub message: String,
}

#[derive(Debug, Clone, Default, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct LogFilter {
    /// The id of the last line that the caller has.
    pub after: Option<i64>,
    /// The minimum level.
    #[param(inline)]
    pub level: Option<Level>,
    /// The maximum number of lines: 1,000 by default, and at most 1,000.
    pub limit: Option<u32>,
}

#[derive(Debug, Clone, Serialize, ToSchema)]
#[schema(as = Logs)]
pub struct LogPage {
    pub items: Vec<LogLine>,
    /// The `after` value for the next request.
    pub after: i64,
    /// Whether more lines are already available.
    pub more: bool,
    /// The run has ended, and these are its last lines.
    pub ended: bool,
}

impl Client {
    /// Returns a page of the run's log lines, oldest first.
    pub async fn list_log_lines(&self, run: i64, filter: &LogFilter) -> Result<LogPage> {
        let (limit, after) = (page::validate_limit(filter.limit, 1_000)?, filter.after.unwrap_or(0));
        // Read the state before the lines, since a run's lines are stored before its final state.
        let has_ended = self.get_run_state(run).await?.has_ended();
        let mut conditions = Conditions::default();
        conditions.add_if_some("run = $", Some(run));
        conditions.add_if_some("id > $", Some(after));
        conditions.add_if_some("level >= $::text::pgjobd.log_level", filter.level.map(Level::as_str));
        let sql = format!(
            "select id, at, attempt, level, message from pgjobd.run_log where {} order by id limit {limit} + 1",
            conditions.to_sql()
        );
        let page = self.query_page(&sql, &conditions, limit, |line: &LogLine| line.id.to_string()).await?;
        let has_more = page.next.is_some();
        let after = page.items.last().map_or(after, |line| line.id);
        Ok(LogPage { items: page.items, after, more: has_more, ended: has_ended && !has_more })
    }
}
