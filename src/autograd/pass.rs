//! A backward pass that this crate starts. candle takes no part in it, and variables' gradients
//! can go straight into f32 sums.

use super::engine::{Edge, Sink, Walk, edge_of, rounded};
use super::scales::{Scales, is_marker};
use super::sums::Sums;
use crate::kernels::runtime::device;
use crate::kernels::{Output, storage_key};
use candle_core::backprop::GradStore;
use candle_core::{DType, Result, Tensor, TensorId, bail};
use std::cell::RefCell;
use std::collections::{HashMap, HashSet};

/// Takes a variable as soon as its consumers are done, with their gradient and its sum so far.
pub type Watcher = Box<dyn FnMut(&Tensor, [Option<Tensor>; 2]) -> Result<()>>;

pub struct Pass {
    walk: Walk,
    watched: HashSet<TensorId>,
    watcher: Watcher,
}

impl Pass {
    fn of(mut walk: Walk, outputs: &[Option<Edge>], grads: &[Option<Tensor>]) -> Result<Self> {
        for pair in outputs.iter().zip(grads) {
            if let (Some(edge), Some(grad)) = pair {
                walk.seed(edge, grad.detach())?;
            }
        }
        Ok(Self {
            walk,
            watched: HashSet::new(),
            watcher: Box::new(|_, _| Ok(())),
        })
    }

    /// Starts a pass from an output, with a gradient like it.
    pub fn new(output: &Tensor, grad: &Tensor) -> Result<Self> {
        Self::of(Walk::new(), &[edge_of(output)?], &[Some(grad.clone())])
    }

    /// Starts a pass from a loss whose gradient is `weight`.
    pub fn of_loss(loss: &Tensor, weight: f64) -> Result<Self> {
        let loss = scalar_loss(loss)?;
        Self::new(
            &loss,
            &Tensor::full(weight as f32, loss.shape(), loss.device())?,
        )
    }

    /// Starts a pass from outputs that may have been computed a second time, with the gradients of
    /// the first ones. `what` names the work in an error.
    pub fn of_repeated(outputs: &[Tensor], grads: &[Option<Tensor>], what: &str) -> Result<Self> {
        Self::of(Walk::new(), &repeated_edges(outputs, grads, what)?, grads)
    }

    /// Starts a pass over the ops of a closure that began at the time `started`. The gradients of
    /// the older results that the closure has used go no further, and are among the pass's results.
    pub fn within(
        started: usize,
        outputs: &[Option<Edge>],
        grads: &[Option<Tensor>],
    ) -> Result<Self> {
        Self::of(Walk::within(started), outputs, grads)
    }

    /// The variables that will get a gradient, in the order in which the pass is done with them.
    pub fn variables_in_order(&self) -> Vec<TensorId> {
        let variables = self.walk.variables();
        variables
            .iter()
            .filter(|variable| !is_marker(variable))
            .map(Tensor::id)
            .collect()
    }

    /// Gives these variables' gradients to `watcher`, and leaves them out of the results.
    pub fn watch(mut self, variables: HashSet<TensorId>, watcher: Watcher) -> Self {
        self.watched = variables;
        self.watcher = watcher;
        self
    }

    pub fn run(self) -> Result<GradStore> {
        self.run_into(&mut Sums::default(), |_| false)
    }

