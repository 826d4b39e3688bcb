//! One backward pass: the nodes that it has still to run, and the gradients that wait at them.

use super::graph::{Edge, Node, Operation, OutputType, Reach};
use super::math::rounded;
use super::rule::{PendingGrads, Sinks, Wanted};
use super::sum::{Gradient, GradientSum};
use super::survey::nodes_behind;
use crate::autograd::recorder;
use crate::device::check;
use crate::kernels::dense;
use crate::kernels::runtime::storage::is_absent;
use crate::param::Parameter;
use crate::state::version::{self, Version, serial};
use candle_core::{Result, Tensor, TensorId, bail};
use foldhash::{HashMap, HashSet};
use smallvec::SmallVec;
use std::cell::Cell;
use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::sync::Arc;

/// A node that the pass will reach.
struct Pending {
    node: Arc<Node>,
    /// The gradients that have arrived for each output.
    sums: Vec<GradientSum>,
    /// The times of the nodes that take its outputs, the oldest first.
    consumers: SmallVec<[usize; 2]>,
}

pub struct Walk {
    /// The nodes by their times. The table's own order is random, and must not reach any result.
    pending: HashMap<usize, Pending>,
    /// Outputs with their gradients, whose nodes have not been added yet.
    seeds: Vec<(Edge, Tensor)>,
    /// The times of the nodes that lead only to frozen weights, and so are not run.
    pruned: HashSet<usize>,
    /// A pass within a closure's op stops at the nodes that are older than the closure.
    stops_before: Option<usize>,
    reach: Reach,
    start: usize,
}

impl Walk {
    /// A pass that goes all the way to the variables.
    pub fn new() -> Self {
        Self {
            pending: HashMap::default(),
            seeds: Vec::new(),
            pruned: HashSet::default(),
            stops_before: None,
            reach: Reach::default(),
            start: version::now(),
        }
    }

    /// A pass over the ops of a closure that began at the time `started`.
    pub fn within(started: usize) -> Self {
        Self {
            stops_before: Some(started),
            ..Self::new()
        }
    }

    /// Whether gradients stop at the node.
    fn is_leaf(&self, node: &Node) -> bool {
        match self.stops_before {
            Some(started) => !node.belongs_to_closure(started),
            None => node.as_variable().is_some(),
        }
    }

    /// Gives an output its gradient, and adds the nodes behind it to the pass.
    pub fn seed(&mut self, edge: &Edge, grad: Tensor) -> Result<()> {
        self.extend_reach(edge.node.reach)?;
        let is_new = |node: &Node| {
            !self.pending.contains_key(&node.time) && !self.pruned.contains(&node.time)
        };
        let mut nodes = nodes_behind([&edge.node], |node| is_new(node) && !self.is_leaf(node));
        nodes.retain(|node| is_new(node));
        // A large graph does not fit the cache, so each node's time is read only once.
        nodes.sort_by_cached_key(|node| node.time);
        self.pending.reserve(nodes.len());
        for node in nodes {
            self.admit(node)?;
        }
        self.deliver(edge, grad.into())
    }

    /// Puts [`seed`](Self::seed) off until ops are run. Walks that are merged before that then search
    /// the graph that they share only once.
    pub fn seed_later(&mut self, edge: Edge, grad: Tensor) -> Result<()> {
        self.extend_reach(edge.node.reach)?;
        self.seeds.push((edge, grad));
        Ok(())
    }

    fn extend_reach(&mut self, reach: Reach) -> Result<()> {
        self.reach.extend(reach);
        if self.reach.scaled && self.reach.unscaled && self.stops_before.is_none() {
            bail!(
                "this loss is the sum of a scaled loss and one that was not scaled, whose gradients would be wrong by \
                 the loss scale; add the losses first, and scale their sum"
            );
        }
        Ok(())
    }

    /// Adds a node whose inputs have been added or pruned.
    fn admit(&mut self, node: &Arc<Node>) -> Result<()> {
        let mut is_needed = false;
        if let Some(tensor) = node.as_variable() {
            // A sharded weight has its values only within its block, whose own pass takes its gradient.
            if self.stops_before.is_none() && is_absent(tensor) {
                bail!(
                    "the loss reaches a sharded weight of shape {:?} by a tensor that its Block did not return; make \
                     every tensor that the loss needs, such as a router's side loss, an output of `Block::forward`",
                    tensor.dims()
                );
            }
            is_needed =
                !Parameter::registered_for(tensor.id()).is_some_and(|weight| weight.is_frozen());
        } else if self.is_leaf(node) {
            is_needed = true;
        } else {
            for producer in node.producers() {
                if let Some(input) = self.pending.get_mut(&producer.time) {
                    input.consumers.push(node.time);
                    is_needed = true;
                }
            }
        }
        if !is_needed {
            self.pruned.insert(node.time);
            return Ok(());
        }
        let sums = node
            .outputs
            .iter()
            .map(|output| GradientSum::new(output.dtype))
            .collect();
        self.pending.insert(
            node.time,
            Pending {
                node: node.clone(),
                sums,
                consumers: SmallVec::new(),
            },
        );
        Ok(())
    }

