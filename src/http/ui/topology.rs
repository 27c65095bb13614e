//! The topology page: the dependency graph around a job or a run, or of all pipelines.

use std::collections::HashMap;

use indexmap::{IndexMap, IndexSet};
use maud::{Markup, html};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::components::{format_number, get_first_line, render_empty_state};
use super::context::PageContext;
use super::graph::{Graph, GraphNode};
use super::{code_view, links};
use crate::client::runs::{Run, RunFilter};
use crate::client::topology::{Cache, Edge};
use crate::client::{Error, ErrorKind, Json, Result};
use crate::domain::display::{format_count, format_millis};
use crate::http::extract::Query;

/// A larger graph is unreadable and slow to lay out.
const MAX_JOBS: usize = 60;
const MAX_EDGES: usize = 120;
const MAX_CHILDREN: u32 = 6;

const EXAMPLE_DEPENDENCY_SQL: &str = "update pgjobd.job set after = '{extract}' where name = 'report';";

/// A job's name and owner.
type JobKey<'a> = (&'a str, &'a str);

#[derive(Deserialize)]
pub struct TopologyQuery {
    job: Option<String>,
    run: Option<i64>,
}

pub async fn render_page(context: PageContext, Query(query): Query<TopologyQuery>) -> Result<Markup> {
    let run = match query.run {
        Some(id) => Some(context.client.get_run(id).await?),
        None => None,
    };
    let focus_job = match (&run, &query.job) {
        (Some(run), _) => run.job.clone().map(|job| [job, run.owner.clone()]),
        (None, Some(job)) => Some(context.client.find_job(job).await?),
        (None, None) => None,
    };
    let focus_job = focus_job.as_ref().map(|[name, owner]| (name.as_str(), owner.as_str()));
    let edges = if run.is_some() && focus_job.is_none() { Vec::new() } else { context.client.list_edges().await? };
    let (jobs, has_all_jobs) = find_connected_jobs(&edges, focus_job);
    let mut graph = build_job_graph(&context, &jobs, run.as_ref()).await?;
    if let Some(node) = graph.nodes.first_mut().filter(|_| focus_job.is_some()) {
        node.is_focused = true;
    }
    let has_all_edges = add_job_edges(&mut graph, &jobs, &edges);
    if let Some(run) = &run {
        add_run_tree(&context, &mut graph, run).await?;
    }

    let subject = match (&run, focus_job) {
        (Some(run), _) => Some((format!("run {}", run.id), links::build_run_url(run.id))),
        (None, focus_job) => focus_job.map(|(name, owner)| (name.to_owned(), context.build_job_url(name, owner))),
    };
    let (has_no_nodes, has_no_edges) = (graph.nodes.is_empty(), graph.edges.is_empty());
    let is_used = |kind: &&str| graph.edges.iter().any(|edge| edge.2 == *kind);
    let edge_kinds: Vec<_> = ["source", "after", "subscription"].into_iter().filter(is_used).collect();
    // Laying out a large graph is CPU-bound, and would block the thread that serves all requests.
    let svg_markup = tokio::task::spawn_blocking(move || graph.render_svg()).await;
    let svg_markup =
        svg_markup.map_err(|error| Error::new(ErrorKind::Internal, format!("cannot draw the graph: {error}")))?;
    let content = html! {
        div.heading {
            @match &subject {
                Some((name, href)) => div.title { a.crumb href="/topology" { "Topology" } h1 { "Around " a href=(href) { (name) } } },
                None => h1 { "Topology" },
            }
            p.legend { @for kind in edge_kinds { span data-kind=(kind) { (kind) } } }
        }
        section #graph .card {
            @if !has_no_nodes { div.scroll.canvas { (svg_markup) } }
            @if has_no_edges {
                (render_empty_state(if has_no_nodes { "No pipelines yet" } else { "Nothing is joined to it" }, html! {
                    p { "A job's " code { "after" } " and " code { "sources" } " join it to others:" }
                    pre { (EXAMPLE_DEPENDENCY_SQL) }
                }))
            }
            @if !(has_all_jobs && has_all_edges) { p.more { "This is a part of the graph. Each job's page leads to the part around that job." } }
        }
    };
    Ok(context.render_layout("/topology", "Topology", content))
}

/// Returns the jobs connected to `focus_job` in breadth-first order, or all connected components if it is `None`. The
/// flag is false if the result was truncated to `MAX_JOBS`.
fn find_connected_jobs<'a>(edges: &'a [Edge], focus_job: Option<JobKey<'a>>) -> (IndexSet<JobKey<'a>>, bool) {
    let mut adjacency: IndexMap<JobKey, Vec<JobKey>> = IndexMap::new();
    for edge in edges {
        let upstream = (edge.upstream.as_str(), edge.owner.as_str());
        let downstream = edge.downstream.as_deref().map(|name| (name, upstream.1));
        adjacency.entry(upstream).or_default().extend(downstream);
        downstream.into_iter().for_each(|downstream| adjacency.entry(downstream).or_default().push(upstream));
    }
    let (mut discovered_jobs, mut visited_count) = (IndexSet::new(), 0);
    for start in focus_job.into_iter().chain(adjacency.keys().copied().filter(|_| focus_job.is_none())) {
        discovered_jobs.insert(start);
        while let Some(job) = discovered_jobs.get_index(visited_count).copied() {
            discovered_jobs.extend(adjacency.get(&job).into_iter().flatten().copied());
            visited_count += 1;
            if discovered_jobs.len() > MAX_JOBS {
                discovered_jobs.truncate(MAX_JOBS);
                return (discovered_jobs, false);
            }
        }
    }
    (discovered_jobs, true)
}

