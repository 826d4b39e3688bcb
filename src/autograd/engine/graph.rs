//! The nodes and edges of a graph, and the table that finds a tensor's node.

use super::rule::Rule;
use crate::autograd::grad_mode::NoGrad;
use crate::autograd::recorder::Label;
use crate::state::version::serial;
use candle_core::{DType, Device, Result, Shape, Tensor, TensorId};
use foldhash::HashMap;
use smallvec::{SmallVec, smallvec};
use std::any::Any;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::thread::ThreadId;

/// A value for each of a node's outputs. Most nodes have one output, which then needs no allocation.
pub type PerOutput<T> = SmallVec<[T; 1]>;

/// A variable, or one call of an op. It holds the nodes before it, and none after it.
pub struct Node {
    /// When it was made, counted in tensor ids. No two nodes of a graph share a time, and a node
    /// is newer than its inputs.
    pub time: usize,
    pub kind: Kind,
    /// An edge for each input that can have a gradient.
    pub inputs: Vec<Option<Edge>>,
    pub outputs: PerOutput<OutputType>,
    pub reach: Reach,
    /// What stands for this node in candle's graph. The bridge makes it when it first needs one.
    pub token: OnceLock<Arc<dyn Any + Send + Sync>>,
    /// The id of each output's tensor.
    ids: OnceLock<PerOutput<TensorId>>,
}

pub enum Kind {
    Variable(Tensor),
    Operation(Operation),
}

pub struct Operation {
    /// The rule holds the activations. It is `None` once they have been freed.
    pub rule: Mutex<Option<Arc<dyn Rule>>>,
    /// The storage keys of the tensors that the rule reads, by which a changed weight is noticed.
    pub reads: Vec<usize>,
    /// Whether the activations outlast a pass.
    pub is_retained: bool,
    /// Whether candle ran its forward pass.
    pub is_adopted: bool,
    /// Whether its result shares a variable's storage.
    pub views_variable: bool,
    /// The thread that ran it. For an op of candle's, that is a guess from its inputs.
    pub thread: ThreadId,
    /// Whether it multiplies a loss by a loss scale.
    pub is_loss_scale: bool,
    /// Its row in a profile.
    pub label: Option<Label>,
    /// The call of `no_grad` during which a rayon thread recorded it.
    pub no_grad: Option<NoGrad>,
}

impl Operation {
    pub fn rule(&self) -> MutexGuard<'_, Option<Arc<dyn Rule>>> {
        self.rule.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The shape, dtype and device of one of a node's results, which its gradient must have too.
pub struct OutputType {
    pub shape: Shape,
    pub dtype: DType,
    pub device: Device,
}

impl OutputType {
    pub fn like(tensor: &Tensor) -> Self {
        Self {
            shape: tensor.shape().clone(),
            dtype: tensor.dtype(),
            device: tensor.device().clone(),
        }
    }
}

/// The kinds of path that lead from a node to variables.
#[derive(Clone, Copy, Default)]
pub struct Reach {
    /// Some path passes through a loss scale.
    pub scaled: bool,
    /// Some path passes through none.
    pub unscaled: bool,
}

impl Reach {
    pub fn extend(&mut self, other: Self) {
        self.scaled |= other.scaled;
        self.unscaled |= other.unscaled;
    }
}

/// One output of a node.
#[derive(Clone)]
pub struct Edge {
    pub node: Arc<Node>,
    pub index: usize,
}

impl Edge {
    pub fn output(&self) -> &OutputType {
        &self.node.outputs[self.index]
    }

    /// The id of the output's tensor.
    pub fn id(&self) -> TensorId {
        self.node
            .ids
            .get()
            .expect("an edge is of a registered node")[self.index]
    }
}

/// The node and the output index of each tensor whose node is alive. A tensor has no room for them.
type Table = HashMap<TensorId, (Weak<Node>, usize)>;

fn table() -> MutexGuard<'static, Table> {
    static NODES: LazyLock<Mutex<Table>> = LazyLock::new(Mutex::default);
    NODES.lock().unwrap_or_else(PoisonError::into_inner)
}

fn look_up(table: &Table, id: TensorId) -> Option<Edge> {
    let (node, index) = table.get(&id)?;
    Some(Edge {
        node: node.upgrade()?,
        index: *index,
    })
}

