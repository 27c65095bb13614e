//! Reads, filters and counts runs.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::error::{Error, Result};
use super::handle::Client;
use super::json::Json;
use super::page::{self, Page, non_blank};
pub use super::run_filter::RunFilter;
pub use super::run_state::RunState;

/// The default maximum for [`Client::count_runs`].
pub const DEFAULT_MAX_COUNT: i64 = 10_000;

/// A row of the view `run`.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Run {
    pub id: i64,
    /// Null for a one-off text.
    pub job: Option<String>,
    pub owner: String,
    pub state: RunState,
    pub waiting_for: Option<String>,
    pub trigger: String,
    pub description: Option<String>,
    pub priority: i32,
    pub params: Json,
    #[schema(value_type = Option<Value>)]
    pub result: Option<Json>,
    pub error: Option<String>,
    pub warnings: i32,
    pub row_count: Option<i64>,
    /// The progress in percent.
    pub progress: Option<f64>,
    pub progress_message: Option<String>,
    #[schema(value_type = Option<Value>)]
    pub checkpoint: Option<Json>,
    pub attempt: i32,
    pub parent: Option<i64>,
    /// A child's zero-based index among its siblings.
    pub item: Option<i64>,
    pub key: Option<String>,
    pub created: DateTime<Utc>,
    pub scheduled: DateTime<Utc>,
    pub started: Option<DateTime<Utc>>,
    pub completed: Option<DateTime<Utc>>,
    pub total_ms: Option<f64>,
    pub run_ms: Option<f64>,
    pub node: Option<String>,
    pub run_by: String,
    pub run_as: String,
    pub exactly_once: Option<bool>,
    pub version: Option<String>,
    /// For a dataset refresh, the variables that identify its cache.
    #[schema(value_type = Option<Value>)]
    pub vars: Option<Json>,
    /// The outcome of a dataset refresh: `updated`, `unchanged` or `sources_unchanged`.
    pub refresh: Option<String>,
}

/// `scheduled` is clamped: the submitter chooses it, and a value outside RFC 3339's range would break every role's
/// listing.
const COLUMNS: &str = "
    id, job, owner, state, trigger, description, priority, params, result, error, warnings, row_count,
    progress, progress_message, checkpoint, attempt, parent, item, key, created,
    greatest(least(scheduled, '9999-12-31Z'), '0001-01-02Z') as scheduled, started, completed, total_ms, run_ms, node,
    run_by, run_as, exactly_once, version, vars, refresh";

/// Returns the select list for `run_count` runs. Above 100 runs, `waiting_for` comes from the view `waiting`, which
/// takes 1 ms to plan but is several times faster than the column for each waiting run.
fn build_select_list(run_count: usize) -> String {
    let from_view = "case when state = 'waiting' then (select reason from pgjobd.waiting w where w.id = run.id) end";
    format!("{COLUMNS}, {} as waiting_for", if run_count > 100 { from_view } else { "waiting_for" })
}

/// A change of a run's state.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[schema(as = Event)]
pub struct RunEvent {
    pub at: DateTime<Utc>,
    pub state: RunState,
    pub attempt: i32,
    pub node: Option<String>,
    pub error: Option<String>,
}

#[derive(Debug, Clone, Copy, Serialize, ToSchema)]
#[schema(as = Count)]
pub struct RunCount {
    pub count: i64,
    /// False if counting stopped early, in which case `count` is a lower bound.
    pub exact: bool,
}

impl Client {
    /// Resolves the user-supplied `filter.job`, which may be `owner/name`. An unknown job is an error. History
    /// outlives its job, so a name that has runs is accepted even if the job no longer exists.
    pub async fn resolve_job(&self, filter: RunFilter) -> Result<RunFilter> {
        let Some(job) = non_blank(&filter.job) else { return Ok(filter) };
        let job_filter = RunFilter { job: Some(job.clone()), ..RunFilter::default() };
        if self.query_value("exists (select from pgjobd.job where name = $1)", &[&job]).await?
            || !self.count_runs(&job_filter, 0).await?.exact
        {
            return Ok(filter);
        }
        let [name, owner] = self.find_job(&job).await?;
        Ok(RunFilter { job: Some(name), owner: non_blank(&filter.owner).or(Some(owner)), ..filter })
    }

