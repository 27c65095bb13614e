//! The node list and module list pages.

use maud::{Markup, html};

use super::components::{render_badge, render_empty_state, render_table, truncate_chars};
use super::context::PageContext;
use super::links;
use crate::client::Result;

pub async fn render_nodes_page(context: PageContext) -> Result<Markup> {
    let mut nodes = context.client.list_nodes().await?;
    nodes.sort_by_key(|node| !node.alive);
    let content = html! {
        div.heading {
            h1 { "Nodes" }
            @if context.status.administrator && context.status.paused.is_none() {
                button #pause data-post="/api/pause" data-confirm="Pause all nodes? Running runs finish, and no other starts until you resume." {
                    "Pause all"
                }
            }
        }
        section #nodes .card {
            (render_table("nodes", &["Node", "State", ">Workers", "Version~", "Started~", "Heartbeat"], html! {
                @for node in &nodes {
                    tr {
                        td.prose { strong { (node.name) } }
                        td { (render_badge(if node.alive { "alive" } else { "stopped" })) }
                        td.number { (node.workers) }
                        td.wide { (node.version) }
                        td.wide { (context.render_relative_time(node.started)) }
                        td { (context.render_relative_time(node.heartbeat)) }
                    }
                }
            }))
            p.more { "For more capacity, start " code { "pgjobd serve" } " on another machine with the same database." }
        }
    };
    Ok(context.render_layout("/nodes", "Nodes", content))
}

pub async fn render_modules_page(context: PageContext) -> Result<Markup> {
    let modules = context.client.list_modules().await?;
    let rows = html! {
        @for module in &modules {
            tr {
                td.prose {
                    @if let Some(version) = &module.version {
                        // A tenant's module is listed as `role/name`, but the `module` column of its jobs omits the
                        // role.
                        @let label = format!("{}-{version}", module.name.rsplit('/').next().unwrap_or_default());
                        a.lead href=(links::build_url_with_query("/", &[("module", Some(&label))])) title="Its jobs" { (module.name) }
                    } @else {
                        strong { (module.name) }
                    }
                    @if let Some(error) = &module.error { pre.error data-state="failed" { (truncate_chars(error, 5_000)) } }
                }
                td { (render_badge(if module.error.is_some() { "failed" } else { "installed" })) }
                td.wide { (module.version.as_deref().unwrap_or_default()) }
                td.wide { code { (module.source.as_deref().unwrap_or_default()) } }
                td.wide { @if let Some(timestamp) = module.installed { (context.render_relative_time(timestamp)) } }
            }
        }
    };
    let content = html! {
        div.heading { h1 { "Modules" } }
        section #modules .card {
            @if modules.is_empty() {
                (render_empty_state("No modules", html! {
                    p { "A module is a JSON file of jobs and their texts. Put one in the daemon's modules folder, or deploy it:" }
                    pre { "pgjobd deploy shop.json" }
                }))
            } @else {
                (render_table("modules", &["Module", "State", "Version~", "Source~", "Installed~"], rows))
            }
        }
    };
    Ok(context.render_layout("/modules", "Modules", content))
}
