//! Renders a directed graph as SVG, with a layered layout from left to right.

use std::collections::BTreeSet;

use maud::{Markup, html};
use rust_sugiyama::configure::Config;
use tracing::subscriber::{NoSubscriber, with_default};

use super::components::truncate_chars;

const NODE_WIDTH: f64 = 196.0;
const NODE_HEIGHT: f64 = 54.0;
/// The spacing between the nodes of a layer, and the margin of the image.
const NODE_GAP: f64 = 22.0;
const LAYER_GAP: f64 = 64.0;

pub struct GraphNode {
    pub name: String,
    /// The `data-state` value, which selects the node's color.
    pub state: String,
    pub detail: String,
    pub href: Option<String>,
    pub is_focused: bool,
}

#[derive(Default)]
pub struct Graph {
    pub nodes: Vec<GraphNode>,
    /// The source index in `nodes`, the target index, and the edge's kind.
    pub edges: BTreeSet<(usize, usize, String)>,
}

impl Graph {
    pub fn add_node(&mut self, node: GraphNode) -> usize {
        self.nodes.push(node);
        self.nodes.len() - 1
    }

    pub fn render_svg(&self) -> Markup {
        let positions = compute_layout(self.nodes.len(), self.edges.iter().map(|(from, to, _)| (*from, *to)));
        let (width, height) = positions.iter().fold((0.0, 0.0), |(width, height): (f64, f64), (x, y)| {
            (width.max(x + NODE_WIDTH + NODE_GAP), height.max(y + NODE_HEIGHT + NODE_GAP))
        });
        html! {
            svg.graph width=(width) height=(height) role="group" aria-label="Graph" {
                defs { marker #arrow viewBox="0 0 8 8" refX="7" refY="4" markerWidth="5.5" markerHeight="5.5" orient="auto" { path d="M0 0L8 4L0 8z" {} } }
                @for (from, to, kind) in &self.edges {
                    @let ((x1, y1), (x2, y2)) = (positions[*from], positions[*to]);
                    @let (x1, y1, y2) = (x1 + NODE_WIDTH, y1 + NODE_HEIGHT / 2.0, y2 + NODE_HEIGHT / 2.0);
                    @let control_offset = LAYER_GAP * 0.6;
                    path.edge data-kind=(kind) marker-end="url(#arrow)"
                        d=(format!("M{x1} {y1}C{} {y1} {} {y2} {} {y2}", x1 + control_offset, x2 - control_offset, x2 - 1.0)) {
                        title { (self.nodes[*from].name) " → " (self.nodes[*to].name) " (" (kind) ")" }
                    }
                }
                @for (node, (x, y)) in self.nodes.iter().zip(&positions) {
                    a.node.focus[node.is_focused] href=[&node.href] data-state=(node.state) transform={ "translate(" (x) " " (y) ")" } {
                        title { (node.name) ": " (node.detail) }
                        rect width=(NODE_WIDTH) height=(NODE_HEIGHT) rx="9" {}
                        circle cx="17" cy="19" r="4.5" {}
                        text.name x="29" y="23.5" { (truncate_chars(&node.name, 21)) }
                        text x="29" y="41" { (truncate_chars(&node.detail, 27)) }
                    }
                }
            }
        }
    }
}

/// Returns each node's top left corner. Connected components are stacked vertically.
fn compute_layout(node_count: usize, edges: impl Iterator<Item = (usize, usize)>) -> Vec<(f64, f64)> {
    // Remove parallel edges and self-loops.
    let mut seen_pairs = BTreeSet::new();
    let edges = edges.filter(|(from, to)| from != to && seen_pairs.insert((*from.min(to), *from.max(to))));
    let mut edges: Vec<_> = edges.map(|(from, to)| (from as u32, to as u32)).collect();
    // `rust_sugiyama` positions the target of a later edge first.
    edges.reverse();
    // `rust_sugiyama` lays out from top to bottom, so its x and y axes are swapped here.
    let sizes: Vec<_> =
        (0..node_count as u32).map(|node| (node, (NODE_HEIGHT, NODE_WIDTH + LAYER_GAP - NODE_GAP))).collect();
    let config = Config { vertex_spacing: NODE_GAP, dummy_size: NODE_GAP, ..Config::default() };
    // Suppress the info-level log record that `rust_sugiyama` emits for each phase.
    let mut components =
        with_default(NoSubscriber::new(), || rust_sugiyama::from_vertices_and_edges(&sizes, &edges, &config));
    components.sort_by_key(|(component, ..)| component.iter().map(|(node, _)| *node).min());
    let (mut positions, mut bottom) = (vec![(0.0, 0.0); node_count], 0.0);
    for (component, ..) in components {
        let y_offset = bottom + NODE_GAP - component.iter().map(|(_, (y, _))| *y).fold(f64::INFINITY, f64::min);
        for (node, (y, x)) in component {
            positions[node] = (x.round() + NODE_GAP, (y + y_offset).round());
            bottom = f64::max(bottom, y + y_offset + NODE_HEIGHT + NODE_GAP);
        }
    }
    positions
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(8), ..ProptestConfig::default() })]

        #[test]
        fn layout_is_deterministic_and_nodes_do_not_overlap(
            edges in prop::collection::vec((0..14usize, 0..14usize), 0..30),
        ) {
            let positions = compute_layout(14, edges.iter().copied());
            prop_assert_eq!(&positions, &compute_layout(14, edges.iter().copied()));
            for (index, (x, y)) in positions.iter().enumerate() {
                prop_assert!(*x >= 0.0 && *y >= 0.0);
                prop_assert!(positions[..index].iter().all(|other| (other.0 - x).abs() >= NODE_WIDTH || (other.1 - y).abs() >= NODE_HEIGHT));
            }
        }

        #[test]
        fn acyclic_graph_edges_point_right(pairs in prop::collection::vec((0..14usize, 0..14usize), 0..30)) {
            let edges = pairs.iter().filter(|(from, to)| from < to).copied();
            let positions = compute_layout(14, edges.clone());
            prop_assert!(edges.into_iter().all(|(from, to)| positions[from].0 < positions[to].0));
        }
    }
}
