//! The run list page. All filter state is in the URL.

use chrono::TimeDelta;
use maud::{Markup, html};
use serde::Deserialize;

use super::components::{
    format_number, get_first_line, render_badge, render_empty_state, render_pagination, render_table, truncate_chars,
};
use super::context::PageContext;
use super::{code_view, links};
use crate::client::runs::{Run, RunFilter, RunState};
use crate::client::{ErrorKind, Page, Result};
use crate::http::extract::{Query, invalid_input_error};

const STATE_OPTIONS: [(&str, &str); 7] = [
    ("waiting,running", "Unfinished"),
    ("waiting", "Waiting"),
    ("running", "Running"),
    ("succeeded", "Succeeded"),
    ("failed", "Failed"),
    ("canceled", "Canceled"),
    ("skipped", "Skipped"),
];
const TRIGGER_OPTIONS: [(&str, &str); 4] =
    [("schedule", "Schedule"), ("submit", "Submit"), ("upstream", "Upstream"), ("event", "Event")];
const PERIOD_OPTIONS: [(&str, &str); 4] =
    [("15m", "Last 15 minutes"), ("1h", "Last hour"), ("24h", "Last 24 hours"), ("7d", "Last 7 days")];
const COLUMN_HEADINGS: [&str; 11] = [
    "Run",
    "Job",
    "Vars~",
    "State",
    "Refresh~",
    ">Rows~",
    ">Total ms~",
    ">Run ms",
    "Scheduled",
    "Started~",
    "Completed~",
];

#[derive(Default, PartialEq, Deserialize)]
pub struct RunListQuery {
    search: Option<String>,
    job: Option<String>,
    owner: Option<String>,
    state: Option<String>,
    trigger: Option<String>,
    within: Option<String>,
    parent: Option<i64>,
    children: Option<String>,
    cursor: Option<String>,
}

impl RunListQuery {
    async fn fetch_runs(&self, context: &PageContext) -> Result<Page<Run>> {
        let parse_since = |within: &String| {
            let period = humantime::parse_duration(within).ok().and_then(|period| TimeDelta::from_std(period).ok());
            let since = period.and_then(|period| context.status.now.checked_sub_signed(period));
            since.ok_or_else(|| invalid_input_error("within must be a duration such as 2h"))
        };
        let filter = RunFilter {
            search: self.search.clone(),
            job: self.job.clone(),
            owner: self.owner.clone(),
            state: self.state.clone(),
            trigger: self.trigger.clone(),
            since: self.within.as_ref().map(parse_since).transpose()?,
            parent: self.parent,
            roots: Some(self.parent.is_none() && self.children.is_none()),
            cursor: self.cursor.clone(),
            ..RunFilter::default()
        };
        context.client.list_runs(&context.client.resolve_job(filter).await?).await
    }

    fn build_url(&self, cursor: Option<&str>) -> String {
        let RunListQuery { search, job, owner, state, trigger, within, parent, children, cursor: _ } = self;
        let names = ["search", "job", "owner", "state", "trigger", "within", "parent", "children"];
        let values = [search, job, owner, state, trigger, within, &parent.map(|id| id.to_string()), children];
        let query = names.into_iter().zip(values.map(Option::as_deref)).chain([("cursor", cursor)]);
        links::build_url_with_query("/runs", &query.collect::<Vec<_>>())
    }

    fn render_form(&self) -> Markup {
        html! {
            form #filters .filters data-filter role="search" {
                input #search type="search" name="search" value=[&self.search] aria-label="Search"
                    placeholder="Search params, results, errors and logs";
                input type="search" name="job" value=[&self.job] aria-label="Job" placeholder="A job's name";
                (render_select("state", "Any state", &STATE_OPTIONS, &self.state))
                (render_select("trigger", "Any trigger", &TRIGGER_OPTIONS, &self.trigger))
                (render_select("within", "Any time", &PERIOD_OPTIONS, &self.within))
                @if let Some(owner) = &self.owner {
                    label #owner .chip { input type="checkbox" name="owner" value=(owner) checked; "Owner " (owner) }
                }
                @if let Some(parent) = self.parent {
                    label #parent .chip { input type="checkbox" name="parent" value=(parent) checked; "Children of " (parent) }
                } @else {
                    label #children .chip { input type="checkbox" name="children" checked[self.children.is_some()]; "With children" }
                }
            }
        }
    }
}

