//! The job list page.

use axum::Json;
use maud::{Markup, html};
use serde::Deserialize;

use super::charts::{self, SPARKLINE_RUN_COUNT};
use super::components::{get_first_line, render_badge, render_empty_state, render_pagination, render_table};
use super::context::PageContext;
use super::links;
use crate::client::Result;
use crate::client::jobs::{Job, JobCounts, JobFilter, JobHealth};
use crate::client::runs::{Run, RunFilter, RunState};
use crate::domain::display::{format_count, format_millis};
use crate::http::auth::Caller;
use crate::http::extract::Query;

const MAX_RUNNING_RUNS: u32 = 200;
const EXAMPLE_JOB_SQL: &str = "select pgjobd.schedule('hello', 'every minute', 'select now()');";

#[derive(Deserialize)]
pub struct JobListQuery {
    search: Option<String>,
    module: Option<String>,
    health: Option<JobHealth>,
    cursor: Option<String>,
}

pub async fn render_page(
    context: PageContext,
    Query(JobListQuery { search, module, health, cursor }): Query<JobListQuery>,
) -> Result<Markup> {
    let filter =
        JobFilter { search, module, health, cursor, recent: Some(SPARKLINE_RUN_COUNT), ..JobFilter::default() };
    let running_filter =
        RunFilter { state: Some("running".into()), limit: Some(MAX_RUNNING_RUNS), ..RunFilter::default() };
    // Not `try_join`: dropping an in-flight query closes its connection.
    let (jobs, running_runs) =
        tokio::join!(context.client.list_jobs(&filter), context.client.list_runs(&running_filter));
    let (jobs, running_runs) = (jobs?, running_runs?.items);
    let tiles = [
        (None, "All jobs"),
        (Some(JobHealth::Failed), "Last run failed"),
        (Some(JobHealth::Problem), "With a problem"),
        (Some(JobHealth::Disabled), "Disabled"),
    ]
    .map(|(health, label)| (health.map(JobHealth::name), label));
    let selected_health = health.map(JobHealth::name);
    let build_url = |health, cursor| {
        let (search, module) = (filter.search.as_deref(), filter.module.as_deref());
        links::build_url_with_query(
            "/",
            &[("search", search), ("module", module), ("health", health), ("cursor", cursor)],
        )
    };
    let content = html! {
        div.heading {
            h1 { "Jobs" }
            form #filters data-filter role="search" {
                @if let Some(module) = &filter.module {
                    label.chip { input type="checkbox" name="module" value=(module) checked; "Module " (module) }
                }
                input type="hidden" name="health" value=[selected_health];
                input #search type="search" name="search" value=[&filter.search] placeholder="Find a job" aria-label="Find a job";
            }
        }
        nav #tiles .tiles aria-label="Health" {
            @for (health_name, label) in tiles {
                a.tile href=(build_url(health_name, None)) aria-current=[(health_name == selected_health).then_some("true")] data-state=[health_name] {
                    span { (label) } strong data-keep data-count=(health_name.unwrap_or("all")) {}
                }
            }
        }
        section #jobs .card {
            @if jobs.items.is_empty() && build_url(selected_health, filter.cursor.as_deref()) == "/" {
                (render_empty_state("No jobs yet", html! {
                    p { "A job is a row. Add one from psql, and it shows here at once:" }
                    pre { (EXAMPLE_JOB_SQL) }
                }))
            } @else if jobs.items.is_empty() {
                (render_empty_state("No job matches", html! { a.button href="/" { "Show all jobs" } }))
            } @else {
                (render_table("jobs", &["Job", "Health", "Last run", "Recent runs", ">Median", "Schedule", "Next run", ">Actions"], html! {
                    @for job in &jobs.items { (render_row(&context, job, &running_runs)) }
                }))
            }
        }
        (render_pagination([
            ("First page", filter.cursor.as_ref().map(|_| build_url(selected_health, None))),
            ("Next page", jobs.next.as_deref().map(|next| build_url(selected_health, Some(next)))),
        ]))
    };
    Ok(context.render_layout("/", "Jobs", content))
}

/// Returns the counts for the health tiles. Counting scans every job, so the script requests it after the page is
/// displayed.
pub async fn get_job_counts(caller: Caller) -> Result<Json<JobCounts>> {
    caller.client.count_jobs().await.map(Json)
}

fn render_row(context: &PageContext, job: &Job, running_runs: &[Run]) -> Markup {
    let active_run = running_runs.iter().find(|run| run.job.as_ref() == Some(&job.name) && run.owner == job.owner);
    let has_failed = job.last_state == Some(RunState::Failed);
    let runs_url = links::build_job_runs_url(&job.name, &job.owner, has_failed.then_some("failed"));
    html! {
        tr id={ "job-" (job.owner) "-" (job.uuid) } .off[!job.enabled] {
            td.name {
                a.lead href=(context.build_job_url(&job.name, &job.owner)) { (job.name) }
                span.tag { @if job.r#type == "sql" { "SQL" } @else { "JS" } }
                @if job.owner != context.status.role { span.tag title="Its owner" { (job.owner) } }
                @if let Some(problem) = context.get_problem(job) {
                    p.why data-state="problem" title=(get_first_line(problem)) { (get_first_line(problem)) }
                } @else if let Some(error) = job.last_error.as_deref().filter(|_| has_failed) {
                    p.why data-state="failed" { a href=(runs_url) title=(get_first_line(error)) { (get_first_line(error)) } }
                } @else if let Some(warnings) = job.last_warnings.filter(|count| *count > 0) {
                    p.why data-state="problem" { (format_count(warnings as usize, "warning")) " in the last run" }
                }
                @if let Some(run) = active_run {
                    p.why data-state="running" {
                        a href=(links::build_run_url(run.parent.unwrap_or(run.id))) {
                            "running"
                            @if let Some(percent) = run.progress { (format!(" · {percent:.0}%")) }
                            @if let Some(message) = &run.progress_message { " · " (get_first_line(message)) }
                        }
                    }
                }
            }
            td.health { a href=(runs_url) { (render_badge(context.get_health_label(job))) } }
            td.last { @if let Some((timestamp, id)) = job.last_run.zip(job.last_run_id) { a href=(links::build_run_url(id)) { (context.render_relative_time(timestamp)) } } }
            td.recent { @if !job.recent.is_empty() { (charts::render_sparkline(&job.recent)) } }
            td.number.wide { @if let Some(median) = charts::compute_percentile(&job.recent, 0.5) { (format_millis(median)) } }
            td.wide { (render_schedule(job)) }
            td.next { @if let Some(timestamp) = job.next_run { (context.render_relative_time(timestamp)) } }
            td.actions { div { (context.render_run_button(job, false)) (context.render_enabled_switch(job)) } }
        }
    }
}

pub fn render_schedule(job: &Job) -> Markup {
    html! {
        @if let Some(interval) = &job.interval {
            code { (get_first_line(interval)) }
            @if job.timezone != "UTC" { " " span.muted.zone { (get_first_line(&job.timezone)) } }
            @if let Some(description) = &job.interval_description { " " span.meaning { (get_first_line(description)) } }
        } @else {
            span.muted { "no schedule" }
        }
    }
}
