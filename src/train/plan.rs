//! The length and the learning rate of a run, and the optimizer that follows from them by default.

use super::config::{Decay, TrainConfig};
use crate::amp::MixedVarMap;
use crate::optim::{AdamConfig, FusedAdam, FusedOptimizer, LrSchedule, ParamGroup};
use candle_core::Result;

/// What a run's optimizers are built from. A resumed run keeps its length and its rate, unless a
/// setting changes them.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Plan {
    /// The number of steps.
    pub steps: usize,
    /// The peak learning rate.
    pub lr: f64,
    /// The warm-up and the decay of the rate over those steps.
    pub schedule: LrSchedule,
}

/// The part of a plan that a checkpoint holds.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct SavedPlan {
    pub steps: usize,
    pub lr: f64,
}

impl SavedPlan {
    pub fn describe(self, config: &TrainConfig) -> String {
        format!(
            "{} {} {} {}",
            config.name("steps"),
            self.steps,
            config.name("lr"),
            self.lr
        )
    }
}

impl Plan {
    /// The settings come first, then the checkpoint's plan, and then the defaults.
    pub(super) fn new(config: &TrainConfig, items: usize, saved: Option<SavedPlan>) -> Self {
        let steps_for = |epochs: usize| epochs.saturating_mul(items).div_ceil(config.batch_size);
        let fallback = saved.unwrap_or(SavedPlan {
            steps: config.default_steps.unwrap_or(steps_for(1)),
            lr: config.default_lr,
        });
        let steps = config
            .steps
            .or(config.epochs.map(steps_for))
            .unwrap_or(fallback.steps);
        let decay = match config.decay {
            Decay::Constant => LrSchedule::constant(),
            Decay::Linear => LrSchedule::linear(steps as u64),
            Decay::Cosine => LrSchedule::cosine(steps as u64).floor(0.1),
            Decay::CosineToZero => LrSchedule::cosine(steps as u64),
        };
        let warm_up = config.warm_up.unwrap_or(steps.div_ceil(20)).min(steps);
        Self {
            steps,
            lr: config.lr.unwrap_or(fallback.lr),
            schedule: decay.warm_up(warm_up as u64),
        }
    }

    pub(super) fn saved(&self) -> SavedPlan {
        SavedPlan {
            steps: self.steps,
            lr: self.lr,
        }
    }

    /// AdamW, whose settings come from the program and not from a checkpoint.
    pub(super) fn default_optimizer(
        &self,
        config: &TrainConfig,
        vars: &MixedVarMap,
        has_adapters: bool,
    ) -> Result<Box<dyn FusedOptimizer>> {
        let default_decay = if has_adapters { 0.0 } else { 0.01 };
        let adam = AdamConfig::new(self.lr)
            .weight_decay(config.weight_decay.unwrap_or(default_decay))
            .group(ParamGroup::norms_and_biases().weight_decay(0.0))
            .clip_norm(config.clip_norm)
            .schedule(self.schedule.clone())
            .keep_settings(true);
        Ok(Box::new(FusedAdam::for_vars(vars, adam)?))
    }
}