/// The edge of a tensor that is part of a graph already.
pub fn registered(id: TensorId) -> Option<Edge> {
    look_up(&table(), id)
}

impl Node {
    pub fn variable(tensor: &Tensor) -> Arc<Self> {
        Arc::new(Self {
            time: serial(tensor.id()),
            kind: Kind::Variable(tensor.clone()),
            inputs: Vec::new(),
            outputs: smallvec![OutputType::like(tensor)],
            reach: Reach {
                scaled: false,
                unscaled: true,
            },
            token: OnceLock::new(),
            ids: OnceLock::new(),
        })
    }

    pub fn operation(
        time: usize,
        operation: Operation,
        inputs: Vec<Option<Edge>>,
        outputs: PerOutput<OutputType>,
    ) -> Arc<Self> {
        let mut reach = Reach::default();
        if operation.is_loss_scale {
            reach.scaled = true;
        } else {
            for input in inputs.iter().flatten() {
                reach.extend(input.node.reach);
            }
        }
        Arc::new(Self {
            time,
            kind: Kind::Operation(operation),
            inputs,
            outputs,
            reach,
            token: OnceLock::new(),
            ids: OnceLock::new(),
        })
    }

    /// Makes the node findable by the ids of its outputs. If another thread has adopted the same
    /// tensor meanwhile, that thread's node is returned in its place.
    pub fn register(self: Arc<Self>, ids: PerOutput<TensorId>) -> Arc<Self> {
        let mut table = table();
        if let Some(known) = ids.first().and_then(|&id| look_up(&table, id)) {
            // Dropping this node may take the lock again.
            drop(table);
            return known.node;
        }
        for (index, &id) in self.ids.get_or_init(|| ids).iter().enumerate() {
            table.insert(id, (Arc::downgrade(&self), index));
        }
        self
    }

    pub fn as_variable(&self) -> Option<&Tensor> {
        match &self.kind {
            Kind::Variable(tensor) => Some(tensor),
            Kind::Operation(_) => None,
        }
    }

    pub fn as_operation(&self) -> Option<&Operation> {
        match &self.kind {
            Kind::Variable(_) => None,
            Kind::Operation(operation) => Some(operation),
        }
    }

    /// Refuses a node that was recorded within a `no_grad` closure that has ended.
    pub fn check_not_leaked(&self) -> Result<()> {
        match self
            .as_operation()
            .and_then(|operation| operation.no_grad.as_ref())
        {
            Some(call) => call.check_running(),
            None => Ok(()),
        }
    }

    /// Whether it is a variable, or only a view of one.
    pub fn is_variable_or_view(&self) -> bool {
        self.as_operation()
            .is_none_or(|operation| operation.views_variable)
    }

    /// Whether it is an op of a closure that began at the time `started`. An older view of a
    /// variable counts too, since a model may keep a view, such as a transpose, in a weight's place.
    pub fn belongs_to_closure(&self, started: usize) -> bool {
        self.as_operation()
            .is_some_and(|operation| self.time > started || operation.views_variable)
    }

    /// The nodes that made its inputs.
    pub fn producers(&self) -> impl Iterator<Item = &Arc<Self>> {
        self.inputs.iter().flatten().map(|edge| &edge.node)
    }

    /// Drops the rule and hands over the inputs. The rule goes first since it may hold tensors that
    /// hold the inputs' nodes, which would otherwise be dropped by recursion.
    fn dismantle(&mut self) -> Vec<Option<Edge>> {
        if let Some(operation) = self.as_operation() {
            let rule = operation.rule().take();
            drop(rule);
        }
        std::mem::take(&mut self.inputs)
    }
}

impl Drop for Node {
    /// Frees the nodes before this one in a loop, since a graph may be deeper than the stack.
    fn drop(&mut self) {
        if let Some(ids) = self.ids.get() {
            let mut table = table();
            for id in ids {
                // Another thread may have registered a new node for the same tensor already.
                if table
                    .get(id)
                    .is_some_and(|(node, _)| node.strong_count() == 0)
                {
                    table.remove(id);
                }
            }
        }
        let mut edges = self.dismantle();
        while let Some(edge) = edges.pop() {
            if let Some(mut node) = edge.and_then(|edge| Arc::into_inner(edge.node)) {
                edges.append(&mut node.dismantle());
            }
        }
    }
}
