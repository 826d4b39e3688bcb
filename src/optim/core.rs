//! The state that all optimizers share. Each public optimizer is a `Core` with its own `Rule`.

use super::device_state::{DeviceState, Grads};
use super::identity;
use super::missing::MissingGrads;
use super::rule::Rule;
use super::slot::Slot;
use super::{LrSchedule, ParamState, StepReport};
use crate::device::check;
use crate::kernels::optim::step::{MAX_SQUARABLE, decision};
use crate::multi_tensor::l2norm;
use crate::param::{Coordinator, MixedVarMap, Parameter};
use crate::state::access::Storages;
use crate::state::version;
use crate::state::version::StepWrites;
use crate::state::{History, Lineage};
use candle_core::backprop::GradStore;
use candle_core::{Device, Result, Tensor, Var, bail};
use std::sync::Arc;

/// Seals `FusedOptimizer`, since this trait cannot be named outside the crate.
pub trait HasCore {
    fn core(&self) -> &Core;
    fn core_mut(&mut self) -> &mut Core;

    fn set_lr(&mut self, lr: f64) {
        self.core_mut().lr = lr;
    }
}

/// Where an optimizer's parameters came from.
pub enum Source {
    /// `for_vars`. The map saves the masters.
    MixedVarMap {
        map: MixedVarMap,
        /// The number of parameters that the map had when the optimizer was made.
        len: usize,
    },
    /// `for_var_map`.
    VarMap {
        /// The map's buffers, which are known to be such only for as long as they are kept here.
        _buffers: Vec<Arc<Parameter>>,
    },
    /// `Optimizer::new`. The parameters have numbers for keys.
    Variables,
}

pub struct Core {
    pub(super) lr: f64,
    pub(super) rule: Box<dyn Rule>,
    pub(super) clip_norm: Option<f64>,
    pub(super) schedule: Option<LrSchedule>,
    pub(super) keep_settings: bool,
    pub(super) keep_frozen: bool,
    /// The parameters and their state, by device.
    pub(super) states: Vec<DeviceState>,
    /// The storages of all weights, which a step claims.
    pub(crate) storages: Storages,
    pub(super) missing: MissingGrads,
    /// The error of a call that candle's signature gave no way to return. Steps return it instead.
    pub(super) refusal: Option<String>,
    pub(super) source: Source,
    /// For each group, whether it matches no name here. In a pipeline it may match on another rank.
    pub(super) unmatched_groups: Vec<bool>,
    /// The norm that the latest step found and whether it was skipped, on the device.
    pub(super) last_decision: Option<Tensor>,
    pub(super) last_writes: Arc<StepWrites>,
    pub(super) history: History,
    pub(super) lineage: Lineage,
}

impl Core {
    pub(crate) fn devices(&self) -> impl Iterator<Item = &Device> {
        self.states.iter().map(DeviceState::device)
    }

    pub(super) fn slots(&self) -> impl Iterator<Item = &Slot> {
        self.states.iter().flat_map(|state| &state.slots)
    }

    pub(crate) fn weights(&self) -> impl Iterator<Item = &Arc<Parameter>> {
        self.slots().map(|slot| &slot.parameter)
    }

    pub(super) fn trainable_weights(&self) -> impl Iterator<Item = &Arc<Parameter>> {
        self.weights().filter(|weight| weight.is_trainable())
    }

    pub(super) fn coordinator(&self) -> Option<&Arc<dyn Coordinator>> {
        self.weights().find_map(|weight| weight.coordinator())
    }

    pub(super) fn is_from_mixed_map(&self) -> bool {
        matches!(self.source, Source::MixedVarMap { .. })
    }

    /// Waits for the device, and names the parameters whose gradients are not finite or are too
    /// large to square.
    pub(crate) fn not_finite(&self, store: &GradStore) -> Result<Vec<String>> {
        let mut names = Vec::new();
        let mut grads = Vec::new();
        for weight in self.trainable_weights() {
            if let Some(grad) = store.get(&weight.var) {
                names.push(&weight.name);
                grads.push(grad);
            }
        }
        let norms = l2norm(grads)?.per_tensor()?.to_vec1::<f32>()?;
        let mut at_fault = Vec::new();
        for (name, norm) in names.into_iter().zip(norms) {
            if norm.is_nan() || norm > MAX_SQUARABLE {
                at_fault.push(name.clone());
            }
        }
        Ok(at_fault)
    }

