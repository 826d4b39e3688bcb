//! Questions about a graph that need no backward pass.

use super::adopt::edge_of;
use super::graph::{Edge, Node};
use candle_core::{Result, Tensor};
use foldhash::HashSet;
use std::collections::BTreeMap;
use std::sync::Arc;

/// The nodes that `roots` depend on, each once and the roots included. The search goes past a node
/// only if `enters` says so.
pub fn nodes_behind<'a>(
    roots: impl IntoIterator<Item = &'a Arc<Node>>,
    enters: impl Fn(&Node) -> bool,
) -> Vec<&'a Arc<Node>> {
    let mut found = Vec::new();
    let mut seen = HashSet::default();
    let mut to_visit = Vec::from_iter(roots);
    while let Some(node) = to_visit.pop() {
        if !seen.insert(node.time) {
            continue;
        }
        found.push(node);
        if enters(node) {
            to_visit.extend(node.producers());
        }
    }
    found
}

fn nodes_of(tensors: &[Tensor]) -> Result<Vec<Arc<Node>>> {
    let mut nodes = Vec::new();
    for tensor in tensors {
        nodes.extend(edge_of(tensor)?.map(|edge| edge.node));
    }
    Ok(nodes)
}

/// The variables that the tensors depend on, each once.
pub fn variables_of(tensors: &[Tensor]) -> Result<Vec<Tensor>> {
    let roots = nodes_of(tensors)?;
    let nodes = nodes_behind(&roots, |_| true);
    Ok(nodes
        .into_iter()
        .filter_map(|node| node.as_variable())
        .cloned()
        .collect())
}

/// The variables that an op of candle's has read on the way to the tensors.
pub fn variables_read_by_candle(tensors: &[Tensor]) -> Result<Vec<Tensor>> {
    let roots = nodes_of(tensors)?;
    let mut variables = Vec::new();
    for node in nodes_behind(&roots, |_| true) {
        if node
            .as_operation()
            .is_some_and(|operation| operation.is_adopted)
        {
            variables.extend(
                node.producers()
                    .filter_map(|input| input.as_variable())
                    .cloned(),
            );
        }
    }
    Ok(variables)
}

/// What a closure that began at the time `started` has taken from outside to compute `outputs`:
/// variables, and the results of older ops. The oldest comes first.
pub fn frontier(outputs: &[Option<Edge>], started: usize) -> Vec<Edge> {
    let is_inside = |node: &Node| node.belongs_to_closure(started);
    let roots = outputs.iter().flatten().map(|edge| &edge.node);
    let mut edges: Vec<_> = outputs.iter().flatten().collect();
    for node in nodes_behind(roots, is_inside) {
        if is_inside(node) {
            edges.extend(node.inputs.iter().flatten());
        }
    }
    let mut outside = BTreeMap::new();
    for edge in edges.into_iter().filter(|edge| !is_inside(&edge.node)) {
        outside.insert((edge.node.time, edge.index), edge.clone());
    }
    outside.into_values().collect()
}
