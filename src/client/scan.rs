//! Finds the newest runs that match a filter, in bounded time for any filter.
//!
//! Each index on the history slows every run, so most filters have none. A scan moves backwards through windows of ids.
//! If an index applies, a window is cheap and the next is much wider. Otherwise the scan stops at its time limit and
//! returns the id that it reached.

use std::time::{Duration, Instant};

use serde::Deserialize;

use super::error::Result;
use super::handle::Client;
use super::page::non_blank;
use super::run_filter::RunFilter;

const MIN_WINDOW_WIDTH: i64 = 25_000;
const MAX_GROWTH_FACTOR: f64 = 8.0;
/// The target duration of one window's query.
const TARGET_WINDOW_DURATION: Duration = Duration::from_millis(20);
/// The time limit of a scan that has found at least one run.
const TIME_LIMIT_WITH_MATCHES: Duration = Duration::from_millis(40);
/// The time limit of a scan that has found no run.
const TIME_LIMIT_WITHOUT_MATCHES: Duration = Duration::from_secs(2);
/// The number of runs that one text search query covers.
const SEARCH_BATCH_SIZE: usize = 2_000;

pub(super) struct ScanResult {
    /// The ids of the matching runs, newest first.
    pub ids: Vec<i64>,
    /// Runs below this id have not been scanned. `None` if the scan is complete.
    pub frontier: Option<i64>,
}

/// A row of `pgjobd.run_scope`.
#[derive(Deserialize)]
struct RunScope {
    first: i64,
    last: i64,
    roles: Option<Vec<String>>,
    jobs: Vec<String>,
}

#[derive(Deserialize)]
struct IdsRow {
    ids: Vec<i64>,
}

impl Client {
    /// Scans the ids below `before`, and stops once it has at least `target_count` of them.
    pub(super) async fn scan_run_ids(
        &self,
        filter: &RunFilter,
        before: Option<i64>,
        target_count: usize,
    ) -> Result<ScanResult> {
        let started_at = Instant::now();
        let scope: RunScope = self.query_value("pgjobd.run_scope($1, $2)", &[&filter.since, &filter.until]).await?;
        let mut conditions = filter.build_conditions()?;
        // Row-level security determines visibility. This equivalent condition lets the planner use the indexes.
        if let Some(roles) = non_blank(&filter.owner).map(|owner| vec![owner]).or(scope.roles) {
            let [roles, jobs] = [roles, scope.jobs].map(|names| conditions.bind(names));
            let owner = "owner collate \"C\"";
            conditions.add(format!(
                "(run_by = any ({roles}) or ({owner} = any ({roles}) and {owner} <> run_by) or job = any ({jobs}))"
            ));
        }
        let search = non_blank(&filter.search);
        let (mut ids, mut width) = (Vec::new(), MIN_WINDOW_WIDTH);
        let mut frontier = before.unwrap_or(i64::MAX).clamp(scope.first, scope.last + 1);
        loop {
            let (window_started, lower_bound) = (Instant::now(), frontier.saturating_sub(width).max(scope.first));
            let window_limit = if search.is_some() { SEARCH_BATCH_SIZE } else { target_count - ids.len() };
            let sql = format!(
                "select array(
                     select id from pgjobd.run where id >= {lower_bound} and id < {frontier} and {} order by id desc limit {window_limit}
                 ) as ids",
                conditions.to_sql()
            );
            let window = self
                .query_optional_row::<IdsRow>(&sql, &conditions.as_parameters())
                .await?
                .map_or(Vec::new(), |row| row.ids);
            let lowest_scanned_id = window.get(window_limit - 1).copied().unwrap_or(lower_bound);
            let growth_factor =
                TARGET_WINDOW_DURATION.div_duration_f64(window_started.elapsed()).clamp(0.5, MAX_GROWTH_FACTOR);
            width = (((frontier - lowest_scanned_id) as f64 * growth_factor) as i64).max(MIN_WINDOW_WIDTH);
            frontier = lowest_scanned_id;
            ids.extend(match &search {
                Some(search) => self.filter_by_search(search, &window).await?,
                None => window,
            });
            let time_limit = if ids.is_empty() { TIME_LIMIT_WITHOUT_MATCHES } else { TIME_LIMIT_WITH_MATCHES };
            if frontier == scope.first || ids.len() >= target_count || started_at.elapsed() >= time_limit {
                return Ok(ScanResult { ids, frontier: (frontier > scope.first).then_some(frontier) });
            }
        }
    }

    async fn filter_by_search(&self, search: &str, ids: &[i64]) -> Result<Vec<i64>> {
        let sql = "array(select distinct id from pgjobd.search($1, among => $2) order by id desc)";
        self.query_value(sql, &[&search, &ids]).await
    }
}