    /// Waits for the device, and reads how many steps the schedule has counted.
    pub(super) fn scheduled_steps(&self) -> Result<u64> {
        match self.schedule_count() {
            Some(count) => Ok(count.to_vec1::<f64>()?[0] as u64),
            None => Ok(0),
        }
    }

    /// The steps that the schedule has counted, as one f64 on a device.
    pub(crate) fn schedule_count(&self) -> Option<&Tensor> {
        self.states.first().map(|state| &state.scheduled_steps)
    }

    /// The learning rate of the step that follows so many counted steps.
    pub(crate) fn learning_rate_after(&self, scheduled_steps: u64) -> f64 {
        match &self.schedule {
            Some(schedule) => self.lr * schedule.factor(scheduled_steps.saturating_add(1)),
            None => self.lr,
        }
    }

    /// The norm that the latest step found, as one f64 on a device.
    pub(crate) fn last_grad_norm(&self) -> Result<Option<Tensor>> {
        let norm_of = |last: &Tensor| last.narrow(0, decision::NORM, 1);
        self.last_decision.as_ref().map(norm_of).transpose()
    }

    /// Does the host's part of a step, which a replay of a captured step leaves out. Returns for
    /// each parameter whether it is frozen.
    pub(crate) fn get_ready(&mut self) -> Result<Vec<bool>> {
        self.begin_step()?;
        Ok(self.weights().map(|weight| weight.is_frozen()).collect())
    }

    /// The tensors that a step uses and that the optimizer keeps alive.
    pub(crate) fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.slots().flat_map(|slot| {
            std::iter::once(&slot.weight)
                .chain(&slot.master)
                .chain(&slot.moments)
        })
    }

    /// Records a replay of a captured step, which may have updated any trainable weight.
    pub(crate) fn mark_written(&self) {
        let now = version::now();
        for weight in self.trainable_weights() {
            weight.version.mark_written(now);
        }
    }

    /// Makes all of this optimizer's checks that can refuse a step. Returns the gradients of each
    /// device.
    pub(super) fn accept(&mut self, store: &GradStore) -> Result<Vec<Grads>> {
        self.begin_step()?;
        let mut missing = Vec::new();
        let mut by_device = Vec::new();
        for state in &self.states {
            by_device.push(state.collect_grads(store, &mut missing)?);
        }
        self.missing.report(&missing)?;
        for (state, grads) in self.states.iter_mut().zip(&by_device) {
            state.allocate_for(grads, &*self.rule)?;
        }
        Ok(by_device)
    }

    /// Makes the checks that need no gradients, and sends the learning rate to the devices.
    fn begin_step(&mut self) -> Result<()> {
        if let Some(refusal) = &self.refusal {
            bail!("{refusal}");
        }
        check::non_negative("the learning rate", self.lr)?;
        if let Source::MixedVarMap { map, len } = &self.source
            && map.len() != *len
        {
            bail!(
                "{} parameters were added to the MixedVarMap after this optimizer was made, and \
                 would not be trained; make it after the whole model, or from a `subset`",
                map.len() - len
            );
        }
        if self.slots().any(|slot| slot.unverified_checksum.is_some()) {
            identity::verify(&self.slots().collect::<Vec<_>>())?;
            for slot in self.states.iter_mut().flat_map(|state| &mut state.slots) {
                slot.unverified_checksum = None;
            }
        }
        for state in &mut self.states {
            state.send_lr(self.lr)?;
        }
        Ok(())
    }

    pub(super) fn last_step(&self) -> Result<Option<StepReport>> {
        let Some(last_decision) = &self.last_decision else {
            return Ok(None);
        };
        let fields = last_decision.to_vec1::<f64>()?;
        let skipped = fields[decision::SKIP] != 0.0;
        // The host now knows that the step wrote nothing, so graphs from before it are still valid.
        if skipped {
            self.last_writes.undo();
        }
        Ok(Some(StepReport {
            grad_norm: fields[decision::NORM],
            skipped,
        }))
    }

    pub(super) fn param_state(&self, var: &Var) -> Result<ParamState> {
        for state in &self.states {
            if let Some(found) = state.param_state(var, &*self.rule)? {
                return Ok(found);
            }
        }
        bail!(
            "param_state: the variable of shape {:?} is not one of this optimizer's",
            var.dims()
        )
    }
}

impl std::fmt::Debug for Core {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let count = self.slots().count();
        write!(f, "{:?}, lr {}, {count} parameters", self.rule, self.lr)
    }
}
