//! The training loop.

use super::data::Corpus;
use super::gpt2::Gpt2;
use super::metrics::{Reporter, Step};
use anyhow::Result;
use candle_apex::amp::{LossScaler, MixedVarMap};
use candle_apex::optim::FusedOptimizer;
use candle_nn::Optimizer;
use std::path::Path;
use std::time::Instant;

pub struct Run<'a> {
    pub model: &'a Gpt2,
    pub vars: &'a MixedVarMap,
    pub corpus: &'a Corpus,
    pub steps: usize,
    pub seed: u64,
    pub metrics: Option<&'a Path>,
}

impl Run<'_> {
    /// Trains with the optimizer's learning rate as the peak of the schedule.
    pub fn train(&self, mut optimizer: impl FusedOptimizer + Optimizer) -> Result<()> {
        let mut scaler = LossScaler::for_vars(self.vars)?;
        let mut reporter = Reporter::new(self.steps, self.metrics)?;
        let (peak_lr, started) = (optimizer.learning_rate(), Instant::now());
        for step in 1..=self.steps {
            let lr = peak_lr * self.schedule(step);
            optimizer.set_learning_rate(lr);
            let batch = self.corpus.training_batch(self.seed, step)?;
            let loss = self.model.loss(&batch.inputs, &batch.targets)?;
            let grads = scaler.scale(&loss)?.backward()?;
            scaler.step(&mut optimizer, &grads)?;

            // Only these reads wait for the device.
            let status = scaler.status()?;
            reporter.report(&Step {
                step,
                loss: loss.to_scalar()?,
                lr,
                grad_norm: optimizer.last_step()?.map(|report| report.grad_norm),
                loss_scale: status.scale,
                skipped: status.last_step_skipped,
                tokens_per_second: (step * batch.inputs.elem_count()) as f64
                    / started.elapsed().as_secs_f64(),
            })?;
        }
        drop(reporter);
        let (skipped, seconds) = (scaler.status()?.skipped_steps, started.elapsed().as_secs_f64());
        println!("trained in {seconds:.1} s; {skipped} steps skipped for overflow");
        Ok(())
    }

    /// A linear warm-up over a twentieth of the run, then a cosine down to a tenth.
    fn schedule(&self, step: usize) -> f64 {
        let warm_up = self.steps.div_ceil(20);
        if step <= warm_up {
            return step as f64 / warm_up as f64;
        }
        let progress = (step - warm_up) as f64 / (self.steps - warm_up) as f64;
        0.55 + 0.45 * (progress * std::f64::consts::PI).cos()
    }

    pub fn validation_loss(&self) -> Result<f64> {
        const MAX_BATCHES: usize = 8;
        let (mut total, mut tokens) = (0.0, 0.0);
        for batch in self.corpus.validation_batches(MAX_BATCHES)? {
            let count = batch.inputs.elem_count() as f64;
            total += count * f64::from(self.model.loss(&batch.inputs, &batch.targets)?.to_scalar::<f32>()?);
            tokens += count;
        }
        Ok(total / tokens)
    }
}
