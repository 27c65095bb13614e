//! The job detail page, and the form that submits a run of the job.

use indexmap::IndexMap;
use maud::{Markup, html};
use serde::Deserialize;

use super::components::{
    get_first_line, render_badge, render_card, render_empty_state, render_pagination, render_property, render_table,
    truncate_chars,
};
use super::context::PageContext;
use super::{charts, code_view, highlight, job_list, links};
use crate::client::audit::{AuditFilter, AuditItem};
use crate::client::jobs::{Job, JobDefinition, JobDetail};
use crate::client::runs::RunState;
use crate::client::{Json, Result};
use crate::domain::display::{format_count, format_millis};
use crate::domain::schedule::{Schedule, parse_timezone};
use crate::http::extract::{Path, Query};

const FIRE_TIME_COUNT: usize = 5;
const AUDIT_PAGE_SIZE: u32 = 15;

#[derive(Deserialize)]
pub struct JobDetailQuery {
    /// The cursor of the audit trail.
    audit: Option<String>,
}

pub async fn render_page(
    context: PageContext,
    Path(name): Path<String>,
    Query(query): Query<JobDetailQuery>,
) -> Result<Markup> {
    let JobDetail { job, definition } = context.client.get_job(&name).await?;
    let (name, owner, limit) = (Some(job.name.clone()), Some(job.owner.clone()), Some(AUDIT_PAGE_SIZE));
    let audit_filter = AuditFilter { name, owner, limit, cursor: query.audit, ..AuditFilter::default() };
    let audit_page = context.client.list_audit_items(&audit_filter).await?;
    let job_url = context.build_job_url(&job.name, &job.owner);
    let topology_url = links::build_url_with_query(
        "/topology",
        &[("job", Some(&context.format_job_reference(&job.name, &job.owner)))],
    );
    let text_title = if definition.language.as_deref() == Some("typescript") { "Text (TypeScript)" } else { "Text" };
    let content = html! {
        div.heading {
            div.title { a.crumb href="/" { "Jobs" } h1 { (job.name) } (render_badge(context.get_health_label(&job))) }
            div.buttons {
                label.labelled { "Enabled" (context.render_enabled_switch(&job)) }
                a.button href=(links::build_job_runs_url(&job.name, &job.owner, None)) { "Runs" }
                a.button href=(topology_url) { "Topology" }
                (context.render_run_button(&job, true))
            }
        }
        @if let Some(problem) = context.get_problem(&job) {
            div #problem .notice.warn { p { strong { "Problem: " } (truncate_chars(problem, 2_000)) } }
        }
        @if let (Some(RunState::Failed), Some(error), Some(id)) = (job.last_state, &job.last_error, job.last_run_id) {
            div #last-error .notice.bad {
                p { a href=(links::build_run_url(id)) { strong { "Run " (id) " failed:" } } " " (get_first_line(error)) }
                a.button href=(links::build_job_runs_url(&job.name, &job.owner, Some("failed"))) { "Failed runs" }
            }
        }
        div #columns .columns {
            div {
                (render_history(&context, &job))
                (render_card("text", text_title, html! { @if let Some(version) = &definition.version { code title="Its version" { (version) } } }, html! {
                    @match &definition.text {
                        Some(text) => (code_view::render_source(&job.r#type, text)),
                        None => (render_empty_state("No text", html! { p { "It needs a text resource with its name, type and owner." } })),
                    }
                }))
                (render_card("audit", "Audit trail", html! {}, html! {
                    (render_table("audit", &["When", "Who", "What"], html! { @for item in &audit_page.items { (render_audit_row(&context, item)) } }))
                    (render_pagination([
                        ("Newest", audit_filter.cursor.map(|_| job_url.clone())),
                        ("Older", audit_page.next.map(|next| links::build_url_with_query(&job_url, &[("audit", Some(&next))]))),
                    ]))
                }))
            }
            div {
                (render_fire_times(&context, &job))
                (render_settings(&context, &job, &definition))
                @if definition.params.as_str() != "{}" { (render_card("params", "Params", html! {}, code_view::render_json(&definition.params))) }
            }
        }
    };
    Ok(context.render_layout("/", &job.name, content))
}

pub async fn render_run_form(context: PageContext, Path(name): Path<String>) -> Result<Markup> {
    let JobDetail { job, definition } = context.client.get_job(&name).await?;
    Ok(html! {
        form data-submit=(context.format_job_reference(&job.name, &job.owner)) {
            h2 #dialog-title { "Run " (job.name) }
            @if !job.enabled { p.notice.warn { "The job is disabled, so the run will wait until it is enabled." } }
            label for="run-params" { "Params" span.muted { " as a JSON object, over the job's own" } }
            textarea #run-params rows="8" spellcheck="false" autocapitalize="off" { (highlight::indent_json(definition.params.as_str())) }
            p #run-refusal .refusal role="alert" {}
            div.buttons { button type="button" data-close { "Close" } button.primary title="Ctrl+Enter" { "Run" } }
        }
    })
}

