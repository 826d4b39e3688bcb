//! Trains a model that has been built, and measures it before and after.

use super::args::{Args, NOTHING_TO_EVALUATE};
use super::dataset::Dataset;
use super::family::Family;
use super::outputs::Outputs;
use super::probe::Probe;
use crate::common::experts::LoadMetrics;
use crate::common::trainer::{Run, check_overflow};
use crate::say;
use anyhow::{Result, ensure};
use candle_apex::data::Batch;
use candle_apex::models::Decoder;
use candle_apex::train::{self, Loss, Metrics, Outcome, TrainConfig};
use std::process::ExitCode;

pub struct Tuning<'a> {
    pub args: &'a Args,
    pub run: &'a Run<'a, Dataset>,
    pub config: TrainConfig,
    pub family: &'a Family,
    pub model: Decoder,
    pub load_metrics: LoadMetrics,
}

impl Tuning<'_> {
    /// Returns the status to exit with, if the run has stopped before its end.
    pub fn train_and_export(&self, outputs: &Outputs) -> Result<Option<ExitCode>> {
        let world = &self.run.world;
        if let Some(loss) = self.held_out_loss()? {
            check_overflow(loss, self.run.vars.precision())?;
            say!(world, "validation loss of the pretrained model {loss:.4}");
        }
        let probe = match &self.args.probe {
            Some(path) if world.rank() == 0 => {
                Some(Probe::start(self.run, self.family, &self.model, path)?)
            }
            _ => None,
        };
        if let Some(status) = outputs.conclude(self.run, self.fit()?)? {
            return Ok(Some(status));
        }
        if let Some(loss) = self.held_out_loss()? {
            say!(world, "validation loss {loss:.4}");
        }
        if let Some(probe) = probe {
            probe.finish(&self.model)?;
        }
        Ok(None)
    }

    fn loss(&self, model: &Decoder, batch: &Batch) -> candle_core::Result<Loss> {
        let stream = model.forward(self.family.input(batch)?)?;
        self.load_metrics.loss(model, stream, &batch[1])
    }

    fn fit(&self) -> Result<Outcome> {
        let run = self.run;
        let mut trainer = run.trainer(self.config.clone())?.on_start(|plan, _| {
            say!(run.world, "{}", run.data.describe_length(plan.steps));
            Ok(())
        });
        if self.args.run.eval_every.is_some() {
            ensure!(run.data.held_out.is_some(), NOTHING_TO_EVALUATE);
            trainer = trainer.evaluate_with(|| {
                let loss = self.held_out_loss()?;
                Ok((loss.unwrap_or_default(), Metrics::new()))
            });
        }
        Ok(trainer.fit_mut(&run.data, |batch| {
            let generator = batch.generator();
            if let Some(lora) = &run.lora {
                lora.train(&generator);
            }
            if self.args.dropout {
                self.loss(&self.model.with_dropout(&generator), batch)
            } else {
                self.loss(&self.model, batch)
            }
        })?)
    }

    /// The mean loss over all held-out targets, if there are any. It turns the adapters' dropout off.
    fn held_out_loss(&self) -> candle_core::Result<Option<f64>> {
        let run = self.run;
        if let Some(lora) = &run.lora {
            lora.eval();
        }
        let Some(rows) = &run.data.held_out else {
            return Ok(None);
        };
        let loss_of = |batch: &Batch| self.loss(&self.model, batch);
        let (loss, _) = train::evaluate(&run.world, &self.config, rows, loss_of)?;
        Ok(Some(loss))
    }
}
