//! The loss scaler.

use super::ledger::Ledger;
use super::{MixedVarMap, Precision, ScalerConfig, Stalled};
use crate::autograd::{Pass, Scales, adopt_loss};
use crate::device::check;
use crate::kernels::layout::copies::copy_to;
use crate::kernels::optim::scaler;
use crate::kernels::optim::scaler::{Policy, StallSignal, state};
use crate::kernels::runtime::device::write_values;
use crate::optim::{FusedOptimizer, Scaling, step_together};
use crate::param::parts::Part;
use crate::state::version::StepWrites;
use crate::state::{History, Restorer, Saver};
use crate::{device, error, kernels};
use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Result, Tensor, bail};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// Scales the loss so that small f16 gradients survive, and skips steps whose gradients are not finite.
///
/// The scale and the decision stay on the device, so a step never waits for it. Gradients know the scale that
/// they carry, so one scaler can serve several models, and those of the wrong scale are refused.
pub struct LossScaler {
    state: Tensor,
    policy: Policy,
    config: ScalerConfig,
    stall: StallSignal,
    /// In a job, whether any process had stalled at the last step. All must report a stall at once.
    stalled_anywhere: Option<bool>,
    history: History,
    last_writes: Arc<StepWrites>,
    ledger: Mutex<Ledger>,
}

/// What a [`LossScaler`] has done so far.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct ScalerStatus {
    /// The scale for the next step.
    pub scale: f64,
    /// The number of steps, skipped ones included.
    pub steps: u64,
    /// The number of steps that were skipped.
    pub skipped_steps: u64,
    /// Whether the latest step was skipped.
    pub last_step_skipped: bool,
    /// Whether the scaler is [`Stalled`].
    pub stalled: bool,
}

impl LossScaler {
    /// A scaler that keeps its state on `device`. Losses and parameters may be on any.
    pub fn new(config: ScalerConfig, device: &Device) -> Result<Self> {
        kernels::check_device(device)?;
        let mut values = [0.0; state::LEN];
        let (initial_scale, policy) = config.checked()?;
        values[state::SCALE] = initial_scale;
        Ok(Self {
            state: Tensor::new(&values, device)?,
            policy,
            config,
            stall: StallSignal::new(device)?,
            stalled_anywhere: None,
            history: History::default(),
            last_writes: Arc::default(),
            ledger: Mutex::new(Ledger::new()),
        })
    }

    /// The scaler that suits a built model: [dynamic](ScalerConfig::dynamic) for f16, and
    /// [off](ScalerConfig::off) for bf16 and f32.
    pub fn for_vars(vars: &MixedVarMap) -> Result<Self> {
        let weights = vars.all_vars();
        if weights.is_empty() {
            bail!("LossScaler::for_vars: the MixedVarMap is empty; build the model first");
        }
        let f16 = vars.precision() == Precision::F16
            || weights.iter().any(|var| var.dtype() == DType::F16);
        let config = if f16 {
            ScalerConfig::dynamic()
        } else {
            ScalerConfig::off()
        };
        Self::new(
            config,
            &device::home(weights.iter().map(|var| var.device())),
        )
    }

    /// The loss in f32 times the scale, to call `backward` on.
    pub fn scale(&self, loss: &Tensor) -> Result<Tensor> {
        if !loss.dtype().is_float() {
            bail!(
                "LossScaler::scale: the loss is {}; it must be a float to have a gradient",
                loss.dtype().as_str()
            );
        }
        let wide = loss.to_dtype(DType::F32)?;
        if self.config.is_off() {
            return adopt_loss(&wide);
        }
        let factor = self.factor(loss.device())?;
        self.ledger().scale(loss, &wide, factor)
    }

    /// The scale as an f32 scalar. It is a copy, since backward reads it later and the state changes in place.
    fn factor(&self, device: &Device) -> Result<Tensor> {
        copy_to(
            &self
                .state
                .narrow(0, state::SCALE, 1)?
                .to_dtype(DType::F32)?
                .reshape(())?,
            device,
        )
    }

    /// The scale that the gradients of a loss carry if it is scaled now.
    pub(crate) fn scales(&self) -> Scales {
        if self.config.is_off() {
            Scales::default()
        } else {
            self.ledger().scales()
        }
    }

    /// The same gradients as `self.scale(loss)?.backward()`, sooner: they go into the store as they
    /// are, where candle adds each weight's to a tensor of zeros.
    pub fn backward(&self, loss: &Tensor) -> Result<GradStore> {
        Pass::of_loss(&self.scale(loss)?, 1.0)?.run()
    }

    /// Unscales the gradients and steps the optimizer, unless one is not finite; then moves the scale.
    /// A skipped step changes nothing but the scaler. `grads` is left as it is.
    ///
    /// # Errors
    /// Bad gradients are refused before anything changes. [`Stalled`] is different: it comes after
    /// the step has been made, so a caller may carry on.
    pub fn step(&mut self, optimizer: &mut dyn FusedOptimizer, grads: &GradStore) -> Result<()> {
        self.step_all(&mut [optimizer], grads)
    }

    /// [`step`](Self::step) for several optimizers, with one decision: all step, or none does. Each
    /// clips by the norm of its own gradients.
    pub fn step_all(
        &mut self,
        optimizers: &mut [&mut dyn FusedOptimizer],
        grads: &GradStore,
    ) -> Result<()> {
        self.advance(optimizers, grads)?;
        self.check_stall(optimizers, grads)
    }

