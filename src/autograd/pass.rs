//! A backward pass that this crate starts. Variables' gradients bypass candle's zero-fill and add,
//! and can go straight into f32 sums.

use super::mailbox::accumulate;
use super::nodes::attach;
use super::sums::Sums;
use super::tokens::inlet_of;
use crate::kernels::{Output, device};
use candle_core::backprop::GradStore;
use candle_core::{DType, Result, Tensor, TensorId, bail};
use std::cell::RefCell;
use std::collections::{HashMap, HashSet};

#[derive(Default)]
struct State {
    /// A thread that waits inside rayon may run another model's backward, which must keep its gradients.
    nodes: HashSet<TensorId>,
    /// Whether the fused op that has just started is one of those.
    inside: bool,
    captured: HashMap<TensorId, Option<Tensor>>,
    summed: HashMap<TensorId, Tensor>,
    sums: Sums,
    watched: HashSet<TensorId>,
    watcher: Option<Watcher>,
}

/// Takes a variable as soon as its fused consumers are done, with their gradient and its sum so far.
pub type Watcher = Box<dyn FnMut(&Tensor, [Option<Tensor>; 2]) -> Result<()>>;

thread_local! {
    static STATE: RefCell<Option<State>> = const { RefCell::new(None) };
}

/// Puts the enclosing pass back, also after an error or a panic.
struct Restore(Option<State>);

impl Drop for Restore {
    fn drop(&mut self) {
        STATE.set(self.0.take());
    }
}

pub struct Pass {
    root: Option<Tensor>,
    state: State,
    /// In the order in which the pass reaches them.
    variables: Vec<Tensor>,
}

impl Pass {
    /// From outputs on one device, each with a gradient like it.
    pub fn new(seeds: &[(&Tensor, &Tensor)]) -> Result<Self> {
        let mut pass = Self { root: None, state: State::default(), variables: Vec::new() };
        let Some((output, _)) = seeds.iter().find(|(output, _)| output.track_op()) else { return Ok(pass) };
        let outputs: Vec<_> = seeds.iter().map(|(output, _)| Some(*output)).collect();
        let grads: Vec<_> = seeds.iter().map(|(_, grad)| Some(grad.detach())).collect();
        // Only the root's place in the graph matters; nothing reads its value.
        let [root] = attach(&outputs, [Output::unread_scalar(output.device())?], |_| {
            move |_: &[Option<Tensor>], _: &[bool]| Ok(grads.clone())
        })?;
        let nodes = root.sorted_nodes();
        pass.state.nodes = nodes.iter().map(|node| node.id()).collect();
        pass.variables = nodes.into_iter().filter(|node| node.is_variable()).cloned().collect();
        Ok(Self { root: Some(root), ..pass })
    }

    /// From a loss whose gradient is `weight`.
    pub fn of_loss(loss: &Tensor, weight: f64) -> Result<Self> {
        let loss = scalar_loss(loss)?;
        Self::new(&[(&loss, &Tensor::full(weight as f32, loss.shape(), loss.device())?)])
    }

    /// From outputs that were computed a second time, with the gradients of the first ones.
    pub fn of_repeated(outputs: &[Tensor], grads: &[Option<Tensor>], what: &str) -> Result<Self> {
        let seeds = Vec::from_iter(
            outputs.iter().zip(grads).filter_map(|(output, grad)| Some((output, grad.as_ref()?))),
        );
        if outputs.len() != grads.len() || seeds.iter().any(|(output, grad)| output.shape() != grad.shape()) {
            bail!("{what} gave other outputs the second time; it must depend on its inputs only");
        }
        Self::new(&seeds)
    }

    /// The variables that fused ops take, in the order in which the pass is done with them.
    pub fn fused_variables(&self) -> Vec<TensorId> {
        let is_fused = |id: &TensorId| inlet_of(*id).is_some_and(|token| self.state.nodes.contains(&token));
        self.variables.iter().map(Tensor::id).filter(is_fused).collect()
    }

    /// What `watcher` is given is left out of the results. Stock ops' gradients come only at the end, and are not.
    pub fn watch(mut self, variables: HashSet<TensorId>, watcher: Watcher) -> Self {
        (self.state.watched, self.state.watcher) = (variables, Some(watcher));
        self
    }

