//! Reads jobs and their health. Every job argument accepts `owner/name`, to disambiguate jobs that share a name.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::error::{Error, ErrorKind, Result};
use super::handle::Client;
use super::json::Json;
use super::page::{self, Conditions, Page, invalid_cursor_error, non_blank};
use super::runs::RunState;
use crate::domain::schedule::describe_cron;

/// A job's row with its row of `job_status`.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Job {
    pub name: String,
    pub owner: String,
    pub uuid: uuid::Uuid,
    /// `sql` or `script`.
    pub r#type: String,
    pub enabled: bool,
    pub interval: Option<String>,
    /// A valid `cron:` interval in English, such as `at 09:30 on Monday to Friday`. Null for any other interval.
    pub interval_description: Option<String>,
    pub timezone: String,
    pub module: Option<String>,
    pub next_run: Option<DateTime<Utc>>,
    pub last_run: Option<DateTime<Utc>>,
    pub last_run_id: Option<i64>,
    pub last_state: Option<RunState>,
    pub last_error: Option<String>,
    pub last_warnings: Option<i32>,
    /// Why the job cannot run, and how to fix that.
    pub problem: Option<String>,
    /// The job is due, and has not run.
    pub overdue: bool,
    /// The job's latest runs that succeeded or failed, oldest first.
    pub recent: Vec<RecentRun>,
}

