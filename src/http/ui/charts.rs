//! Bar charts of run durations and outcomes as inline SVG, with one bar per run and the newest on the right.

use maud::{Markup, html};

use super::context::PageContext;
use super::links;
use crate::client::jobs::RecentRun;
use crate::client::runs::RunState;
use crate::domain::display::{format_count, format_millis};

pub const SPARKLINE_RUN_COUNT: u32 = 24;

fn get_duration_ms(run: &RecentRun) -> f64 {
    run.run_ms.unwrap_or(0.0)
}

fn get_max_duration_ms(runs: &[RecentRun]) -> f64 {
    runs.iter().map(get_duration_ms).fold(1.0, f64::max)
}

/// Returns the `quantile` (0 to 1) of the run durations in milliseconds, by the nearest-rank method.
pub fn compute_percentile(runs: &[RecentRun], quantile: f64) -> Option<f64> {
    let mut durations: Vec<f64> = runs.iter().filter_map(|run| run.run_ms).collect();
    durations.sort_by(f64::total_cmp);
    durations.get(((durations.len() as f64 * quantile).ceil() as usize).checked_sub(1)?).copied()
}

pub fn count_failures(runs: &[RecentRun]) -> usize {
    runs.iter().filter(|run| run.state == RunState::Failed).count()
}

fn format_summary(runs: &[RecentRun]) -> String {
    format!(
        "The last {}: {} failed, the longest took {}",
        format_count(runs.len(), "run"),
        count_failures(runs),
        format_millis(get_max_duration_ms(runs))
    )
}

pub fn render_sparkline(runs: &[RecentRun]) -> Markup {
    let (axis_max_ms, slot_count) = (get_max_duration_ms(runs), SPARKLINE_RUN_COUNT as usize);
    html! {
        svg.spark width=(slot_count * 5) height="22" role="img" {
            title { (format_summary(runs)) }
            @for (slot, run) in (slot_count.saturating_sub(runs.len())..).zip(runs) {
                // Failed runs have a larger minimum height, so that a short failure is visible.
                @let height = (get_duration_ms(run) / axis_max_ms * 22.0).max(if run.state == RunState::Failed { 7.0 } else { 2.0 }).round();
                rect data-state=(run.state) x=(slot * 5) y=(22.0 - height) width="3.5" height=(height) rx="1" {}
            }
        }
    }
}

/// Rounds `ms` up to a round number of milliseconds, minutes or hours, for the axis maximum.
fn round_up_axis_max(ms: f64) -> f64 {
    let unit = [3_600_000.0, 60_000.0].into_iter().find(|unit| ms > *unit).unwrap_or(1.0);
    let power = unit * 10f64.powf((ms / unit).log10().floor());
    power * [1.0, 1.2, 1.6, 2.0, 3.0, 4.0, 6.0, 8.0].into_iter().find(|step| step * power >= ms).unwrap_or(10.0)
}

/// Widths are percentages, so that the chart fills its card without scaling its text.
pub fn render_history(context: &PageContext, runs: &[RecentRun]) -> Markup {
    const PLOT_HEIGHT: f64 = 120.0;
    let (axis_max_ms, slot_count) = (round_up_axis_max(get_max_duration_ms(runs)), runs.len().max(30));
    let format_percent = |width_in_slots: f64| format!("{:.2}%", width_in_slots * 100.0 / slot_count as f64);
    html! {
        div.chart {
            svg width="100%" height="156" role="group" aria-label=(format_summary(runs)) {
                @for fraction in [0.0, 0.5, 1.0] {
                    @let y = PLOT_HEIGHT * (1.0 - fraction);
                    line x1="0" x2="100%" y1=(y) y2=(y) {}
                    text x="-8" y=(y + 4.0) text-anchor="end" { @if fraction > 0.0 { (format_millis(axis_max_ms * fraction)) } @else { "0" } }
                }
                @for (slot, run) in runs.iter().enumerate() {
                    @let (x, height) = (format_percent(slot as f64), (get_duration_ms(run) / axis_max_ms * PLOT_HEIGHT).max(1.5));
                    a href=(links::build_run_url(run.id)) tabindex="-1" data-state=(run.state) {
                        title { "Run " (run.id) " " (run.state) " at " (context.format_time(run.completed)) " after " (format_millis(get_duration_ms(run))) }
                        rect.reach x=(x) y="0" width=(format_percent(1.0)) height=(PLOT_HEIGHT + 14.0) {}
                        rect x=(x) y=(format!("{:.1}", PLOT_HEIGHT - height)) width=(format_percent(0.72)) height=(format!("{height:.1}")) rx="1.5" {}
                        rect x=(x) y=(PLOT_HEIGHT + 7.0) width=(format_percent(0.72)) height="6" rx="1.5" {}
                    }
                }
                @if let Some(first_run) = runs.first() { text x="0" y="151" { (context.format_time(first_run.completed)) } }
                @if let Some(last_run) = runs.last().filter(|_| runs.len() * 2 > slot_count) {
                    text x=(format_percent(runs.len() as f64)) y="151" text-anchor="end" { (context.format_time(last_run.completed)) }
                }
            }
        }
    }
}
