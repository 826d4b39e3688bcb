//! An exponential moving average of an optimizer's weights.

use super::FusedOptimizer;
use super::core::{Core, Source};
use super::slot::Slot;
use crate::device::check;
use crate::kernels::Workspace;
use crate::kernels::layout::copies::copy_to;
use crate::kernels::optim::ema::{self, Averaging};
use crate::kernels::runtime::device::zeros_like;
use crate::param::parts::Part;
use crate::param::{Coordinator, Parameter, Partition};
use crate::state::{Restorer, Saver, Shard};
use candle_core::{Result, Tensor, bail};
use std::sync::Arc;

/// An exponential moving average (EMA) of the weights that an optimizer trains.
///
/// It is kept in f32 and follows the masters, so it moves even where a half-precision weight does
/// not. If the optimizer's state is sharded over ranks, so is the average. It is a part for
/// [checkpoints](crate::checkpoint). Buffers, such as a BatchNorm's statistics, are not averaged.
///
/// ```
/// use candle_apex::amp::{MixedVarMap, Precision};
/// use candle_apex::optim::{AdamConfig, Ema, FusedAdam};
/// use candle_apex::{linear, loss::mse};
/// use candle_core::{DType, Device, Module, Tensor};
/// use candle_nn::Optimizer;
///
/// let vars = MixedVarMap::new(Precision::F32);
/// let model = linear(2, 2, vars.var_builder(&Device::Cpu))?;
/// let mut optimizer = FusedAdam::for_vars(&vars, AdamConfig::new(1e-2))?;
/// let mut ema = Ema::new(&optimizer, 0.999)?;
/// let xs = Tensor::ones((4, 2), DType::F32, &Device::Cpu)?;
/// optimizer.backward_step(&mse(&model.forward(&xs)?, &xs)?)?;
/// ema.update(&optimizer)?;
/// let smooth = ema.with_weights(|| Ok(model.forward(&xs)?.detach()))?;
/// # Ok::<(), candle_core::Error>(())
/// ```
pub struct Ema {
    decay: f64,
    warms_up: bool,
    /// An entry for each slot of the optimizer, in its order.
    entries: Vec<Entry>,
    /// One for each of the optimizer's devices.
    workspaces: Vec<Workspace>,
    coordinator: Option<Arc<dyn Coordinator>>,
}

struct Entry {
    parameter: Arc<Parameter>,
    key: Arc<str>,
    partition: Arc<Partition>,
    /// The part of the full tensor that `average` covers.
    shard: Shard,
    /// `None` for a weight that has always been frozen, or that other ranks update.
    average: Option<Tensor>,
}

impl Ema {
    /// An average that starts at the present weights. Each update keeps the share `decay` of it.
    pub fn new(optimizer: &dyn FusedOptimizer, decay: f64) -> Result<Self> {
        let is_valid = (0.0..1.0).contains(&decay);
        check::number("the EMA's decay", decay, "at least 0 and below 1", is_valid)?;
        let core = optimizer.core();
        if matches!(core.source, Source::Variables) {
            bail!(
                "Ema::new: the optimizer's variables have no names, which a saved average needs; \
                 make it with `for_vars` or `for_var_map`"
            );
        }
        let entry = |slot: &Slot| Entry {
            parameter: slot.parameter.clone(),
            key: slot.key.clone(),
            partition: slot.partition.clone(),
            shard: slot.shard(),
            average: None,
        };
        let mut ema = Self {
            decay,
            warms_up: true,
            entries: core.slots().map(entry).collect(),
            workspaces: core.devices().map(|_| Workspace::default()).collect(),
            coordinator: core.coordinator().cloned(),
        };
        ema.start_averages()?;
        Ok(ema)
    }

    /// Sets whether the decay after `n` steps is at most `n / (n + 9)`, as it is by default. Without
    /// that, the first weights are most of the average for about `1 / (1 − decay)` steps.
    #[must_use]
    pub fn warm_up(self, warms_up: bool) -> Self {
        Self { warms_up, ..self }
    }

