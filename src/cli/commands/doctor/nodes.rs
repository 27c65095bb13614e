//! Checks of the nodes, their modules and their default failure handler.

use super::report::Report;
use crate::cli::output::terminal::{format_count, format_time};
use crate::client::{self, Client};

/// Returns the prefix of `job_status.problem` if all jobs share a problem: a pause, or no live node.
pub async fn check_nodes(report: &mut Report, client: &Client) -> client::Result<Option<&'static str>> {
    let (live_nodes, expired_nodes): (Vec<_>, Vec<_>) =
        client.list_nodes().await?.into_iter().partition(|node| node.alive);
    let workers = format_count(live_nodes.iter().map(|node| node.workers as usize).sum(), "worker");
    match live_nodes.len() {
        0 => report.add_finding("fault", "nodes", "no daemon is running; start pgjobd serve"),
        count => report.add_finding("ok", "nodes", format!("{} with {workers}", format_count(count, "node"))),
    };
    for node in expired_nodes {
        let since = format_time(node.heartbeat);
        report.add_finding("warn", "nodes", format!("{} has been silent since {since}; see its log", node.name));
    }
    if let Some(mismatched_node) = live_nodes.iter().find(|node| node.version != live_nodes[0].version) {
        report.add_finding(
            "warn",
            "nodes",
            format!(
                "versions {} and {} are running; finish the upgrade",
                live_nodes[0].version, mismatched_node.version
            ),
        );
    }
    if let Some(pause_reason) = client.get_status().await?.paused {
        report.add_finding("warn", "nodes", format!("{pause_reason}; pgjobd resume ends that"));
        return Ok(Some("paused"));
    }
    Ok(live_nodes.is_empty().then_some("no daemon is running"))
}

pub async fn check_modules(report: &mut Report, client: &Client) -> client::Result<()> {
    let modules = client.list_modules().await?;
    for error in modules.iter().filter_map(|module| module.error.as_ref()) {
        report.add_finding("fault", "modules", error);
    }
    if modules.iter().all(|module| module.error.is_none()) {
        report.add_finding("ok", "modules", format!("{} installed", modules.len()));
    }
    Ok(())
}

pub async fn check_alerts(report: &mut Report, client: &Client) -> client::Result<()> {
    if client.get_status().await?.administrator
        && let Some(problem) = client.get_default_handler_problem().await?
    {
        report.add_finding("fault", "alerts", problem);
    }
    Ok(())
}
