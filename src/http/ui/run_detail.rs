//! The run detail page. The script loads the log incrementally from the API.

use maud::{Markup, html};
use serde::Deserialize;

use super::components::{format_number, get_first_line, render_badge, render_card, render_property, truncate_chars};
use super::context::PageContext;
use super::{code_view, links, run_tree};
use crate::client::Result;
use crate::client::runs::{Run, RunEvent, RunState};
use crate::domain::display::format_millis;
use crate::http::extract::{Path, Query};

const LOG_LEVELS: [&str; 5] = ["trace", "debug", "info", "warn", "error"];
/// The timeline shows only this many of the most recent events.
const MAX_TIMELINE_EVENTS: usize = 60;

#[derive(Deserialize)]
pub struct RunDetailQuery {
    /// The comma-separated ids of the expanded child runs.
    open: Option<String>,
}

pub async fn render_page(
    context: PageContext,
    Path(id): Path<i64>,
    Query(query): Query<RunDetailQuery>,
) -> Result<Markup> {
    let run = context.client.get_run(id).await?;
    let events = context.client.list_run_events(id).await?;
    let text = match &run.version {
        Some(version) => context.client.get_text_version(&run.owner, version).await?,
        None => None,
    };
    let children = run_tree::render_tree(&context, id, query.open.as_deref().unwrap_or_default()).await?;
    let can_modify = context.client.can_change_run(id).await?;
    let content = html! {
        div.heading {
            div.title {
                @match &run.job {
                    Some(job) => a.crumb href=(context.build_job_url(job, &run.owner)) { (job) },
                    None => a.crumb href="/runs" { "Runs" },
                }
                h1 { "Run " (id) }
                (render_badge(run.state))
            }
            (render_buttons(&run, can_modify, children.is_some()))
        }
        @if !run.state.has_ended() { (render_progress(&run)) }
        div #columns .columns {
            div {
                @if let Some(error) = &run.error {
                    (render_card("error", if run.state == RunState::Failed { "Error" } else { "Reason" }, html! {}, html! {
                        pre.error data-state=(run.state) { (truncate_chars(error, 20_000)) }
                        @if let Some(lines) = text.as_ref().and_then(|text| code_view::render_error_context(text, error)) { (lines) }
                    }))
                }
                @if let Some(result) = &run.result { (render_card("result", "Result", html! {}, code_view::render_result(result))) }
                @if let Some(children) = children { (children) }
                (render_log(&run, &events))
                @if run.params.as_str() != "{}" { (render_card("params", "Params", html! {}, code_view::render_json(&run.params))) }
                @if let Some(checkpoint) = &run.checkpoint { (render_card("checkpoint", "Checkpoint", html! {}, code_view::render_json(checkpoint))) }
                @if let Some(text) = &text {
                    details #text .card { summary { "The text that ran" } (code_view::render_source(&text.r#type, &text.text)) }
                }
            }
            div { (render_timeline(&context, &events)) (render_details(&context, &run)) }
        }
    };
    Ok(context.render_layout("/runs", &format!("Run {id}, {}", run.state), content))
}

fn render_buttons(run: &Run, can_modify: bool, has_children: bool) -> Markup {
    let (id, api_url) = (run.id, format!("/api/runs/{}", run.id));
    // Cache updates and records of skipped ticks cannot be rerun, and a child run only through its parent.
    let can_rerun = can_modify && run.vars.is_none() && run.state != RunState::Skipped && run.parent.is_none();
    html! {
        div #buttons .buttons {
            a.button href={ "/topology?run=" (id) } { "Topology" }
            details #download .menu {
                summary.button { "Download" }
                div {
                    @if run.state == RunState::Succeeded {
                        button data-download={ (api_url) "/output" } data-file={ "run-" (id) ".csv" } { "Output as CSV" }
                        button data-download={ (api_url) "/output?format=jsonl" } data-file={ "run-" (id) ".jsonl" } { "Output as JSON Lines" }
                    }
                    button data-download=(api_url) data-file={ "run-" (id) ".json" } { "The run as JSON" }
                }
            }
            @if can_rerun { button #run-as-new data-post={ (api_url) "/run-as-new" } data-follow { "Run as new" } }
            @if can_rerun && run.state.has_ended() {
                @if has_children || (run.checkpoint.is_some() && run.state != RunState::Succeeded) {
                    button #restart-failed data-post={ (api_url) "/restart?failed_only=true" }
                        data-confirm={ "Restart run " (id) "? It keeps its checkpoint and the children that succeeded." } { "Restart what failed" }
                }
                button #restart data-post={ (api_url) "/restart" }
                    data-confirm={ "Restart run " (id) "? It runs again under its id, and its outcome and log are cleared." } { "Restart" }
            }
            @if can_modify && !run.state.has_ended() {
                button #cancel .danger data-post={ (api_url) "/cancel" } data-confirm={ "Cancel run " (id) "?" } { "Cancel" }
            }
        }
    }
}