/// Builds a graph with one node per key, in order. If `run` is a cache update, only caches that match its vars are
/// considered.
async fn build_job_graph(context: &PageContext, keys: &IndexSet<JobKey<'_>>, run: Option<&Run>) -> Result<Graph> {
    let (names, owners): (Vec<&str>, Vec<&str>) = keys.iter().copied().unzip();
    let jobs = context.client.list_jobs_by_name(&names, &owners).await?;
    let jobs: HashMap<JobKey, _> = jobs.iter().map(|job| ((job.name.as_str(), job.owner.as_str()), job)).collect();
    let vars = run.and_then(|run| run.vars.as_ref());
    let mut caches = context.client.list_caches(&names, &owners).await?;
    caches.retain(|cache| vars.is_none_or(|vars| vars_match(vars, &cache.vars)));
    let build_node = |&(name, owner): &JobKey| {
        let job_caches: Vec<&Cache> = caches.iter().filter(|cache| cache.job == name && cache.owner == owner).collect();
        let job = jobs.get(&(name, owner));
        let health = job.map_or("unknown".into(), |job| context.get_health_label(job));
        let state = match health.as_str() {
            "succeeded" | "failed" if job_caches.iter().any(|cache| cache.error.is_some()) => "failed".into(),
            "succeeded" | "failed" if !job_caches.is_empty() => "succeeded".into(),
            _ => health,
        };
        let summary = match job_caches[..] {
            [] => job.and_then(|job| job.recent.last()?.run_ms).map(format_millis),
            [cache] => {
                cache.row_count.map(|rows| format!("{} row{}", format_number(rows), if rows == 1 { "" } else { "s" }))
            }
            _ => Some(format_count(job_caches.len(), "cache")),
        };
        let detail = summary.map_or(state.clone(), |summary| format!("{state} · {summary}"));
        GraphNode {
            name: name.into(),
            state,
            detail,
            href: job.map(|_| context.build_job_url(name, owner)),
            is_focused: false,
        }
    };
    Ok(Graph { nodes: keys.iter().map(build_node).collect(), ..Graph::default() })
}

/// Adds the `edges` between `jobs`, and a node for each job's subscriptions. Returns false if `MAX_EDGES` was exceeded.
fn add_job_edges(graph: &mut Graph, jobs: &IndexSet<JobKey<'_>>, edges: &[Edge]) -> bool {
    let mut is_complete = true;
    for edge in edges {
        let find_index = |name: &String| jobs.get_index_of(&(name.as_str(), edge.owner.as_str()));
        match (find_index(&edge.upstream), edge.downstream.as_ref().map(find_index)) {
            (Some(_), Some(Some(_))) if graph.edges.len() >= MAX_EDGES => is_complete = false,
            (Some(from), Some(Some(to))) => drop(graph.edges.insert((from, to, edge.kind.clone()))),
            (Some(from), None) => {
                let (name, detail) =
                    (format_count(edge.count as usize, "subscription"), format!("to {}", edge.upstream));
                let target_index = graph.add_node(GraphNode {
                    name,
                    state: "subscribed".into(),
                    detail,
                    href: None,
                    is_focused: false,
                });
                graph.edges.insert((from, target_index, edge.kind.clone()));
            }
            _ => {}
        }
    }
    is_complete
}

/// Returns whether every key that is in both `left` and `right` has the same value.
fn vars_match(left: &Json, right: &Json) -> bool {
    let [left, right] =
        [left, right].map(|vars| serde_json::from_str::<Map<String, Value>>(vars.as_str()).unwrap_or_default());
    left.iter().all(|(name, value)| right.get(name).is_none_or(|right_value| right_value == value))
}

/// Replaces the job's node with `run`'s root ancestor, then adds the path down to `run` and its first children.
async fn add_run_tree(context: &PageContext, graph: &mut Graph, run: &Run) -> Result<()> {
    let build_node = |node_run: &Run| GraphNode {
        name: match (node_run.item, &node_run.job) {
            (Some(item), _) => format!("item {item} {}", get_first_line(&code_view::format_inline(&node_run.params))),
            (None, job) => job.clone().unwrap_or("one-off text".into()),
        },
        state: node_run.state.to_string(),
        detail: format!("{} · run {}", node_run.state, node_run.id),
        href: Some(links::build_run_url(node_run.id)),
        is_focused: node_run.id == run.id,
    };
    let mut ancestry = vec![run.clone()];
    while let Some(parent) = ancestry[0].parent {
        ancestry.insert(0, context.client.get_run(parent).await?);
    }
    graph.nodes.splice(..graph.nodes.len().min(1), [build_node(&ancestry[0])]);
    let mut add_child = |from, node| {
        let target_index = graph.add_node(node);
        graph.edges.insert((from, target_index, "child".into()));
        target_index
    };
    let run_index = ancestry[1..].iter().fold(0, |from, run| add_child(from, build_node(run)));
    let filter = RunFilter { parent: Some(run.id), limit: Some(MAX_CHILDREN), ..RunFilter::default() };
    let children = context.client.list_runs(&filter).await?;
    let overflow_node = children.next.map(|_| GraphNode {
        name: "More children".into(),
        state: "more".into(),
        detail: "as a table".into(),
        href: Some(format!("/runs?parent={}", run.id)),
        is_focused: false,
    });
    children.items.iter().map(build_node).chain(overflow_node).for_each(|child| _ = add_child(run_index, child));
    Ok(())
}