fn render_history(context: &PageContext, job: &Job) -> Markup {
    let runs = &job.recent;
    let statistics = html! {
        @if let Some((median, p95)) = charts::compute_percentile(runs, 0.5).zip(charts::compute_percentile(runs, 0.95)) {
            span { "last " strong { (format_count(runs.len(), "run")) } }
            span { "failed " strong { (charts::count_failures(runs)) } }
            span { "median " strong { (format_millis(median)) } }
            span { "p95 " strong { (format_millis(p95)) } }
        }
    };
    let chart = match runs.is_empty() {
        true => render_empty_state("No run has ended yet", html! { p { "Each will be a bar here. Try “Run now”." } }),
        false => charts::render_history(context, runs),
    };
    render_card("history", "Duration and outcome", statistics, chart)
}

fn render_fire_times(context: &PageContext, job: &Job) -> Markup {
    let schedule = job.interval.as_ref().and_then(|interval| Schedule::parse(interval, &job.timezone).ok());
    let Some((schedule, timezone)) = schedule.zip(parse_timezone(&job.timezone).ok()) else { return html! {} };
    let ticks =
        std::iter::successors(schedule.find_next_tick(context.status.now), |tick| schedule.find_next_tick(*tick));
    let times = html! {
        ol.ticks { @for tick in ticks.take(FIRE_TIME_COUNT) {
            li { span { (tick.with_timezone(&timezone).format("%a %F %T %Z")) } span.muted { (context.render_relative_time(tick)) } }
        } }
        @if !job.enabled { p.more { "None fires while the job is disabled." } }
    };
    render_card("ticks", "Next fire times", html! { (timezone.name()) }, times)
}

fn render_settings(context: &PageContext, job: &Job, definition: &JobDefinition) -> Markup {
    let join_names = |names: Vec<String>| Some(names.join(", ")).filter(|list| !list.is_empty());
    let render_job_links = |names: &[String]| {
        let list = html! { @for name in names { a.item href=(context.build_job_url(name, &job.owner)) { (name) } } };
        Some(list).filter(|_| !names.is_empty())
    };
    let render_module_link =
        |module: &String| html! { a href=(links::build_url_with_query("/", &[("module", Some(module))])) { (module) } };
    let properties = html! {
        dl {
            (render_property("Schedule", Some(job_list::render_schedule(job))))
            (render_property("Type", Some(html! { (job.r#type) @if definition.dataset { ", a dataset" } })))
            (render_property("Owner", Some(&job.owner)))
            (render_property("Module", job.module.as_ref().map(render_module_link)))
            (render_property("Resource", definition.resource.as_ref()))
            (render_property("Database", definition.database.as_ref()))
            (render_property("After", render_job_links(&definition.after)))
            (render_property("Waiting for", definition.waiting_for.as_ref()))
            (render_property("Sources", render_job_links(&definition.sources)))
            (render_property("Vars", join_names(definition.vars.clone())))
            (render_property("Catch up", job.interval.as_ref().map(|_| &definition.catch_up)))
            (render_property("Concurrency", definition.concurrency))
            (render_property("Timeout", definition.timeout.as_ref()))
            (render_property("Retries", Some(definition.retries)))
            (render_property("On crash", Some(&definition.on_crash)))
            (render_property("On failure", definition.on_failure.as_ref()))
            (render_property("Priority", Some(definition.priority)))
            (render_property("Callers", join_names(definition.callers.iter().flatten().cloned().collect())))
        }
    };
    render_card("settings", "Settings", html! {}, properties)
}

fn render_audit_row(context: &PageContext, item: &AuditItem) -> Markup {
    let parse_fields = |row: &Option<Json>| -> IndexMap<String, Json> {
        row.as_ref()
            .filter(|_| item.action == "update")
            .and_then(|row| serde_json::from_str(row.as_str()).ok())
            .unwrap_or_default()
    };
    let (old_fields, new_fields) = (parse_fields(&item.old), parse_fields(&item.new));
    html! {
        tr {
            td { (context.render_time(item.at)) }
            td { (item.role) @if let Some(run) = item.by_run { " in " a href=(links::build_run_url(run)) { "run " (run) } } }
            td.prose {
                (item.action) " "
                @if let Some(run) = item.run { a href=(links::build_run_url(run)) { "run " (run) } } @else { (item.kind) }
                @if let Some(message) = &item.message { ": " (truncate_chars(message, 200)) }
                @for (column, value) in &new_fields {
                    p.change {
                        (column) " "
                        @if let Some(old_value) = old_fields.get(column) { del { (truncate_chars(old_value.as_str(), 80)) } " " }
                        ins { (truncate_chars(value.as_str(), 80)) }
                    }
                }
            }
        }
    }
}