    fn deliver(&mut self, edge: &Edge, gradient: Gradient) -> Result<()> {
        match self.pending.get_mut(&edge.node.time) {
            Some(pending) => pending.sums[edge.index].add(gradient),
            None => Ok(()),
        }
    }

    /// Takes over another walk that has turned out to be part of the same pass.
    pub fn absorb(&mut self, other: Self) -> Result<()> {
        self.extend_reach(other.reach)?;
        self.seeds.extend(other.seeds);
        self.pruned.extend(other.pruned);
        for (time, theirs) in other.pending {
            let Some(ours) = self.pending.get_mut(&time) else {
                self.pending.insert(time, theirs);
                continue;
            };
            ours.consumers.extend(theirs.consumers);
            for (sum, more) in ours.sums.iter_mut().zip(theirs.sums) {
                sum.absorb(more)?;
            }
        }
        Ok(())
    }

    /// A measure of the work that moving this walk into another takes.
    pub fn size(&self) -> usize {
        self.seeds.len() + self.pending.len() + self.pruned.len()
    }

    /// The variables that the pass will give a gradient, in the order in which it is done with them.
    pub fn variables(&self) -> Vec<Tensor> {
        let mut variables = Vec::new();
        for (&time, pending) in &self.pending {
            if let Some(variable) = pending.node.as_variable() {
                let last_consumer = pending.consumers.iter().min().copied();
                variables.push(((Reverse(last_consumer), time), variable));
            }
        }
        // An op's variables go by their age, so that all ranks of a job find the same order.
        variables.sort_unstable_by_key(|&(place, _)| place);
        variables
            .into_iter()
            .map(|(_, variable)| variable.clone())
            .collect()
    }

    /// Runs every op. `on_done` is told of each variable as soon as its last consumer has run.
    pub fn run_all(
        &mut self,
        sinks: Sinks,
        on_done: impl FnMut(&mut Self, &Tensor) -> Result<()>,
    ) -> Result<()> {
        let ops = self
            .pending
            .iter()
            .filter(|(_, pending)| !self.is_leaf(&pending.node));
        let times = ops.map(|(&time, _)| time).collect();
        for pending in self.pending.values_mut() {
            pending.consumers.sort_unstable();
        }
        self.run(times, sinks, on_done)
    }

    /// Runs the ops that depend on one variable, which completes its gradient.
    pub fn run_for(&mut self, variable: &Tensor) -> Result<()> {
        for (edge, grad) in std::mem::take(&mut self.seeds) {
            self.seed(&edge, grad)?;
        }
        let mut times = BTreeSet::new();
        let mut to_visit = vec![serial(variable.id())];
        while let Some(time) = to_visit.pop() {
            let consumers = self
                .pending
                .get(&time)
                .into_iter()
                .flat_map(|pending| &pending.consumers);
            for &consumer in consumers {
                // A consumer that is not pending has run for another variable.
                if self.pending.contains_key(&consumer) && times.insert(consumer) {
                    to_visit.push(consumer);
                }
            }
        }
        self.run(times, &|_| Ok(None), |_, _| Ok(()))
    }

    /// Runs ops from the newest to the oldest, so each comes after all its consumers.
    fn run(
        &mut self,
        times: BTreeSet<usize>,
        sinks: Sinks,
        mut on_done: impl FnMut(&mut Self, &Tensor) -> Result<()>,
    ) -> Result<()> {
        // Gradients from other ranks may travel until the next op that sends some.
        let mut under_way: Option<PendingGrads> = None;
        for time in times.into_iter().rev() {
            let Some(Pending { node, sums, .. }) = self.pending.remove(&time) else {
                continue;
            };
            if let Some(pending_grads) = self.run_node(&node, sums, sinks)? {
                self.receive(under_way.replace(pending_grads))?;
            }
            for producer in node.producers() {
                let last_consumer = self
                    .pending
                    .get(&producer.time)
                    .and_then(|input| input.consumers.first());
                if let Some(variable) = producer.as_variable()
                    && last_consumer == Some(&time)
                {
                    on_done(self, variable)?;
                }
            }
        }
        self.receive(under_way)
    }

    fn receive(&mut self, pending_grads: Option<PendingGrads>) -> Result<()> {
        let Some(pending_grads) = pending_grads else {
            return Ok(());
        };
        for (variable, grad) in pending_grads()? {
            if let Some(pending) = self.pending.get_mut(&serial(variable.id())) {
                pending.sums[0].add(grad.into())?;
            }
        }
        Ok(())
    }