impl Job {
    /// Sets `interval_description`, which the database does not compute.
    fn with_description(self) -> Job {
        Job { interval_description: self.interval.as_deref().and_then(describe_cron), ..self }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct RecentRun {
    pub id: i64,
    pub state: RunState,
    pub completed: DateTime<Utc>,
    pub run_ms: Option<f64>,
}

#[derive(Debug, Clone, Serialize, ToSchema)]
pub struct JobDetail {
    #[serde(flatten)]
    pub job: Job,
    #[serde(flatten)]
    pub definition: JobDefinition,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[schema(as = Definition)]
pub struct JobDefinition {
    pub resource: Option<String>,
    pub catch_up: String,
    pub params: Json,
    pub concurrency: Option<i32>,
    pub timeout: Option<String>,
    pub retries: i32,
    pub on_crash: String,
    pub priority: i32,
    pub callers: Vec<Option<String>>,
    pub database: Option<String>,
    pub after: Vec<String>,
    /// Which of the jobs in `after` the next run still needs, and which have succeeded.
    pub waiting_for: Option<String>,
    pub on_failure: Option<String>,
    pub dataset: bool,
    pub sources: Vec<String>,
    pub vars: Vec<String>,
    /// The source code that the next run would execute, including code that was loaded from a file.
    pub text: Option<String>,
    pub version: Option<String>,
    /// The language of `text`: `javascript` or `typescript`. Null for SQL.
    pub language: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
#[schema(as = Health)]
pub enum JobHealth {
    /// The job's last run failed.
    Failed,
    /// The job has a problem that prevents it from running.
    Problem,
    /// The job is due, and has not run.
    Overdue,
    Disabled,
}

impl JobHealth {
    pub fn name(self) -> &'static str {
        ["failed", "problem", "overdue", "disabled"][self as usize]
    }
}

#[derive(Debug, Clone, Default, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct JobFilter {
    /// A case-insensitive substring of the name.
    pub search: Option<String>,
    pub owner: Option<String>,
    /// The value of the job's `module` column: `name-version`.
    pub module: Option<String>,
    #[param(inline)]
    pub health: Option<JobHealth>,
    /// The number of recent runs to include with each job: 0 by default, and at most 100.
    pub recent: Option<u32>,
    pub cursor: Option<String>,
    /// Items per page: 50 by default, and at most 1,000.
    pub limit: Option<u32>,
}

/// The total number of jobs, and the numbers that have failed, have a problem or are disabled.
#[derive(Debug, Serialize)]
pub struct JobCounts {
    pub all: i64,
    pub failed: i64,
    pub problem: i64,
    pub disabled: i64,
}

#[derive(Debug, Deserialize)]
pub struct TextVersion {
    /// The names of the text resources that have had this version, with `None` for a one-off text.
    pub names: Vec<Option<String>>,
    pub r#type: String,
    pub text: String,
}

/// Builds a query that adds the status and `recent_count` recent runs to the rows of `job` that `jobs_sql` selects.
fn build_status_query(jobs_sql: &str, recent_count: u32) -> Result<String> {
    if recent_count > 100 {
        return Err(Error::new(ErrorKind::Invalid, "recent must be at most 100"));
    }
    Ok(format!(
        "select j.name, j.owner, j.uuid, j.type, j.enabled, j.interval, j.timezone, j.module, s.last_run,
                case when s.next_run < '9999-12-31Z' then s.next_run end as next_run,
                s.last_run_id, s.last_state, s.last_error, s.last_warnings, s.problem, s.overdue,
                array(
                    select r from pgjobd.recent_runs(j.name, j.owner, '{{succeeded,failed}}', {recent_count}) r order by id
                ) as recent
         from ({jobs_sql}) j,
         lateral (select * from pgjobd.job_status s where (s.name, s.owner) = (j.name, j.owner) offset 0) s
         order by j.name, j.owner"
    ))
}

impl Client {
    /// Returns a page of jobs, ordered by name.
    pub async fn list_jobs(&self, filter: &JobFilter) -> Result<Page<Job>> {
        let limit = page::validate_limit(filter.limit, 50)?;
        let mut conditions = Conditions::default();
        conditions.add_if_some("strpos(lower(name collate \"default\"), lower($)) > 0", non_blank(&filter.search));
        conditions.add_if_some("owner = $", non_blank(&filter.owner));
        conditions.add_if_some("module = $", non_blank(&filter.module));
        let status_condition =
            |status| format!("(name, owner) in (select name, owner from pgjobd.job_status where {status})");
        match filter.health {
            Some(JobHealth::Failed) => conditions.add(status_condition("last_state = 'failed'")),
            Some(JobHealth::Problem) => conditions.add(status_condition("problem is not null")),
            Some(JobHealth::Overdue) => conditions.add(status_condition("overdue")),
            Some(JobHealth::Disabled) => conditions.add("not enabled"),
            None => {}
        }
        if let Some(cursor) = non_blank(&filter.cursor) {
            let key = URL_SAFE_NO_PAD.decode(cursor).map_err(invalid_cursor_error)?;
            let key: [String; 2] = serde_json::from_slice(&key).map_err(invalid_cursor_error)?;
            let [name, owner] = key.map(|part| conditions.bind(part));
            conditions.add(format!("(name, owner) > ({name}, {owner})"));
        }
        let jobs_sql =
            format!("select * from pgjobd.job where {} order by name, owner limit {limit} + 1", conditions.to_sql());
        let encode_cursor = |job: &Job| URL_SAFE_NO_PAD.encode(serde_json::json!([job.name, job.owner]).to_string());
        let sql = build_status_query(&jobs_sql, filter.recent.unwrap_or(0))?;
        let Page { items, next } = self.query_page(&sql, &conditions, limit, encode_cursor).await?;
        Ok(Page { items: items.into_iter().map(Job::with_description).collect(), next })
    }

    /// Returns the job with its definition and its last 100 runs.
    pub async fn get_job(&self, job: &str) -> Result<JobDetail> {
        let [name, owner] = self.find_job(job).await?;
        let status_query = build_status_query("select * from pgjobd.job where (name, owner) = ($1, $2)", 100)?;
        // `language` is read through JSON, because a node that waits to upgrade has a `text_version` without it.
        let definition_sql = "
            select j.resource, j.catch_up, j.params, j.concurrency, j.timeout, j.retries, j.on_crash, j.priority,
                   array(select unnest(j.callers)) as callers, j.database, j.after, j.dataset, j.sources, j.vars,
                   j.on_failure, t.text, t.version, to_jsonb(t) ->> 'language' as language,
                   (select s.waiting_for from pgjobd.job_status s where (s.name, s.owner) = ($1, $2)) as waiting_for
            from pgjobd.job j
            left join lateral (
                select * from pgjobd.text_version t
                where (t.name, t.owner) = (coalesce(j.resource, j.name), j.owner) and t.current offset 0
            ) t on true
            where (j.name, j.owner) = ($1, $2)";
        match (
            self.query_optional_row(&status_query, &[&name, &owner]).await?,
            self.query_optional_row(definition_sql, &[&name, &owner]).await?,
        ) {
            (Some(job), Some(definition_sql)) => {
                Ok(JobDetail { job: Job::with_description(job), definition: definition_sql })
            }
            _ => Err(caller_only_error(&name)),
        }
    }

    /// Returns the jobs identified by the parallel arrays `names` and `owners`, each with its last run.
    pub async fn list_jobs_by_name(&self, names: &[&str], owners: &[&str]) -> Result<Vec<Job>> {
        let jobs_sql = "select * from pgjobd.job where (name, owner) in (select * from unnest($1::text[], $2::text[]))";
        let jobs = self.query_rows(&build_status_query(jobs_sql, 1)?, &[&names, &owners]).await?;
        Ok(jobs.into_iter().map(Job::with_description).collect())
    }

    pub async fn count_jobs(&self) -> Result<JobCounts> {
        // Two concurrent queries, since computing last runs and computing problems share little work.
        let failed_count_sql = "(select count(*) from pgjobd.job_status where last_state = 'failed')";
        let other_counts =
            "(select array[count(*), count(problem), count(*) filter (where not enabled)] from pgjobd.job_status)";
        let (failed_count, other_counts) =
            tokio::join!(self.query_value(failed_count_sql, &[]), self.query_value::<[i64; 3]>(other_counts, &[]));
        let [all, problem, disabled] = other_counts?;
        Ok(JobCounts { all, failed: failed_count?, problem, disabled })
    }

    /// Returns the text that a run's `version` identifies, if the role may read it.
    pub async fn get_text_version(&self, owner: &str, version: &str) -> Result<Option<TextVersion>> {
        let sql = "select array_agg(nullif(name, '')) over () as names, type, text from pgjobd.text_version
                   where (owner, version) = ($1, $2) limit 1";
        self.query_optional_row(sql, &[&owner, &version]).await
    }

    pub async fn set_job_enabled(&self, job: &str, enabled: bool) -> Result<()> {
        let [name, owner] = self.find_job(job).await?;
        let sql = "update pgjobd.job set enabled = $3 where (name, owner) = ($1, $2)";
        match self.acquire_connection().await?.execute(sql, &[&name, &owner, &enabled]).await? {
            0 => Err(caller_only_error(&name)),
            _ => Ok(()),
        }
    }

    /// Resolves `job` as `pgjobd.submit` does, and returns its name and owner.
    pub async fn find_job(&self, job: &str) -> Result<[String; 2]> {
        self.query_value("(select array[name, owner] from pgjobd.find_job($1))", &[&job]).await
    }
}

fn caller_only_error(name: &str) -> Error {
    Error::new(ErrorKind::Forbidden, format!("you may submit job \"{name}\", but only its owner may see or change it"))
}
