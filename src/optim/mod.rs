//! Fused optimizers: a few kernel launches a step, whatever the number of parameters.
//!
//! Each is a `candle_nn::Optimizer`. By default moments are f32, and a half-precision weight is
//! updated through an f32 master. A gradient has its parameter's dtype or is f32, and is never
//! changed. Each parameter has its own step count, which counts only the steps that updated it.

#[macro_use]
mod surface;

pub(crate) mod drop_in;

mod adagrad;
mod adam;
mod build;
mod config;
mod core;
mod custom;
mod device_state;
mod ema;
mod frozen;
mod group;
mod hyper;
mod identity;
mod lamb;
mod missing;
mod muon;
mod novograd;
mod rule;
mod saved;
mod schedule;
mod sgd;
mod slot;
mod step;

pub use adagrad::{AdagradConfig, FusedAdagrad};
pub use adam::{AdamConfig, AdamState, FusedAdam};
pub use custom::{CustomConfig, CustomOptimizer, UpdateInputs, UpdateRule};
pub use ema::Ema;
pub use group::ParamGroup;
pub use lamb::{FusedLamb, LambConfig};
pub use muon::{FusedMuon, MuonConfig};
pub use novograd::{FusedNovoGrad, NovoGradConfig};
pub use schedule::LrSchedule;
pub use sgd::{FusedSgd, SgdConfig};

pub(crate) use config::refuse_unmatched;
pub(crate) use step::{Scaling, step_together};

use candle_core::{Result, Tensor, Var};
use std::collections::BTreeMap;

/// What all of this crate's optimizers have beyond `candle_nn::Optimizer`, and what a
/// [`LossScaler`](crate::amp::LossScaler) steps. For an optimizer of your own, see [`UpdateRule`].
pub trait FusedOptimizer:
    self::core::HasCore + crate::param::parts::Stateful + Send + Sync
{
    /// Waits for the device and reads what the latest step found. `None` before the first step, and
    /// after a step with neither clipping nor a scaler, which takes no norm.
    fn last_step(&self) -> Result<Option<StepReport>> {
        self.core().last_step()
    }

    /// The learning rate of the next step. With a schedule it waits for the device, which keeps the
    /// count of steps.
    fn next_learning_rate(&self) -> Result<f64> {
        let core = self.core();
        if core.schedule.is_none() {
            return Ok(core.lr);
        }
        Ok(core.learning_rate_after(core.scheduled_steps()?))
    }

    /// The bytes of masters and moments that this process holds.
    fn state_bytes(&self) -> usize {
        self.core().slots().map(slot::Slot::state_bytes).sum()
    }

    /// Waits for the device and copies what the optimizer keeps for `var`.
    fn param_state(&self, var: &Var) -> Result<ParamState> {
        self.core().param_state(var)
    }
}

/// `candle_nn::Optimizer`'s methods, for an optimizer that is chosen at run time.
impl dyn FusedOptimizer + '_ {
    /// The learning rate. With a schedule, this is its peak.
    pub fn learning_rate(&self) -> f64 {
        self.core().lr
    }

    /// Sets the learning rate, which each group multiplies by its `lr_scale`. A bad value is
    /// refused by the next step.
    pub fn set_learning_rate(&mut self, lr: f64) {
        self.set_lr(lr);
    }
}

/// What a step found in its gradients.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct StepReport {
    /// The norm of this optimizer's gradients, unscaled and before clipping.
    pub grad_norm: f64,
    /// Whether the step was skipped for a gradient that was not finite.
    pub skipped: bool,
}

/// A copy of an optimizer's state for one parameter.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ParamState {
    /// The number of steps that updated the parameter.
    pub steps: u64,
    /// The parameter's full f32 value.
    pub master: Tensor,
    /// f32 tensors under PyTorch's names: `exp_avg`, `exp_avg_sq`, `max_exp_avg_sq`,
    /// `momentum_buffer` or `sum`. NovoGrad also has one number, `grad_norm`. The map is empty for
    /// a parameter that has always been frozen.
    pub moments: BTreeMap<&'static str, Tensor>,
}