    /// Returns a page of runs, newest first, or in item order if `filter.parent` is set.
    pub async fn list_runs(&self, filter: &RunFilter) -> Result<Page<Run>> {
        let (limit, cursor) = (page::validate_limit(filter.limit, 50)?, page::parse_id_cursor(&filter.cursor)?);
        let columns = build_select_list(limit);
        if filter.parent.is_some() {
            let mut conditions = filter.build_conditions_with_search()?;
            conditions.add_if_some("item > $", cursor);
            let sql = format!(
                "select {columns} from pgjobd.run where {} order by item limit {limit} + 1",
                conditions.to_sql()
            );
            return self.query_page(&sql, &conditions, limit, |run: &Run| run.item.unwrap_or(0).to_string()).await;
        }
        let mut scan = self.scan_run_ids(filter, cursor, limit + 1).await?;
        if scan.ids.len() > limit {
            scan.ids.truncate(limit);
            scan.frontier = scan.ids.last().copied();
        }
        // Apply the filter again, since a run's state may have changed after the scan.
        let mut conditions = filter.build_conditions()?;
        let ids = conditions.bind(scan.ids);
        let sql = format!(
            "select r.* from unnest({ids}::bigint[]) with ordinality requested (run, ordinal),
             lateral (select {columns} from pgjobd.run where id = requested.run offset 0) r
             where {} order by ordinal",
            conditions.to_sql()
        );
        let page = self.query_page(&sql, &conditions, limit, |run: &Run| run.id.to_string()).await?;
        Ok(Page { next: page.next.or(scan.frontier.map(|id| id.to_string())), ..page })
    }

    /// Counts at most `max_count` runs, ignoring the filter's `cursor` and `limit`. Up to [`DEFAULT_MAX_COUNT`] it uses
    /// the time-bounded scan and may stop early; above that it has no time bound.
    pub async fn count_runs(&self, filter: &RunFilter, max_count: i64) -> Result<RunCount> {
        #[derive(Deserialize)]
        struct CountRow {
            count: i64,
        }
        let (count, is_complete) = if (0..=DEFAULT_MAX_COUNT).contains(&max_count) && filter.parent.is_none() {
            let scan = self.scan_run_ids(filter, None, max_count as usize + 1).await?;
            (scan.ids.len() as i64, scan.frontier.is_none())
        } else {
            let mut conditions = filter.build_conditions_with_search()?;
            let row_limit = conditions.bind(max_count.saturating_add(1));
            let sql = format!(
                "select count(*) from (select from pgjobd.run where {} limit {row_limit}) r",
                conditions.to_sql()
            );
            (
                self.query_optional_row::<CountRow>(&sql, &conditions.as_parameters())
                    .await?
                    .map_or(0, |row| row.count),
                true,
            )
        };
        Ok(RunCount { count: count.min(max_count), exact: is_complete && count <= max_count })
    }

    pub async fn get_run(&self, id: i64) -> Result<Run> {
        let sql = format!("select {} from pgjobd.run where id = $1", build_select_list(1));
        self.query_optional_row(&sql, &[&id]).await?.ok_or_else(|| Error::run_not_found(id))
    }

    pub async fn get_run_state(&self, id: i64) -> Result<RunState> {
        let state: Option<RunState> = self.query_value("(select state from pgjobd.run where id = $1)", &[&id]).await?;
        state.ok_or_else(|| Error::run_not_found(id))
    }

    /// Returns a page of the children of run `id`, in item order.
    pub async fn list_children(&self, id: i64, filter: &RunFilter) -> Result<Page<Run>> {
        self.get_run_state(id).await?;
        self.list_runs(&RunFilter { parent: Some(id), ..filter.clone() }).await
    }

    /// Returns the state changes of run `id`, oldest first.
    pub async fn list_run_events(&self, id: i64) -> Result<Vec<RunEvent>> {
        let sql = "select at, state, attempt, node, error from pgjobd.run_event where run = $1 and at is not null
                   order by attempt, state <> 'running', at";
        Some(self.query_rows(sql, &[&id]).await?)
            .filter(|events| !events.is_empty())
            .ok_or_else(|| Error::run_not_found(id))
    }
}