/// Renders a `select`. A `selected_value` that is not in `options`, such as one typed into the URL, is added as an
/// option.
fn render_select(name: &str, default_label: &str, options: &[(&str, &str)], selected_value: &Option<String>) -> Markup {
    let selected_value = selected_value.as_deref();
    let custom_option = selected_value
        .filter(|selected_value| options.iter().all(|(value, _)| value != selected_value))
        .map(|value| (value, value));
    html! {
        select name=(name) aria-label=(name) {
            option value="" { (default_label) }
            @for (value, label) in options.iter().copied().chain(custom_option) {
                option value=(value) selected[selected_value == Some(value)] { (label) }
            }
        }
    }
}

pub async fn render_page(context: PageContext, Query(filter): Query<RunListQuery>) -> Result<Markup> {
    let (list, next_cursor) = match filter.fetch_runs(&context).await {
        Ok(Page { items, next: next_cursor }) if !items.is_empty() => (
            render_table("runs", &COLUMN_HEADINGS, html! { @for run in &items { (render_row(&context, run)) } }),
            next_cursor,
        ),
        Ok(Page { next: next_cursor @ Some(_), .. }) => (
            render_empty_state(
                "None so far",
                html! { p { "The search has not reached the oldest run. The next page goes on." } },
            ),
            next_cursor,
        ),
        Ok(_) if filter == RunListQuery::default() => (
            render_empty_state(
                "No runs yet",
                html! { p { "They show here as they happen. " a href="/" { "Run a job" } " to see one." } },
            ),
            None,
        ),
        Ok(_) => (render_empty_state("No run matches", html! { a.button href="/runs" { "Clear the filters" } }), None),
        Err(error) if matches!(error.kind, ErrorKind::Invalid | ErrorKind::NotFound | ErrorKind::Conflict) => {
            (render_empty_state("This filter cannot be used", html! { p { (error.message) } }), None)
        }
        Err(error) => return Err(error),
    };
    let content = html! {
        div.heading { h1 { "Runs" } span.muted { "Times are in " (context.timezone.name()) } }
        (filter.render_form())
        section #runs .card { (list) }
        (render_pagination([
            ("First page", filter.cursor.as_ref().map(|_| filter.build_url(None))),
            ("Next page", next_cursor.map(|next_cursor| filter.build_url(Some(&next_cursor)))),
        ]))
    };
    Ok(context.render_layout("/runs", "Runs", content))
}

/// Returns the first line of the run's wait reason, progress message or error, depending on its state.
pub fn get_status_detail(run: &Run) -> Option<String> {
    let detail = match run.state {
        RunState::Waiting => run.waiting_for.as_ref().map(|reason| format!("for {reason}")),
        RunState::Running => run.progress_message.clone(),
        state => run.error.clone().filter(|reason| *reason != state.to_string()),
    };
    detail.as_deref().map(get_first_line)
}

fn render_row(context: &PageContext, run: &Run) -> Markup {
    let render_millis = |ms: Option<f64>| html! { @match ms { Some(ms) if ms < 10.0 => (format!("{ms:.1}")), Some(ms) => (format_number(ms.round() as i64)), None => {} } };
    let render_optional_time =
        |timestamp: Option<_>| html! { @if let Some(timestamp) = timestamp { (context.render_time(timestamp)) } };
    html! {
        tr id={ "run-" (run.id) } {
            td { a.lead href=(links::build_run_url(run.id)) { (run.id) } }
            td.name {
                div.beside {
                    @match &run.job {
                        Some(job) => a href=(context.build_job_url(job, &run.owner)) title=(job) { (job) },
                        None => span.muted { "one-off text" },
                    }
                    @if let Some(item) = run.item { span.tag { "item " (item) } }
                    @if let Some(detail) = get_status_detail(run).or(run.description.as_deref().map(get_first_line)) {
                        span.why.wide data-state=(run.state) title=(detail) { (detail) }
                    }
                }
            }
            td.wide { @if let Some(vars) = run.vars.as_ref().map(code_view::format_inline) { code title=(vars) { (truncate_chars(&vars, 30)) } } }
            td {
                (render_badge(run.state))
                @if let Some(percent) = run.progress.filter(|_| !run.state.has_ended()) { " " span.muted { (format!("{percent:.0}%")) } }
            }
            td.wide.muted { @if let Some(refresh) = &run.refresh { (refresh.replace('_', " ")) } }
            td.number.wide { @if let Some(rows) = run.row_count { (format_number(rows)) } }
            td.number.wide { (render_millis(run.total_ms)) }
            td.number { (render_millis(run.run_ms)) }
            td { (context.render_time(run.scheduled)) }
            td.wide { (render_optional_time(run.started)) }
            td.wide { (render_optional_time(run.completed)) }
        }
    }
}
