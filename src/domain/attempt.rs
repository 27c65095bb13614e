//! The types of an attempt: the claimed run, its source, its log records and its result.

use std::sync::Arc;
use std::time::Duration;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use super::ids::{FencingToken, LaneId, RunId};

/// The properties that all runs share which one claim takes from one lane.
#[derive(Debug)]
pub struct ClaimContext {
    pub lane_id: LaneId,
    /// The claim's fencing token, which proves to the database that these attempts still own their runs.
    pub fence: FencingToken,
    pub job_name: Option<String>,
    pub timeout: Option<Duration>,
    pub database: Option<String>,
    /// Whether the lane has a concurrency limit, so that another run may be waiting for one of these to complete.
    pub has_concurrency_limit: bool,
    /// Whether the claim found a run that waits for the concurrency limit.
    pub is_at_concurrency_limit: bool,
    /// Whether the lane's runs update a dataset's cache or request such updates.
    pub is_dataset: bool,
    /// Whether the job has `on_crash = 'fail'`.
    pub is_at_most_once: bool,
    pub is_tick: bool,
}

#[derive(Debug)]
pub struct ClaimedRun {
    pub id: RunId,
    pub attempt: i32,
    pub scheduled_at: DateTime<Utc>,
    pub source_id: i64,
    pub role: Arc<str>,
    /// Whether `role` owns the run's job and source. This is not cached with the source, since a role can be renamed.
    pub runs_as_owner: bool,
    /// The params as JSON. If the params or the checkpoint are large, both are `None` until they are loaded.
    pub params: Option<String>,
    pub checkpoint: Option<String>,
    pub step: Step,
    /// The script function to call, if it is not the default entry point.
    pub function: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Step {
    Start,
    /// A restarted parent queues the children that did not succeed. Its script is not called.
    Children,
    OnMapped,
    Reduce,
}

/// How an attempt ended. `sql/internal/queue/complete.sql` defines the state transition for each outcome.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Succeeded,
    Committed,
    Failed,
    Lost,
    Interrupted,
    Returned,
    Resumed,
    Advanced,
}

impl Outcome {
    pub fn as_str(self) -> &'static str {
        match self {
            Outcome::Succeeded => "succeeded",
            Outcome::Committed => "committed",
            Outcome::Failed => "failed",
            Outcome::Lost => "lost",
            Outcome::Interrupted => "interrupted",
            Outcome::Returned => "returned",
            Outcome::Resumed => "resumed",
            Outcome::Advanced => "advanced",
        }
    }

    pub fn is_success(self) -> bool {
        matches!(self, Outcome::Succeeded | Outcome::Committed)
    }
}

/// The outcome of an attempt, with its error or its result.
#[derive(Debug, Clone)]
pub struct AttemptResult {
    pub outcome: Outcome,
    pub error: Option<String>,
    /// The job's result as JSON.
    pub result: Option<String>,
    pub row_count: Option<i64>,
    pub warning_count: i32,
    pub exactly_once: Option<bool>,
}

impl AttemptResult {
    pub fn new(outcome: Outcome) -> AttemptResult {
        AttemptResult { outcome, error: None, result: None, row_count: None, warning_count: 0, exactly_once: None }
    }

    pub fn with_error(outcome: Outcome, error: impl ToString) -> AttemptResult {
        AttemptResult { error: Some(error.to_string()), ..AttemptResult::new(outcome) }
    }
}

#[derive(Debug)]
pub struct Completion {
    pub run_id: RunId,
    pub claim: Arc<ClaimContext>,
    pub started_at: DateTime<Utc>,
    pub ended_at: DateTime<Utc>,
    pub attempt_result: AttemptResult,
}

#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, utoipa::ToSchema, clap::ValueEnum,
)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Trace,
    Debug,
    Info,
    Warn,
    Error,
}

impl Level {
    pub fn as_str(self) -> &'static str {
        ["trace", "debug", "info", "warn", "error"][self as usize]
    }
}

/// A log line, or a progress update if `level` is `None`.
#[derive(Debug)]
pub struct LogRecord {
    pub run_id: RunId,
    pub fence: FencingToken,
    pub logged_at: DateTime<Utc>,
    pub level: Option<Level>,
    pub message: Option<String>,
    pub percent: Option<f64>,
}

/// One immutable version of a job's SQL or script source.
#[derive(Debug)]
pub struct Source {
    pub id: i64,
    pub name: String,
    pub is_script: bool,
    pub is_typescript: bool,
    pub text: String,
}

/// The resources to prewarm for the jobs of one role in one database.
pub struct PrewarmRequirements {
    pub role: Arc<str>,
    pub database: Option<String>,
    /// One source id for each job.
    pub source_ids: Vec<i64>,
    /// Whether any of the sources is a script.
    pub has_scripts: bool,
}