    /// Makes a step, without the check for a stall.
    pub(crate) fn advance(
        &mut self,
        optimizers: &mut [&mut dyn FusedOptimizer],
        grads: &GradStore,
    ) -> Result<()> {
        let weights = Vec::from_iter(
            optimizers
                .iter()
                .flat_map(|optimizer| optimizer.core().weights())
                .cloned(),
        );
        let scaling = Scaling {
            device: self.device(),
            scale: self
                .ledger()
                .scale_of(grads, &weights, &self.state, self.config.is_off()),
            description: format!("{:?}", (&self.config, &self.history)),
            stalled: self.stall.is_raised(),
        };
        let stepped = step_together(optimizers, grads, Some(scaling))?;
        self.stalled_anywhere = stepped.stalled_anywhere;
        let Some(decision) = stepped.decision else {
            bail!("LossScaler::step_all: the list of optimizers is empty; give at least one");
        };
        self.ledger()
            .close_period(&self.state, self.config.is_dynamic())?;
        scaler::update(&self.state, &decision, &self.policy, &mut self.stall)?;
        self.history.steps += 1;
        self.last_writes = stepped.writes;
        Ok(())
    }

    /// Notes a replay of a captured step, which moves the scale without keeping the old one.
    pub(crate) fn note_replay(&mut self) {
        self.last_writes = Arc::default();
        if self.config.is_dynamic() {
            self.ledger().skip_period();
        }
    }

    fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn device(&self) -> &Device {
        self.state.device()
    }

    pub(crate) fn has_stalled(&self) -> bool {
        self.stalled_anywhere
            .unwrap_or_else(|| self.stall.is_raised())
    }

    /// Fails if the scaler has stalled, and names the weights whose `grads` were not finite.
    pub(crate) fn check_stall(
        &self,
        optimizers: &[&mut dyn FusedOptimizer],
        grads: &GradStore,
    ) -> Result<()> {
        // The signal may be of an earlier step, and this one clean.
        if !self.has_stalled() || !self.status()?.stalled {
            return Ok(());
        }
        let names = optimizers
            .iter()
            .map(|optimizer| optimizer.core().not_finite(grads));
        let parameters = names.collect::<Result<Vec<_>>>()?.concat();
        Err(error::wrap(Stalled {
            steps: self.policy.patience as u64,
            scale: self.policy.floor,
            parameters,
        }))
    }

    /// Waits for the device and reads the scaler's state.
    pub fn status(&self) -> Result<ScalerStatus> {
        let values = self.state.to_vec1::<f64>()?;
        if values[state::OVERFLOW_RUN] > 0.0 {
            self.last_writes.undo();
        }
        Ok(self.status_from(&values))
    }

    /// The state on the device, for a reader that does not wait for it.
    pub(crate) fn state(&self) -> &Tensor {
        &self.state
    }

    /// The status that these values of the [`state`](Self::state) stand for.
    pub(crate) fn status_from(&self, values: &[f64]) -> ScalerStatus {
        ScalerStatus {
            scale: values[state::SCALE],
            steps: values[state::STEPS] as u64,
            skipped_steps: values[state::SKIPPED] as u64,
            last_step_skipped: values[state::OVERFLOW_RUN] > 0.0,
            stalled: values[state::FLOOR_RUN] >= self.policy.patience,
        }
    }
}

impl Part for LossScaler {
    fn save(&self, out: &mut Saver) -> Result<()> {
        kernels::runtime::transfer::join_threads(self.device())?;
        out.numbers("config", &self.config.to_numbers());
        let values = self.state.to_vec1::<f64>()?;
        out.numbers("state", &values);
        out.unhealthy |= values[state::OVERFLOW_RUN] > 0.0;
        Ok(())
    }

    fn restore<'a>(&'a mut self, input: &mut Restorer<'a>) -> Result<()> {
        let config = input.numbers("config").map(ScalerConfig::from_numbers);
        let values = input.numbers::<{ state::LEN }>("state");
        let (Some(config), Some(values)) = (config, values) else {
            return Ok(());
        };
        let Some((_, policy)) = input.checked("config", config.checked()) else {
            return Ok(());
        };
        let scale = values[state::SCALE];
        let in_range = (policy.floor..=policy.ceiling).contains(&scale);
        input.checked(
            "state",
            check::number(
                "the scale",
                scale,
                "between its floor and ceiling",
                in_range,
            ),
        );
        let steps = values[state::STEPS];
        let counts = [
            state::STEPS,
            state::SKIPPED,
            state::CLEAN_RUN,
            state::OVERFLOW_RUN,
            state::FLOOR_RUN,
        ];
        for count in counts.map(|field| values[field]) {
            let valid = count.fract() == 0.0 && (0.0..=steps).contains(&count);
            input.checked(
                "state",
                check::number(
                    "a count",
                    count,
                    "whole, and from 0 to the number of steps",
                    valid,
                ),
            );
        }
        if config != self.config {
            input.report(format!(
                "has replaced the {:?} that it was built with by the saved {config:?}",
                self.config
            ));
        }
        let loaded = Some(input.identity.clone());
        // The state is overwritten in place, since a captured step holds the state's address.
        input.then(move || {
            self.config = config;
            self.policy = policy;
            self.history = History { loaded, steps: 0 };
            *self.ledger() = Ledger::new();
            self.stalled_anywhere = None;
            self.last_writes = Arc::default();
            write_values(&self.state, &values)?;
            self.state.device().synchronize()?;
            self.stall.set(values[state::FLOOR_RUN] >= policy.patience);
            Ok(())
        });
        Ok(())
    }
}

impl std::fmt::Debug for LossScaler {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("LossScaler")
            .field("policy", &self.policy)
            .finish_non_exhaustive()
    }
}