    /// Adds the gradients of the variables that are `summed` to `sums`, and returns the others.
    /// After an error in backward `sums` is empty, since it would hold a part of the pass.
    pub fn run_into(self, sums: &mut Sums, summed: impl Fn(&Tensor) -> bool) -> Result<GradStore> {
        let Self {
            mut walk,
            mut watched,
            mut watcher,
        } = self;
        let mut variables = walk.variables();
        let scales = Scales::of_graph(&variables);
        variables.retain(|variable| !is_marker(variable));
        let to_sum = variables.iter().filter(|variable| summed(variable));
        let to_sum: HashMap<_, _> = to_sum.map(|variable| (variable.id(), variable)).collect();
        if !to_sum.is_empty() {
            sums.admit(&scales, to_sum.keys().copied())?;
        }

        let running_sums = RefCell::new(std::mem::take(sums));
        let sinks = |id: TensorId| match to_sum.get(&id) {
            Some(variable) => sink_of(variable, &mut running_sums.borrow_mut()).map(Some),
            None => Ok(None),
        };
        let mut on_done = |walk: &mut Walk, variable: &Tensor| {
            if !watched.remove(&variable.id()) {
                return Ok(());
            }
            let earlier_sum = running_sums.borrow_mut().remove(variable);
            watcher(variable, [walk.take_variable(variable)?, earlier_sum])
        };
        walk.run_all(&sinks, &mut on_done)?;

        let mut grads = GradStore::default();
        let mut terms = Vec::new();
        let mut storages = HashSet::new();
        for variable in &variables {
            // A variable that is itself the loss has had no consumer to finish it.
            on_done(&mut walk, variable)?;
            let Some(grad) = walk.take_variable(variable)? else {
                continue;
            };
            if to_sum.contains_key(&variable.id()) {
                terms.push((variable.clone(), grad));
            } else {
                let mut grad = rounded(grad, variable.dtype())?;
                // Both operands of a sum get one tensor, and a caller may change a gradient in place.
                if !storages.insert(storage_key(&grad)) {
                    grad = Output::copy(&grad)?.into_tensor();
                }
                grads.insert(variable, grad);
            }
        }
        for (id, grad) in walk.into_remaining()? {
            if !is_marker(&grad) {
                grads.insert_id(id, grad);
            }
        }
        let mut finished_sums = running_sums.into_inner();
        finished_sums.add(terms, 1.0)?;
        *sums = finished_sums;
        scales.mark(&mut grads);
        Ok(grads)
    }
}

/// A variable's sum, which is made without a value if this is its first gradient.
fn sink_of(variable: &Tensor, sums: &mut Sums) -> Result<Sink> {
    if let Some(total) = sums.get(variable) {
        return Ok(Sink {
            total: total.clone(),
            fresh: false,
        });
    }
    let total = device::empty(variable.shape(), DType::F32, variable.device())?;
    sums.insert(variable.clone(), total.clone());
    Ok(Sink { total, fresh: true })
}

/// The edges of outputs that have been computed a second time, if they fit the first ones' gradients.
pub fn repeated_edges(
    outputs: &[Tensor],
    grads: &[Option<Tensor>],
    what: &str,
) -> Result<Vec<Option<Edge>>> {
    let fits = |(output, grad): (&Tensor, &Option<Tensor>)| {
        grad.as_ref()
            .is_none_or(|grad| grad.shape() == output.shape() && grad.dtype() == output.dtype())
    };
    if outputs.len() != grads.len() || !outputs.iter().zip(grads).all(fits) {
        bail!("{what} gave other outputs the second time; it must depend on its inputs only");
    }
    outputs.iter().map(edge_of).collect()
}

/// The loss in f32, if it is one float.
pub fn scalar_loss(loss: &Tensor) -> Result<Tensor> {
    if loss.elem_count() != 1 || !loss.dtype().is_float() {
        bail!(
            "the loss is {} of shape {:?}; it must be one float",
            loss.dtype().as_str(),
            loss.dims()
        );
    }
    crate::kernels::check_device(loss.device())?;
    loss.to_dtype(DType::F32)
}

#[test]
fn the_variables_of_one_op_come_oldest_first() -> Result<()> {
    let mut variables = Vec::new();
    for _ in 0..32 {
        let variable = candle_core::Var::new(&[1f32], &candle_core::Device::Cpu)?;
        variables.push(variable.into_inner());
    }
    let last_used = variables[0].clone();
    let joined = Tensor::cat(&variables[1..], 0)?;
    let loss = joined.broadcast_mul(&last_used)?.sum_all()?;

    let order = Pass::of_loss(&loss, 1.0)?.variables_in_order();
    assert_eq!(order, Vec::from_iter(variables.iter().map(Tensor::id)));
    Ok(())
}
