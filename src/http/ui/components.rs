//! The HTML components and formatting functions that pages share.

use chrono::{DateTime, Datelike, SecondsFormat, Utc};
use maud::{Markup, Render, html};

use super::context::PageContext;
use crate::client::jobs::Job;

/// Renders a colored label. `state` is a run state or another `data-state` value that the stylesheet defines.
pub fn render_badge(state: impl ToString) -> Markup {
    let state = state.to_string();
    html! { span.badge data-state=(state) { (state) } }
}

/// Truncates `text` to `max_chars` characters, and appends an ellipsis if it was longer.
pub fn truncate_chars(text: &str, max_chars: usize) -> String {
    match text.char_indices().nth(max_chars) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.into(),
    }
}

pub fn get_first_line(text: &str) -> String {
    truncate_chars(text.lines().next().unwrap_or_default(), 240)
}

/// Formats `value` with thousands separators.
pub fn format_number(value: i64) -> String {
    match value.abs() {
        0..1_000 => value.to_string(),
        magnitude => format!("{},{:03}", format_number(value / 1_000), magnitude % 1_000),
    }
}

pub fn render_empty_state(title: &str, body: Markup) -> Markup {
    html! { div.empty { h2 { (title) } (body) } }
}

/// The script uses `id` to preserve the card's position and state when it refreshes the page.
pub fn render_card(id: &str, title: &str, aside: Markup, content: Markup) -> Markup {
    html! { section.card id=(id) { header { h2 { (title) } div.aside { (aside) } } (content) } }
}

/// Renders one term and description of a `dl`, or nothing if `value` is `None`.
pub fn render_property(label: &str, value: Option<impl Render>) -> Markup {
    html! { @if let Some(value) = value { div { dt { (label) } dd { (value) } } } }
}

/// A heading that starts with `>` marks a numeric column. A heading that ends with `~` is hidden on narrow screens.
pub fn render_table(class: &str, headings: &[&str], rows: Markup) -> Markup {
    html! {
        div.scroll {
            table class=(class) {
                thead { tr { @for heading in headings {
                    th.number[heading.starts_with('>')].wide[heading.ends_with('~')] scope="col" {
                        (heading.trim_matches(['>', '~']))
                    }
                } } }
                tbody { (rows) }
            }
        }
    }
}

/// Each of `links` is a label and a URL. Links without a URL are omitted.
pub fn render_pagination(links: [(&str, Option<String>); 2]) -> Markup {
    html! {
        @if links.iter().any(|(_, href)| href.is_some()) {
            nav.pager aria-label="Pages" {
                @for (label, href) in links { @if let Some(href) = href { a.button href=(href) { (label) } } }
            }
        }
    }
}

impl PageContext {
    /// Formats `timestamp` in the browser's time zone, omitting the date if it is today and the year if it is the
    /// current one.
    pub fn format_time(&self, timestamp: DateTime<Utc>) -> String {
        let [timestamp, now] = [timestamp, self.status.now].map(|time| time.with_timezone(&self.timezone));
        let format = match (timestamp.date_naive() == now.date_naive(), timestamp.year() == now.year()) {
            (true, _) => "%T %Z",
            (_, true) => "%b %-d %T %Z",
            _ => "%F %T %Z",
        };
        timestamp.format(format).to_string()
    }

    pub fn render_time(&self, timestamp: DateTime<Utc>) -> Markup {
        self.render_time_element(timestamp, &self.format_time(timestamp))
    }

    /// Renders `timestamp` relative to the current time, such as "in 5 min" or "3 h ago".
    pub fn render_relative_time(&self, timestamp: DateTime<Utc>) -> Markup {
        let offset_seconds = (timestamp - self.status.now).num_seconds();
        let duration = match offset_seconds.abs() {
            seconds @ 0..90 => format!("{seconds} s"),
            seconds @ 90..5_400 => format!("{} min", (seconds + 30) / 60),
            seconds @ 5_400..172_800 => format!("{} h", (seconds + 1_800) / 3_600),
            seconds => format!("{} days", (seconds + 43_200) / 86_400),
        };
        let text = match offset_seconds {
            0 => "now".into(),
            1.. => format!("in {duration}"),
            _ => format!("{duration} ago"),
        };
        self.render_time_element(timestamp, &text)
    }

    pub fn render_time_element(&self, timestamp: DateTime<Utc>, text: &str) -> Markup {
        let tooltip = timestamp.with_timezone(&self.timezone).format("%a %F %T%.3f %Z").to_string();
        html! { time datetime=(timestamp.to_rfc3339_opts(SecondsFormat::Millis, true)) title=(tooltip) { (text) } }
    }

    /// Returns `job.problem`, unless it is the cluster-wide pause, which every page already shows in a banner.
    pub fn get_problem<'a>(&self, job: &'a Job) -> Option<&'a str> {
        job.problem.as_deref().filter(|problem| Some(*problem) != self.status.paused.as_deref())
    }

    /// Returns the label of the job's most significant status.
    pub fn get_health_label(&self, job: &Job) -> String {
        match job.last_state {
            _ if !job.enabled => "disabled".into(),
            _ if self.get_problem(job).is_some() => "problem".into(),
            _ if job.overdue => "overdue".into(),
            Some(state) => state.to_string(),
            None => "no runs".into(),
        }
    }

    pub fn render_run_button(&self, job: &Job, is_primary: bool) -> Markup {
        let form_url = format!("{}/form", self.build_job_url(&job.name, &job.owner));
        html! { button.primary[is_primary] data-form=(form_url) aria-label={ "Run now: " (job.name) } { "Run now" } }
    }

    pub fn render_enabled_switch(&self, job: &Job) -> Markup {
        let (job_url, action) =
            (self.build_job_url(&job.name, &job.owner), if job.enabled { "disable" } else { "enable" });
        html! {
            button.switch role="switch" aria-checked=(job.enabled) data-post={ "/api" (job_url) "/" (action) }
                aria-label={ "Enabled: " (job.name) } title={ "Click to " (action) } {}
        }
    }
}
