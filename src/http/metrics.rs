//! `/metrics`. Counters and histograms are per node, so they can be summed across nodes. Gauges come from the database,
//! so every node reports the same values. A job's series are included only if the token's role can see the job.

use std::fmt;
use std::sync::Arc;

use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, text};
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

use super::auth::Caller;
use super::state::AppState;
use crate::client::Result;
use crate::client::gauges::{JobGauges, QueueGauges};
use crate::client::nodes::InstallationStatus;
use crate::node::metrics::{MetricsSnapshot, OUTCOME_LABELS, OutcomeCounts};

const OPENMETRICS_CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

type Labels<'a> = Vec<(&'static str, &'a str)>;

#[derive(Debug)]
struct ScrapeCollector {
    snapshot: MetricsSnapshot,
    status: InstallationStatus,
    jobs: Vec<JobGauges>,
    queue: Vec<QueueGauges>,
}

pub async fn get_metrics(
    State(state): State<Arc<AppState>>,
    Caller { client, .. }: Caller,
) -> Result<impl IntoResponse> {
    let (status, jobs, queue) =
        (client.get_status().await?, client.list_job_gauges().await?, client.list_queue_gauges().await?);
    let mut registry = Registry::with_prefix("pgjobd");
    let snapshot = state.node.metrics.take_snapshot();
    registry.register_collector(Box::new(ScrapeCollector { snapshot, status, jobs, queue }));
    let mut body = String::new();
    text::encode(&mut body, &registry).expect("writing to a String cannot fail");
    Ok(([(CONTENT_TYPE, OPENMETRICS_CONTENT_TYPE)], body))
}

impl Collector for ScrapeCollector {
    fn encode(&self, encoder: DescriptorEncoder) -> fmt::Result {
        let mut families = FamilyEncoder(encoder);
        self.encode_node_metrics(&mut families)?;
        self.encode_database_metrics(&mut families)
    }
}

impl ScrapeCollector {
    fn encode_node_metrics(&self, families: &mut FamilyEncoder) -> fmt::Result {
        fn build_outcome_series(labels: Labels, counts: OutcomeCounts) -> impl Iterator<Item = (Labels, ConstCounter)> {
            let to_series =
                move |(outcome, count)| ([&labels[..], &[("outcome", outcome)]].concat(), ConstCounter::new(count));
            OUTCOME_LABELS.into_iter().zip(counts).map(to_series)
        }
        families.encode_family(
            "runs",
            "Attempts that ended on this node",
            build_outcome_series(Vec::new(), self.snapshot.outcome_counts),
        )?;
        families.encode_histogram(
            "run_duration_seconds",
            "Duration of attempts that ended on this node",
            &self.snapshot.run_duration,
        )?;
        families.encode_histogram(
            "tick_lateness_seconds",
            "Delay from a tick's scheduled time to its claim by this node",
            &self.snapshot.tick_lateness,
        )?;

        // Emit zero values too: Prometheus computes no increase for a counter whose first sample is 1.
        let iterate_job_counters = || {
            self.jobs.iter().map(|job| {
                let counters = self.snapshot.job_counters.get(&job.id).copied().unwrap_or_default();
                (build_job_labels(&job.name, &job.owner), counters)
            })
        };
        let runs = iterate_job_counters()
            .flat_map(|(labels, counts)| build_outcome_series(labels, counts.outcome_counts).take(2));
        families.encode_family("job_runs", "A job's runs that ended on this node, without children", runs)?;
        let seconds =
            iterate_job_counters().map(|(labels, counts)| (labels, ConstCounter::new(counts.duration_seconds)));
        families.encode_family(
            "job_run_seconds",
            "The time that a job's attempts took on this node, without children",
            seconds,
        )
    }

    fn encode_database_metrics(&self, families: &mut FamilyEncoder) -> fmt::Result {
        let build_single_series = |value: i64| [(Vec::new(), ConstGauge::new(value))];
        families.encode_family("nodes", "Nodes that are alive", build_single_series(self.status.nodes))?;
        families.encode_family(
            "paused",
            "1 during a pause",
            build_single_series(self.status.paused.is_some().into()),
        )?;

        let queue_depths = self.queue.iter().flat_map(|job| {
            [("waiting", job.waiting), ("future", job.future), ("running", job.running)].map(|(state, runs)| {
                ([build_job_labels(&job.name, &job.owner), vec![("state", state)]].concat(), ConstGauge::new(runs))
            })
        });
        families.encode_family("queue_runs", "Unfinished runs", queue_depths)?;
        let ages = self.queue.iter().map(|job| (build_job_labels(&job.name, &job.owner), ConstGauge::new(job.age)));
        families.encode_family(
            "queue_age_seconds",
            "How long the oldest due run has waited for its first start",
            ages,
        )?;

        let mut encode_job_gauge = |name, help, get_value: fn(&JobGauges) -> Option<f64>| {
            let series = self
                .jobs
                .iter()
                .filter_map(|job| Some((build_job_labels(&job.name, &job.owner), ConstGauge::new(get_value(job)?))));
            families.encode_family(name, help, series)
        };
        encode_job_gauge("job_last_success_timestamp_seconds", "End time of the job's last successful run", |job| {
            job.last_success
        })?;
        encode_job_gauge("job_last_failed", "1 if the job's last run failed", |job| job.last_failed.map(f64::from))?;
        encode_job_gauge("job_overdue", "1 if the job should have run and has not", |job| Some(job.overdue.into()))?;
        encode_job_gauge("job_problem", "1 if the job is enabled and cannot run", |job| {
            Some((job.enabled && job.problem).into())
        })
    }
}

/// The label is `job_name`, because Prometheus reserves `job` for the scrape target.
fn build_job_labels<'a>(name: &'a str, owner: &'a str) -> Labels<'a> {
    vec![("job_name", name), ("owner", owner)]
}

struct FamilyEncoder<'a>(DescriptorEncoder<'a>);

impl FamilyEncoder<'_> {
    /// Encodes one metric family, or nothing if `series` is empty.
    fn encode_family<'a, M: EncodeMetric>(
        &mut self,
        name: &str,
        help: &str,
        series: impl IntoIterator<Item = (Labels<'a>, M)>,
    ) -> fmt::Result {
        let mut series = series.into_iter().peekable();
        let Some((_, first_metric)) = series.peek() else { return Ok(()) };
        let mut family = self.0.encode_descriptor(name, help, None, first_metric.metric_type())?;
        series.try_for_each(|(labels, metric)| metric.encode(family.encode_family(&labels)?))
    }

    fn encode_histogram(&mut self, name: &str, help: &str, histogram: &Histogram) -> fmt::Result {
        histogram.encode(self.0.encode_descriptor(name, help, None, histogram.metric_type())?)
    }
}