    /// Moves the average towards the weights, in one launch for each device. Call it after each step
    /// of the optimizer. If that step was skipped, nothing changes; the host does not wait to learn it.
    pub fn update(&mut self, optimizer: &dyn FusedOptimizer) -> Result<()> {
        let core = optimizer.core();
        self.check_follows(core)?;
        self.start_averages()?;
        let _claim = core.storages.read();
        let mut entries = self.entries.iter();
        for (state, workspace) in core.states.iter().zip(&mut self.workspaces) {
            let mut rows = Vec::with_capacity(state.slots.len());
            for (slot, entry) in state.slots.iter().zip(&mut entries) {
                rows.push([
                    entry.average.as_ref(),
                    Some(&slot.weight),
                    slot.master.as_ref(),
                ]);
            }
            let on_device = |decision| copy_to(decision, state.device());
            let decision = core.last_decision.as_ref().map(on_device).transpose()?;
            let call = Averaging {
                rows: &rows,
                decision: decision.as_ref(),
                steps: &state.steps,
                decay: self.decay,
                warms_up: self.warms_up,
            };
            ema::update(&call, workspace)?;
        }
        Ok(())
    }

    /// Runs `work`, such as an evaluation or an export, while the model has the averaged weights.
    /// Then the weights are exactly as before, also if `work` fails. All ranks must call it.
    pub fn with_weights<R>(&self, work: impl FnOnce() -> Result<R>) -> Result<R> {
        let mut trained = Vec::with_capacity(self.entries.len());
        for entry in &self.entries {
            let has_average = entry.average.is_some();
            trained.push(has_average.then(|| entry.exact_value()).transpose()?);
        }
        let result = self.copy_to_weights().and_then(|()| work());
        let restored = self.set_weights(trained.iter().map(Option::as_ref));
        // The first error is the one to return.
        let value = result?;
        restored?;
        Ok(value)
    }

    /// Gives the model the averaged weights for good, as after the last step. All ranks must call it.
    pub fn copy_to_weights(&self) -> Result<()> {
        self.set_weights(self.entries.iter().map(|entry| entry.average.as_ref()))
    }

    /// Takes this rank's f32 values for each entry.
    fn set_weights<'a>(&self, values: impl Iterator<Item = Option<&'a Tensor>>) -> Result<()> {
        let mut shared = Vec::new();
        for (entry, value) in self.entries.iter().zip(values) {
            if let Some(value) = value {
                entry.parameter.set_elements(&entry.partition.own, value)?;
            }
            shared.push((&*entry.parameter, &*entry.partition));
        }
        match &self.coordinator {
            Some(coordinator) => coordinator.share_weights(&shared),
            None => Ok(()),
        }
    }

    /// Starts the average of each weight that is trainable and has none.
    fn start_averages(&mut self) -> Result<()> {
        for entry in &mut self.entries {
            if entry.average.is_none() && entry.is_here() && entry.parameter.is_trainable() {
                entry.average = Some(entry.exact_value()?);
            }
        }
        Ok(())
    }

    fn check_follows(&self, core: &Core) -> Result<()> {
        let own = self
            .entries
            .iter()
            .map(|entry| Arc::as_ptr(&entry.partition));
        if !own.eq(core.slots().map(|slot| Arc::as_ptr(&slot.partition))) {
            bail!("Ema::update: the average was made for another optimizer; give it that one");
        }
        Ok(())
    }
}

impl Entry {
    fn is_here(&self) -> bool {
        !self.partition.own.is_empty()
    }

    fn exact_value(&self) -> Result<Tensor> {
        self.parameter.exact_elements(&self.partition.own)
    }
}

impl Part for Ema {
    fn coordinator(&self) -> Option<Arc<dyn Coordinator>> {
        self.coordinator.clone()
    }

    fn save(&self, out: &mut Saver) -> Result<()> {
        out.value("decay", self.decay);
        for entry in &self.entries {
            if let Some(average) = &entry.average {
                out.is_split |= !entry.parameter.shard.is_whole();
                out.shard(&entry.key, &entry.shard, average)?;
            }
        }
        Ok(())
    }

    fn restore<'a>(&'a mut self, input: &mut Restorer<'a>) -> Result<()> {
        // The decay stays the program's. Asking for it refuses a file that has no average at all.
        input.value::<f64>("decay");
        for entry in &mut self.entries {
            if !entry.is_here() {
                input.pass_over(&entry.key);
            } else if input.layout(&entry.key).is_none() {
                // The saved run never trained the weight. Its average starts at the next update.
                input.assign(|| entry.average = None);
            } else if let Some(average) = &entry.average {
                input.fill_shard(&entry.key, &entry.shard, average)?;
            } else {
                // The weight is frozen now, and was trained in the saved run.
                let average = zeros_like(&entry.exact_value()?)?;
                input.fill_shard(&entry.key, &entry.shard, &average)?;
                input.assign(|| entry.average = Some(average));
            }
        }
        Ok(())
    }
}

impl std::fmt::Debug for Ema {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "Ema, decay {}, {} parameters",
            self.decay,
            self.entries.len()
        )
    }
}