fn render_progress(run: &Run) -> Markup {
    html! {
        div #progress .card.progress {
            p {
                span {
                    @match (&run.waiting_for, &run.progress_message) {
                        (Some(reason), _) => { "Waiting for " (truncate_chars(reason, 2_000)) }
                        (_, Some(message)) => (truncate_chars(message, 2_000)),
                        _ => "Running",
                    }
                }
                @if let Some(percent) = run.progress { strong { (format!("{percent:.0}%")) } }
            }
            @if run.progress.is_some() || run.state == RunState::Running {
                progress max="100" value=[run.progress] aria-label="Progress" {}
            }
        }
    }
}

fn render_log(run: &Run, events: &[RunEvent]) -> Markup {
    // Not `run.restarted`: a node that waits to upgrade serves the schema of 0.1.0, where a restart sets `scheduled`.
    let restart =
        events.iter().rfind(|event| event.state == RunState::Waiting && event.error.as_deref() == Some("restarted"));
    let log_start = restart.map_or(run.scheduled, |event| event.at);
    let level_selector = html! {
        fieldset #levels .segments data-keep aria-label="The least level" {
            @for level in LOG_LEVELS { label { input type="radio" name="level" value=(level) checked[level == LOG_LEVELS[0]]; (level) } }
        }
    };
    let lines = html! {
        // A restart clears the log, so it must change the `data-keep` value, which resets this element.
        div #lines data-keep=(log_start.timestamp_micros()) data-log={ "/api/runs/" (run.id) "/logs" } role="log" aria-label="Log" tabindex="0" {}
        p.more.silent { "Nothing logged. A script's logger calls and a SQL job's notices show here." }
    };
    render_card("log", "Log", level_selector, lines)
}

fn render_timeline(context: &PageContext, events: &[RunEvent]) -> Markup {
    let entries = html! {
        ol.timeline {
            @for (index, event) in events.iter().enumerate().skip(events.len().saturating_sub(MAX_TIMELINE_EVENTS)) {
                li data-state=(event.state) {
                    p {
                        strong { (event.state) }
                        @if let Some(next_event) = events.get(index + 1) {
                            span.muted { " " (format_millis((next_event.at - event.at).as_seconds_f64().max(0.0) * 1_000.0)) }
                        }
                        (context.render_time(event.at))
                    }
                    @if event.state == RunState::Running {
                        p.muted { "attempt " (event.attempt) @if let Some(node) = &event.node { " on " (node) } }
                    } @else if let Some(error) = event.error.as_deref().filter(|_| event.state == RunState::Waiting) {
                        p.muted { (get_first_line(error)) }
                    }
                }
            }
        }
    };
    render_card("timeline", "Timeline", html! {}, entries)
}

fn render_details(context: &PageContext, run: &Run) -> Markup {
    let properties = html! {
        dl {
            (render_property("Description", run.description.as_deref().map(|text| truncate_chars(text, 500))))
            (render_property("Trigger", Some(&run.trigger)))
            (render_property("Parent", run.parent.map(|id| html! { a href=(links::build_run_url(id)) { "run " (id) } })))
            (render_property("Item", run.item))
            (render_property("Vars", run.vars.as_ref().map(code_view::format_inline).filter(|vars| !vars.is_empty())))
            (render_property("Refresh", run.refresh.as_ref().map(|refresh| refresh.replace('_', " "))))
            (render_property("Scheduled", Some(context.render_time(run.scheduled))))
            (render_property("Run time", run.run_ms.map(format_millis)))
            (render_property("Total time", run.total_ms.map(format_millis)))
            (render_property("Rows", run.row_count.map(format_number)))
            (render_property("Warnings", Some(run.warnings).filter(|count| *count > 0)))
            (render_property("Priority", Some(run.priority).filter(|priority| *priority != 0)))
            (render_property("Key", run.key.as_ref()))
            (render_property("Run by", Some(&run.run_by)))
            (render_property("Run as", Some(&run.run_as)))
            (render_property("Guarantee", run.exactly_once.map(|is_exactly_once| if is_exactly_once { "exactly once" } else { "at least once" })))
            (render_property("Version", run.version.as_ref().map(|version| html! { code { (version) } })))
        }
    };
    render_card("details", "Details", html! {}, properties)
}