    /// Runs one op's rule and delivers its gradients. Returns any that are still on their way.
    fn run_node(
        &mut self,
        node: &Node,
        sums: Vec<GradientSum>,
        sinks: Sinks,
    ) -> Result<Option<PendingGrads>> {
        let Some(operation) = node.as_operation() else {
            return Ok(None);
        };
        if sums.iter().all(GradientSum::is_empty) {
            if sums.iter().any(|sum| sum.has_zero) {
                for edge in node.inputs.iter().flatten() {
                    self.deliver(edge, Gradient::Zero)?;
                }
            }
            return Ok(None);
        }
        let _span = operation
            .label
            .as_ref()
            .map(|label| recorder::backward_span(label.name, &label.shape));
        let Some(rule) = operation.rule().clone() else {
            bail!(
                "backward has reached an op a second time, and `no_retain_graph` has freed its activations; sum the \
                 losses for one pass, detach what an earlier step computed, or run that op outside the closure"
            )
        };
        check_reads(operation, node.time)?;
        let is_wanted = |input: &Option<Edge>| {
            input
                .as_ref()
                .is_some_and(|edge| self.pending.contains_key(&edge.node.time))
        };
        let wanted = Wanted {
            inputs: node.inputs.iter().map(is_wanted).collect(),
            sinks,
            pending_grads: Cell::new(None),
            first_input_product: Cell::new(None),
        };
        let mut gradients = rule(sums, &wanted)?;
        if !operation.is_retained {
            operation.rule().take();
        }
        drop(rule);

        check_gradients(node, &gradients)?;
        let tensors = gradients.iter().flatten().filter_map(Gradient::tensor);
        recorder::count(tensors.map(|tensor| (tensor.shape(), tensor.dtype())));
        if let Some(factors) = wanted.first_input_product.take() {
            recorder::count([(&factors.shape, node.outputs[0].dtype)].into_iter());
            gradients[0] = Some(Gradient::Product(factors));
        }
        for (input, gradient) in node.inputs.iter().zip(gradients) {
            if let (Some(edge), Some(gradient)) = (input, gradient) {
                self.deliver(edge, gradient)?;
            }
        }
        Ok(wanted.pending_grads.take())
    }

    /// Takes a variable's gradient out of the pass. It is dense, and in f32 if it was summed in f32.
    pub fn take_variable(&mut self, variable: &Tensor) -> Result<Option<Tensor>> {
        let Some(mut pending) = self.pending.remove(&serial(variable.id())) else {
            return Ok(None);
        };
        if self.stops_before.is_none()
            && let Some(version) = Version::of_variable(variable)
        {
            version.mark_differentiated(self.start, self.reach.scaled);
        }
        let total = finish(pending.sums.remove(0), &pending.node.outputs[0])?;
        total.map(|total| dense(&total)).transpose()
    }

    /// The gradients that are left once all variables have been taken, by the ids of their tensors.
    /// They are those of the older results that a closure has used.
    pub fn into_remaining(self) -> Result<Vec<(TensorId, Tensor)>> {
        let mut remaining = Vec::new();
        for Pending { node, sums, .. } in self.pending.into_values() {
            for (index, sum) in sums.into_iter().enumerate() {
                let output = &node.outputs[index];
                if let Some(total) = finish(sum, output)? {
                    let total = rounded(total, output.dtype)?;
                    remaining.push((
                        Edge {
                            node: node.clone(),
                            index,
                        }
                        .id(),
                        total,
                    ));
                }
            }
        }
        Ok(remaining)
    }
}

/// The gradient of a leaf, which is in f32 if it was summed in f32.
fn finish(sum: GradientSum, output: &OutputType) -> Result<Option<Tensor>> {
    if sum.is_empty() && sum.has_zero {
        return Tensor::zeros(&output.shape, output.dtype, &output.device).map(Some);
    }
    sum.unrounded_total()
}

/// Refuses an op that ran at `time` and reads a weight that has been overwritten since.
fn check_reads(operation: &Operation, time: usize) -> Result<()> {
    for &key in &operation.reads {
        if let Some(version) = Version::at(key)
            && version.written() > time
        {
            return Err(version.stale());
        }
    }
    Ok(())
}

/// Refuses gradients that do not fit the op's inputs, before a kernel could read past the end of one.
fn check_gradients(node: &Node, gradients: &[Option<Gradient>]) -> Result<()> {
    if gradients.len() != node.inputs.len() {
        bail!(
            "an op's backward gave {} gradients for {} inputs; give one for each, with `None` for those that need none",
            gradients.len(),
            node.inputs.len()
        );
    }
    for (index, pair) in node.inputs.iter().zip(gradients).enumerate() {
        let (Some(edge), Some(Gradient::Whole(term))) = pair else {
            continue;
        };
        let input = edge.output();
        let grad = &term.tensor;
        if grad.shape() != &input.shape || grad.dtype() != input.dtype {
            bail!(
                "an op's backward gave a gradient of dtype {} and shape {:?} for input {index}, which has dtype {} and \
                 shape {:?}; they must be equal",
                grad.dtype().as_str(),
                grad.dims(),
                input.dtype.as_str(),
                input.shape.dims()
            );
        }
        let given = (format_args!("the gradient of input {index}"), grad.device());
        check::same_device("an op's backward", given, ("the input", &input.device))?;
    }
    Ok(())
}
