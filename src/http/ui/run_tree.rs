//! The tree of a run's descendants. The ids of expanded nodes are in the URL, so polling refreshes their children too.

use std::collections::{HashMap, HashSet};

use maud::{Markup, html};

use super::components::{render_badge, render_card};
use super::context::PageContext;
use super::{code_view, links, run_list};
use crate::client::runs::{Run, RunFilter};
use crate::client::{Page, Result};
use crate::domain::display::format_millis;

const CHILD_PAGE_SIZE: u32 = 12;
/// Each expanded node costs one query. Expanding a node beyond this limit collapses the least recently expanded one.
const MAX_EXPANDED_NODES: usize = 10;

struct RunTree {
    root_id: i64,
    expanded_ids: Vec<i64>,
    children_by_parent: HashMap<i64, Page<Run>>,
    /// The ids of the displayed runs that have children.
    parent_ids: HashSet<i64>,
}

/// Renders the descendants of `root_id`, or returns `None` if there are none. `expanded_ids` is comma-separated.
pub async fn render_tree(context: &PageContext, root_id: i64, expanded_ids: &str) -> Result<Option<Markup>> {
    let expanded_ids: Vec<i64> =
        expanded_ids.split(',').filter_map(|id| id.parse().ok()).take(MAX_EXPANDED_NODES).collect();
    let (mut children_by_parent, mut visible_ids, mut pending_ids) = (HashMap::new(), Vec::new(), vec![root_id]);
    while let Some(parent) = pending_ids.pop() {
        let filter = RunFilter { parent: Some(parent), limit: Some(CHILD_PAGE_SIZE), ..RunFilter::default() };
        let page = context.client.list_runs(&filter).await?;
        visible_ids.extend(page.items.iter().map(|run| run.id));
        pending_ids.extend(page.items.iter().map(|run| run.id).filter(|id| expanded_ids.contains(id)));
        children_by_parent.insert(parent, page);
    }
    if visible_ids.is_empty() {
        return Ok(None);
    }
    let tree = RunTree {
        root_id,
        expanded_ids,
        children_by_parent,
        parent_ids: context.client.filter_runs_with_children(&visible_ids).await?,
    };
    let list_links = html! {
        @for (label, state) in [("Unfinished", "waiting,running"), ("Failed", "failed")] {
            a href={ "/runs?parent=" (root_id) "&state=" (state) } { (label) }
        }
        a href={ "/runs?parent=" (root_id) } { "All" }
    };
    Ok(Some(render_card("children", "Children", list_links, tree.render_branch(root_id))))
}

impl RunTree {
    fn render_branch(&self, parent: i64) -> Markup {
        let Some(page) = self.children_by_parent.get(&parent) else { return html! {} };
        html! {
            ul.tree {
                @for run in &page.items {
                    li id={ "run-" (run.id) } {
                        div.beside {
                            @if self.parent_ids.contains(&run.id) {
                                a.fold href=(self.build_toggle_url(run.id)) data-stay aria-expanded=(self.expanded_ids.contains(&run.id))
                                    aria-label={ "Children of run " (run.id) } {}
                            } @else {
                                span.fold {}
                            }
                            a.lead href=(links::build_run_url(run.id)) { (run.id) }
                            (render_badge(run.state))
                            code { (code_view::format_inline(&run.params)) }
                            @if let Some(detail) = run_list::get_status_detail(run) { span.why data-state=(run.state) title=(detail) { (detail) } }
                            span.muted.end { @if let Some(run_ms) = run.run_ms { (format_millis(run_ms)) } }
                        }
                        (self.render_branch(run.id))
                    }
                }
                @if let Some(next_cursor) = &page.next {
                    li { div.beside { span.fold {} a href={ "/runs?parent=" (parent) "&cursor=" (next_cursor) } { "More children" } } }
                }
            }
        }
    }

    fn build_toggle_url(&self, id: i64) -> String {
        let newly_expanded_id = Some(&id).filter(|id| !self.expanded_ids.contains(id));
        let expanded_ids: Vec<_> = newly_expanded_id
            .into_iter()
            .chain(self.expanded_ids.iter().filter(|other| **other != id))
            .map(i64::to_string)
            .collect();
        format!("{}?open={}", links::build_run_url(self.root_id), expanded_ids.join(","))
    }
}