    pub fn run(self) -> Result<GradStore> {
        self.run_into(&mut Sums::default(), |_| false)
    }

    /// Adds the gradients of the variables that are `summed` to `sums`, and returns the others.
    /// After an error `sums` is empty, since it would hold a part of the pass.
    pub fn run_into(mut self, sums: &mut Sums, summed: impl Fn(&Tensor) -> bool) -> Result<GradStore> {
        let Some(root) = &self.root else { return Ok(GradStore::default()) };
        self.state.summed =
            self.variables.iter().filter(|var| summed(var)).map(|var| (var.id(), var.clone())).collect();
        self.state.sums = std::mem::take(sums);
        let _restore = Restore(STATE.replace(Some(self.state)));
        let mut stock = root.backward()?;
        let mut state = STATE.take().unwrap_or_default();

        // A new store, since candle's also holds gradients of constants, and through them parts of the graph.
        let (mut grads, mut rest) = (GradStore::default(), Vec::new());
        for variable in self.variables {
            let mut sum = state.captured.remove(&variable.id()).flatten();
            stock.remove(&variable).map(|grad| accumulate(&mut sum, grad.detach())).transpose()?;
            match sum {
                Some(grad) if state.summed.contains_key(&variable.id()) => rest.push((variable, grad)),
                Some(grad) => drop(grads.insert(&variable, grad)),
                None => {}
            }
        }
        state.sums.add(rest, 1.0)?;
        *sums = state.sums;
        Ok(grads)
    }
}

/// Notes that the fused op with this token is about to run.
pub fn enter(token: &Tensor) {
    STATE.with_borrow_mut(|state| {
        state.as_mut().map(|state| state.inside = state.nodes.contains(&token.id()))
    });
}

/// The loss in f32, if it is one float.
pub fn scalar_loss(loss: &Tensor) -> Result<Tensor> {
    if loss.elem_count() != 1 || !loss.dtype().is_float() {
        bail!("the loss is {} of shape {:?}; it must be one float", loss.dtype().as_str(), loss.dims());
    }
    crate::kernels::check_device(loss.device())?;
    loss.to_dtype(DType::F32)
}

/// Keeps the gradient that `node` has for `variable` if such a pass is running; else hands it back.
pub fn offer(node: &Tensor, variable: &Tensor, grad: Option<Tensor>) -> Result<Option<Tensor>> {
    let taken = STATE.with_borrow_mut(|state| {
        // All live graphs of a variable share that node, so the op before it tells whose pass this is.
        let state = state.as_mut().filter(|state| state.inside && state.nodes.contains(&node.id()))?;
        let watcher = state.watcher.take_if(|_| state.watched.remove(&variable.id()));
        Some((
            state.captured.remove(&variable.id()).flatten(),
            watcher.map(|watcher| (watcher, state.sums.remove(variable))),
        ))
    });
    let Some((mut sum, mut watch)) = taken else { return Ok(grad) };
    // With the state released, since these may wait inside rayon.
    grad.map_or(Ok(()), |grad| accumulate(&mut sum, grad))?;
    if let Some((watcher, total)) = &mut watch {
        watcher(variable, [sum.take(), total.take()])?;
    }
    STATE.with_borrow_mut(|state| {
        let Some(state) = state else { return };
        state.captured.insert(variable.id(), sum);
        state.watcher = state.watcher.take().or(watch.map(|(watcher, _)| watcher));
    });
    Ok(None)
}

/// An f32 sum to which an op adds a variable's gradient itself, in place of returning it.
pub struct Sink {
    pub total: Tensor,
    /// Whether the sum has no value yet, so that the op must overwrite all of it.
    pub fresh: bool,
}

/// The sink of the variable with this id, if its gradients are being summed. An op asks before it does any work.
pub fn sink(variable: TensorId) -> Result<Option<Sink>> {
    STATE.with_borrow_mut(|state| {
        let Some(state) = state.as_mut().filter(|state| state.inside) else { return Ok(None) };
        let Some(variable) = state.summed.get(&variable) else { return Ok(None) };
        if let Some(total) = state.sums.get(variable) {
            return Ok(Some(Sink { total: total.clone(), fresh: false }));
        }
        let total = device::empty(variable.shape(), DType::F32, variable.device())?;
        state.sums.insert(variable.clone(), total.clone());
        Ok(Some(Sink { total, fresh: true }))
    })
}
