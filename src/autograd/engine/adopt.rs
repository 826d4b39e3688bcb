//! Makes nodes for the ops of candle's that lie behind a tensor.

use super::graph::{Edge, Node, Operation, OutputType, registered};
use super::rules::{Adopted, rule_of};
use crate::autograd::grad_mode::{check_not_leaked, is_retained};
use crate::autograd::recorder::{self, Label};
use crate::kernels::runtime::candle_op::op_of;
use crate::kernels::storage_key;
use crate::state::version::serial;
use candle_core::{Result, Tensor, TensorId};
use foldhash::HashMap;
use smallvec::smallvec;
use std::sync::Mutex;

/// The edge through which the tensor gets its gradient, or `None` if it depends on no variable.
///
/// The nodes keep only what their rules read. So the other results of candle's ops are freed as
/// soon as the model drops them.
pub fn edge_of(tensor: &Tensor) -> Result<Option<Edge>> {
    match classify(tensor)? {
        Class::Known(edge) => Ok(edge),
        Class::ToAdopt(_) => adopt(tensor),
    }
}

enum Class<'a> {
    /// A constant, a variable, or a tensor that has a node.
    Known(Option<Edge>),
    ToAdopt(&'a candle_core::op::Op),
}

fn classify(tensor: &Tensor) -> Result<Class<'_>> {
    if !tensor.track_op() || !tensor.dtype().is_float() {
        return Ok(Class::Known(None));
    }
    if let Some(edge) = registered(tensor.id()) {
        edge.node.check_not_leaked()?;
        return Ok(Class::Known(Some(edge)));
    }
    if tensor.is_variable() {
        let node = Node::variable(tensor).register(smallvec![tensor.id()]);
        return Ok(Class::Known(Some(Edge { node, index: 0 })));
    }
    Ok(op_of(tensor)?.map_or(Class::Known(None), Class::ToAdopt))
}

enum Step<'a> {
    Visit(&'a Tensor),
    /// Comes after the visits to the op's operands.
    MakeNode(&'a Tensor, Adopted<'a>),
}

/// Searches depth first with a list of steps, since a graph may be deeper than the stack.
fn adopt(root: &Tensor) -> Result<Option<Edge>> {
    let mut edges: HashMap<TensorId, Option<Edge>> = HashMap::default();
    let mut steps = vec![Step::Visit(root)];
    while let Some(step) = steps.pop() {
        match step {
            Step::Visit(tensor) if edges.contains_key(&tensor.id()) => {}
            Step::Visit(tensor) => match classify(tensor)? {
                Class::Known(edge) => {
                    edges.insert(tensor.id(), edge);
                }
                Class::ToAdopt(op) => {
                    let adopted = rule_of(tensor, op)?;
                    let visits: Vec<_> = adopted
                        .operands
                        .iter()
                        .map(|operand| Step::Visit(operand))
                        .collect();
                    steps.push(Step::MakeNode(tensor, adopted));
                    steps.extend(visits);
                }
            },
            Step::MakeNode(tensor, adopted) => {
                let inputs = adopted
                    .operands
                    .iter()
                    .map(|operand| edges[&operand.id()].clone())
                    .collect();
                let edge = make_node(tensor, adopted, inputs, root)?;
                edges.insert(tensor.id(), edge);
            }
        }
    }
    Ok(edges.remove(&root.id()).flatten())
}

fn make_node(
    result: &Tensor,
    adopted: Adopted,
    inputs: Vec<Option<Edge>>,
    root: &Tensor,
) -> Result<Option<Edge>> {
    if inputs.iter().all(Option::is_none) {
        return Ok(None);
    }
    let time = serial(result.id());
    // A view holds no activation, and a model may keep one, such as a transposed weight, for many passes.
    let is_view = storage_key(result) == storage_key(adopted.operands[0]);
    let producers = || inputs.iter().flatten().map(|edge| &edge.node);
    let views_variable = is_view && producers().all(|node| node.is_variable_or_view());
    // An op that follows another thread's is taken for that thread's, to which this one's `no_grad` means nothing.
    let this_thread = std::thread::current().id();
    let mut threads = producers()
        .filter_map(|node| node.as_operation())
        .map(|operation| operation.thread);
    let thread = threads
        .find(|&thread| thread != this_thread)
        .unwrap_or(this_thread);
    if thread == this_thread && !views_variable {
        check_not_leaked(time)?;
    }
    let mut label = None;
    if !is_view {
        recorder::took_from_candle(root);
        label = Some(Label {
            name: adopted.name,
            is_backward: true,
            shape: result.shape().clone(),
        });
    }
    let (rule, reads) = adopted.into_rule();
    let operation = Operation {
        rule: Mutex::new(Some(rule)),
        reads,
        is_retained: is_view || is_retained(time),
        is_adopted: true,
        views_variable,
        thread,
        is_loss_scale: false,
        label,
        no_grad: None,
    };
    let node = Node::operation(time, operation, inputs, smallvec![OutputType::like(result)]);
    Ok(Some(Edge {
        node: node.register(smallvec![result.id()]),
        index: 0,
    }))
}
