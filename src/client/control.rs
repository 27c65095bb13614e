//! Submits, cancels, restarts and deletes runs.

use chrono::{DateTime, Utc};
use serde::Deserialize;
use utoipa::ToSchema;

use super::error::{Error, ErrorKind, Result};
use super::handle::Client;
use super::json::Json;

/// The arguments of `pgjobd.submit`.
#[derive(Debug, Clone, Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Submission {
    /// A name, or `owner/name`.
    pub job: String,
    /// An object, which overrides the job's params key by key.
    #[schema(value_type = Option<Value>)]
    pub params: Option<Json>,
    pub run_at: Option<DateTime<Utc>>,
    /// An idempotency key. If the job has a run with this key, that run is returned and nothing is queued.
    pub key: Option<String>,
    pub priority: Option<i32>,
    pub description: Option<String>,
    /// An earlier version of the job's text.
    pub version: Option<String>,
    /// The script function to call instead of `run`.
    pub entry: Option<String>,
    pub run_as: Option<String>,
}

impl Client {
    /// Returns the run's id.
    pub async fn submit_run(&self, submission: &Submission) -> Result<i64> {
        let Submission { job, params, run_at, key, priority, description, version, entry, run_as } = submission;
        let sql = "pgjobd.submit(job => $1, params => $2::text::jsonb, run_at => $3, key => $4, priority => $5,
                                 description => $6, version => $7, entry => $8, run_as => $9)";
        let params = params.as_ref().map_or("{}", Json::as_str);
        self.query_value(sql, &[job, &params, run_at, key, priority, description, version, entry, run_as]).await
    }

    /// Whether run `id` was created at or after `since`, by the database's clock. Also false for a run that the role
    /// cannot see, and therefore did not submit.
    pub async fn is_created_since(&self, id: i64, since: DateTime<Utc>) -> Result<bool> {
        self.query_value("exists (select from pgjobd.run where id = $1 and created >= $2)", &[&id, &since]).await
    }

    /// Cancels run `id`. Returns false if the run has ended or is already being canceled.
    pub async fn cancel_run(&self, id: i64) -> Result<bool> {
        if self.query_value("pgjobd.cancel($1)", &[&id]).await? {
            return Ok(true);
        }
        self.check_may_change(id).await.map(|()| false)
    }

    /// Restarts an ended run under the same id. `failed_only` keeps the children that succeeded, and the checkpoint.
    pub async fn restart_run(&self, id: i64, failed_only: bool) -> Result<()> {
        self.check_may_change(id).await?;
        let was_restarted = self
            .acquire_long_call_connection()
            .await?
            .query_value("pgjobd.restart($1, $2)", &[&id, &failed_only])
            .await?;
        ensure_ended(id, was_restarted)
    }

    /// Submits a new run with the params of run `id`, and returns the new run's id.
    pub async fn run_as_new(&self, id: i64) -> Result<i64> {
        self.check_may_change(id).await?;
        self.query_value("pgjobd.run_as_new($1)", &[&id]).await
    }

    /// Deletes an ended run with its children, logs, output and key.
    pub async fn delete_run(&self, id: i64) -> Result<()> {
        self.check_may_change(id).await?;
        ensure_ended(id, self.query_value("pgjobd.cleanup($1)", &[&id]).await?)
    }

    /// Whether the role may cancel, restart or clean up the run.
    pub async fn can_change_run(&self, id: i64) -> Result<bool> {
        self.query_value::<Option<bool>>("pgjobd.can_change($1)", &[&id]).await?.ok_or_else(|| Error::run_not_found(id))
    }

    /// Distinguishes `Forbidden` from `NotFound`. The SQL functions treat another role's run as nonexistent.
    async fn check_may_change(&self, id: i64) -> Result<()> {
        let forbidden = || Error::new(ErrorKind::Forbidden, format!("only its job's owner may change run {id}"));
        self.can_change_run(id).await?.then_some(()).ok_or_else(forbidden)
    }
}

fn ensure_ended(id: i64, has_ended: bool) -> Result<()> {
    let message = || format!("run {id} has not ended; wait for it or cancel it first");
    has_ended.then_some(()).ok_or_else(|| Error::new(ErrorKind::Conflict, message()))
}
