//! Finds the buffers that a part of a model updates, so that running it a second time can leave them as they were.

use super::{Parameter, Role};
use crate::kernels::device::{copy_of, overwrite, same_queue};
use candle_core::{Result, Tensor, TensorId};
use std::collections::HashSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

/// The buffers of one model. Each of its parameters has a clone.
#[derive(Clone, Default)]
pub struct Buffers(Arc<Mutex<Members>>);

#[derive(Default)]
struct Members {
    buffers: Vec<Weak<Parameter>>,
    weights: Vec<Weak<Parameter>>,
}

impl Buffers {
    fn lock(&self) -> MutexGuard<'_, Members> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn add(&self, parameter: &Arc<Parameter>) {
        let mut members = self.lock();
        let list = if parameter.role == Role::Buffer { &mut members.buffers } else { &mut members.weights };
        list.push(Arc::downgrade(parameter));
    }

    /// The buffers that work which uses `variables` may update. A graph does not show them, so they are found by
    /// their modules: all of the model's, but for those of modules whose weights the work does not use.
    pub fn near(variables: &[Tensor]) -> Vec<Tensor> {
        Self::of_models(variables, &variables.iter().map(Tensor::id).collect())
    }

    /// [`near`](Self::near) for work that uses none of the weights, in the models that have `variables`.
    pub fn unclaimed(variables: &[Tensor]) -> Vec<Tensor> {
        Self::of_models(variables, &HashSet::new())
    }

    fn of_models(variables: &[Tensor], used: &HashSet<TensorId>) -> Vec<Tensor> {
        let (mut models, mut found) = (HashSet::new(), Vec::new());
        for parameter in variables.iter().filter_map(|variable| Parameter::registered_for(variable.id())) {
            let members = parameter.buffers.lock();
            if members.buffers.is_empty() || !models.insert(Arc::as_ptr(&parameter.buffers.0)) {
                continue;
            }
            let weights: Vec<_> = members.weights.iter().filter_map(Weak::upgrade).collect();
            let modules = |in_use: bool| -> HashSet<&str> {
                let trainable = weights.iter().filter(|weight| !weight.is_detached());
                let chosen = trainable.filter(|weight| used.contains(&weight.var.id()) == in_use);
                chosen.map(|weight| module_of(&weight.name)).collect()
            };
            let (in_use, elsewhere) = (modules(true), modules(false));
            for buffer in members.buffers.iter().filter_map(Weak::upgrade) {
                let module = module_of(&buffer.name);
                let is_near = in_use.contains(module) || !elsewhere.contains(module);
                if is_near && same_queue(buffer.var.device(), parameter.var.device()) {
                    found.push(buffer.var.detach());
                }
            }
        }
        found
    }
}

fn module_of(name: &str) -> &str {
    name.rsplit_once('.').map_or("", |(module, _)| module)
}

/// Buffers, each with a copy of its value.
pub struct Snapshot(Vec<(Tensor, Tensor)>);

impl Snapshot {
    pub fn of(buffers: &[Tensor]) -> Result<Self> {
        let with_copy = |buffer: &Tensor| Ok((buffer.clone(), copy_of(buffer, buffer.device())?));
        buffers.iter().map(with_copy).collect::<Result<_>>().map(Self)
    }

    pub fn restore(self) -> Result<()> {
        self.0.iter().try_for_each(|(buffer, value)| overwrite(buffer, value))
    }
}
