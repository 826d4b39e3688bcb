//! The training loop.

use super::args::{Algorithm, RunArgs};
use super::data::{Batch, Corpus};
use super::metrics::{Reporter, Step};
use super::model::LanguageModel;
use super::resume::{self, Checkpoints, State};
use anyhow::{Result, ensure};
use candle_apex::amp::{LossScaler, MixedVarMap};
use candle_apex::device;
use candle_apex::optim::{AdamConfig, FusedAdam, FusedLamb, FusedOptimizer, LambConfig, ParamGroup};
use candle_core::Tensor;
use candle_core::backprop::GradStore;
use candle_nn::Optimizer;
use std::ops::ControlFlow;
use std::process::ExitCode;
use std::time::Instant;

/// Gives a batch's loss, and the gradients of that loss once it is scaled.
pub trait Pass: FnMut(&Batch, &LossScaler) -> candle_core::Result<(Tensor, GradStore)> {}
impl<F: FnMut(&Batch, &LossScaler) -> candle_core::Result<(Tensor, GradStore)>> Pass for F {}

/// The pass of a model on one device.
pub fn plain_pass(model: &dyn LanguageModel) -> impl Pass {
    |batch: &Batch, scaler: &LossScaler| {
        let loss = model.loss(&batch.inputs, &batch.targets)?;
        let grads = scaler.backward(&loss)?;
        Ok((loss, grads))
    }
}

pub struct Run<'a> {
    pub args: &'a RunArgs,
    pub vars: MixedVarMap,
    pub corpus: Corpus,
    /// The flag that chose the model, as in `--preset tiny`.
    pub model_flag: String,
    pub default_steps: usize,
    /// For Adam.
    pub default_lr: f64,
}

impl Run<'_> {
    /// Trains the model that was built in `vars`. Breaks, with the status to exit with, if it was stopped early.
    pub fn train(&self, pass: impl Pass) -> Result<ControlFlow<ExitCode>> {
        let (vars, weights) = (&self.vars, self.vars.all_vars());
        let parameters: usize = weights.iter().map(|var| var.elem_count()).sum();
        let devices: std::collections::BTreeSet<_> =
            weights.iter().map(|var| device::name(var.device())).collect();
        println!(
            "training {parameters} parameters in {} on {}",
            vars.precision(),
            Vec::from_iter(devices).join(", ")
        );

        let no_decay = ParamGroup::norms_and_biases().weight_decay(0.0);
        let lr = |factor: f64| self.args.lr.unwrap_or(factor * self.default_lr);
        match self.args.optimizer {
            Algorithm::Adam => {
                let config = AdamConfig::new(lr(1.0)).weight_decay(0.1).clip_norm(1.0).group(no_decay);
                self.train_with(FusedAdam::for_vars(vars, config)?, pass)
            }
            Algorithm::Lamb => {
                // LAMB's rate is relative to each tensor's norm, so it needs a larger one.
                let config = LambConfig::new(lr(5.0)).weight_decay(0.1).group(no_decay);
                self.train_with(FusedLamb::for_vars(vars, config)?, pass)
            }
        }
    }

    /// The optimizer's learning rate is the peak of the schedule.
    fn train_with(
        &self,
        optimizer: impl FusedOptimizer + Optimizer,
        mut pass: impl Pass,
    ) -> Result<ControlFlow<ExitCode>> {
        let (args, peak_lr) = (self.args, optimizer.learning_rate());
        let steps = args.steps.unwrap_or(self.default_steps);
        let recipe =
            format!("{} --lr {peak_lr} --seed {} {}", self.model_flag, args.seed, self.corpus.describe());
        let mut state = State {
            vars: self.vars.clone(),
            optimizer,
            scaler: LossScaler::for_vars(&self.vars)?,
            recipe,
            steps,
        };
        let mut checkpoints = Checkpoints::open(args)?;
        let first = checkpoints.as_mut().map_or(Ok(0), |checkpoints| checkpoints.resume(&mut state))?;
        if args.steps.is_some_and(|steps| steps != state.steps) {
            println!("the saved run planned {} steps; its schedule now spans {steps}", state.steps);
        }
        state.steps = args.steps.unwrap_or(state.steps);
        let steps = state.steps;
        ensure!(
            first <= steps,
            "the checkpoint is of step {first}, past --steps {steps}; raise that to train on"
        );
        if first > 0 {
            println!("resuming after step {first}");
        }

        let mut reporter = Reporter::new(first, steps, args.metrics.as_deref())?;
        let (mut step, mut last) = (first, steps.min(args.stop_after.unwrap_or(steps)));
        let started = Instant::now();
        while step < last {
            step += 1;
            let lr = peak_lr * schedule(step, steps);
            state.optimizer.set_learning_rate(lr);
            let batch = self.corpus.training_batch(args.seed, step)?;
            let (loss, grads) = pass(&batch, &state.scaler)?;
            state.scaler.step(&mut state.optimizer, &grads)?;

            // Only these reads wait for the device.
            let status = state.scaler.status()?;
            let tokens = (step - first) * batch.inputs.elem_count();
            reporter.report(&Step {
                step,
                loss: loss.to_scalar()?,
                lr,
                grad_norm: state.optimizer.last_step()?.map(|report| report.grad_norm),
                loss_scale: status.scale,
                skipped: status.last_step_skipped,
                tokens_per_second: tokens as f64 / started.elapsed().as_secs_f64(),
            })?;
            if resume::interrupted() {
                last = step;
            }
            if let Some(checkpoints) = &mut checkpoints
                && (step == last || args.save_every.is_some_and(|every| step.is_multiple_of(every)))
            {
                checkpoints.save(step, &state, step == last)?;
            }
        }
        drop(reporter);
        if step < steps || resume::interrupted() {
            println!("saved and stopped after step {step} of {steps}; the same --checkpoint resumes it");
            return Ok(ControlFlow::Break(
                if resume::interrupted() { resume::INTERRUPTED_STATUS } else { 0 }.into(),
            ));
        }
        let (skipped, seconds) = (state.scaler.status()?.skipped_steps, started.elapsed().as_secs_f64());
        println!("trained in {seconds:.1} s; {skipped} steps skipped for overflow");
        Ok(ControlFlow::Continue(()))
    }

    pub fn validation_loss(&self, model: &dyn LanguageModel) -> Result<f64> {
        const MAX_BATCHES: usize = 8;
        let (mut total, mut tokens) = (0.0, 0.0);
        for batch in self.corpus.validation_batches(MAX_BATCHES)? {
            let count = batch.inputs.elem_count() as f64;
            total += count * f64::from(model.loss(&batch.inputs, &batch.targets)?.to_scalar::<f32>()?);
            tokens += count;
        }
        Ok(total / tokens)
    }
}

/// A linear warm-up over a twentieth of the run, then a cosine down to a tenth.
fn schedule(step: usize, steps: usize) -> f64 {
    let warm_up = steps.div_ceil(20);
    if step <= warm_up {
        return step as f64 / warm_up as f64;
    }
    let progress = (step - warm_up) as f64 / (steps - warm_up) as f64;
    0.55 + 0.45 * (progress * std::f64::consts::PI).cos()
}
