//! A backward pass that this crate starts. Variables' gradients bypass candle's zero-fill and add,
//! and can go straight into f32 sums.

use super::mailbox::accumulate;
use super::nodes::attach;
use super::sums::Sums;
use crate::kernels::{Output, device};
use candle_core::backprop::GradStore;
use candle_core::{DType, Result, Tensor, TensorId};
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
}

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
        if loss.elem_count() != 1 || !loss.dtype().is_float() {
            candle_core::bail!(
                "the loss is {} of shape {:?}; it must be one float",
                loss.dtype().as_str(),
                loss.dims()
            );
        }
        crate::kernels::check_device(loss.device())?;
        let loss = loss.to_dtype(DType::F32)?;
        Self::new(&[(&loss, &Tensor::full(weight as f32, loss.shape(), loss.device())?)])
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

/// Keeps the gradient that `node` has for `variable` if such a pass is running; else hands it back.
pub fn offer(node: &Tensor, variable: &Tensor, grad: Tensor) -> Result<Option<Tensor>> {
    let earlier = STATE.with_borrow_mut(|state| {
        let state = state.as_mut().filter(|state| state.nodes.contains(&node.id()))?;
        Some(state.captured.remove(&variable.id()).flatten())
    });
    let Some(mut sum) = earlier else { return Ok(Some(grad)) };
    // With the state released, since the sum may wait inside rayon.
    accumulate(&mut sum, grad)?;
    STATE.with_borrow_mut(|state| state.as_mut().map(|state| state.captured.insert(variable.id(), sum)));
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
