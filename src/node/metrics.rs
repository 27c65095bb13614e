//! This node's counters and histograms. They are updated in memory, so that a scrape does not query the run history.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard};

use prometheus_client::metrics::histogram::Histogram;

use crate::domain::attempt::{Completion, Outcome};
use crate::domain::ids::RunId;

/// The values of the `outcome` label, in the order of [`OutcomeLabel`]'s variants.
pub const OUTCOME_LABELS: [&str; 4] = ["succeeded", "failed", "retried", "stopped"];

/// The finite upper bounds of the histogram buckets. [`Histogram::new`] appends `+Inf`.
const BUCKET_BOUNDS_SECONDS: [f64; 15] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 60.0, 300.0, 3_600.0];

/// Above this number of jobs, all per-job counters are reset, because entries of deleted jobs are never removed.
const MAX_TRACKED_JOBS: usize = 1_000_000;

/// Attempt counts, indexed like [`OUTCOME_LABELS`].
pub type OutcomeCounts = [u64; OUTCOME_LABELS.len()];

/// The effect of an attempt on its run. The discriminant is an index into [`OutcomeCounts`].
#[derive(Clone, Copy)]
enum OutcomeLabel {
    Succeeded,
    Failed,
    Retried,
    Stopped,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct JobCounters {
    pub outcome_counts: OutcomeCounts,
    pub duration_seconds: f64,
}

#[derive(Debug, Clone)]
pub struct MetricsSnapshot {
    pub outcome_counts: OutcomeCounts,
    pub run_duration: Histogram,
    pub tick_lateness: Histogram,
    /// Keyed by job id. Child runs are excluded.
    pub job_counters: HashMap<i64, JobCounters>,
}

pub struct NodeMetrics(Mutex<MetricsSnapshot>);

impl Default for NodeMetrics {
    fn default() -> Self {
        Self(Mutex::new(MetricsSnapshot {
            outcome_counts: OutcomeCounts::default(),
            run_duration: Histogram::new(BUCKET_BOUNDS_SECONDS),
            tick_lateness: Histogram::new(BUCKET_BOUNDS_SECONDS),
            job_counters: HashMap::new(),
        }))
    }
}

impl NodeMetrics {
    /// Counts `completions`. `archived_ids` are the runs that left the queue, and `requeued_ids` are the runs that will
    /// be retried. Both must be sorted.
    pub fn record_completions(&self, completions: &[Completion], archived_ids: &[RunId], requeued_ids: &[RunId]) {
        let mut metrics = self.lock();
        for completion in completions {
            let label =
                match (archived_ids.binary_search(&completion.run_id).is_ok(), completion.attempt_result.outcome) {
                    (_, Outcome::Returned | Outcome::Resumed | Outcome::Advanced) => continue,
                    (true, outcome) if outcome.is_success() => OutcomeLabel::Succeeded,
                    (true, Outcome::Failed) => OutcomeLabel::Failed,
                    (false, _) if requeued_ids.binary_search(&completion.run_id).is_ok() => OutcomeLabel::Retried,
                    _ => OutcomeLabel::Stopped,
                };
            let duration_seconds = (completion.ended_at - completion.started_at).as_seconds_f64().max(0.0);
            metrics.outcome_counts[label as usize] += 1;
            metrics.run_duration.observe(duration_seconds);
            if let Some(job_id) = completion.claim.lane_id.get_job_id() {
                let counters = metrics.job_counters.entry(job_id).or_default();
                counters.outcome_counts[label as usize] += 1;
                counters.duration_seconds += duration_seconds;
            }
        }
        if metrics.job_counters.len() > MAX_TRACKED_JOBS {
            metrics.job_counters.clear();
        }
    }

    pub fn record_tick_lateness(&self, lateness_seconds: impl Iterator<Item = f64>) {
        let metrics = self.lock();
        lateness_seconds.for_each(|seconds| metrics.tick_lateness.observe(seconds.max(0.0)));
    }

    /// Copies the counters. The histograms are shared handles, so they may include later observations when encoded.
    pub fn take_snapshot(&self) -> MetricsSnapshot {
        self.lock().clone()
    }

    fn lock(&self) -> MutexGuard<'_, MetricsSnapshot> {
        self.0.lock().expect("the metrics mutex is never poisoned")
    }
}
