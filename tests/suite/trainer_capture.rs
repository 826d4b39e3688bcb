//! The trainer's captured steps, against the same runs with capture turned off.

use crate::jobs::config;
use crate::support::*;
use anyhow::Result;
use candle_apex::amp::{MixedVarMap, Precision};
use candle_apex::data::{Batch, Dataset, Request};
use candle_apex::distributed::World;
use candle_apex::loss::CrossEntropy;
use candle_apex::nn::{self, BatchNorm};
use candle_apex::train::{Loss, Metrics, TrainConfig, Trainer};
use candle_apex::{Embedding, Generator, Linear, checkpoint, device, ops};
use candle_core::{DType, Device, Module, ModuleT, Tensor};
use std::ops::ControlFlow;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const CLASSES: usize = 16;
const STEPS: usize = 48;

/// Rows of tokens, of which only the first few have a target.
#[derive(Default)]
struct Rows {
    /// The steps whose rows are longer.
    long_steps: std::ops::Range<usize>,
    /// The step at which a token is outside the vocabulary.
    bad_step: Option<usize>,
}

impl Dataset for Rows {
    fn len(&self) -> usize {
        60
    }

    fn batch(&self, request: &Request) -> candle_core::Result<Batch> {
        let step = request.step.unwrap_or(0);
        let length = if self.long_steps.contains(&step) {
            12
        } else {
            8
        };
        let mut tokens = Vec::new();
        let mut targets = Vec::new();
        let mut counts = Vec::new();
        for index in request.indexes() {
            let count = index % 7;
            counts.push(count);
            for place in 0..length {
                let token = (index * 5 + place * 3) % CLASSES;
                tokens.push(token as u32);
                targets.push(if place < count {
                    token as i64 / 2
                } else {
                    -100
                });
            }
        }
        if request.step == self.bad_step && self.bad_step.is_some() {
            tokens[0] = 99;
        }
        let shape = (counts.len(), length);
        let tokens = Tensor::from_vec(tokens, shape, &Device::Cpu)?;
        let targets = Tensor::from_vec(targets, shape, &Device::Cpu)?;
        Batch::new([tokens, targets])?.with_targets_by_row(counts)
    }
}

/// A model with running statistics, and with dropout from its own generator and from the batch's.
struct Model {
    world: World,
    vars: MixedVarMap,
    embedding: Embedding,
    norm: BatchNorm,
    head: Linear,
    generator: Generator,
    calls: AtomicUsize,
}

/// What a run leaves: the weights and buffers, and its lines of metrics.
#[derive(Debug, PartialEq)]
struct Outcome {
    weights: Vec<Vec<f64>>,
    metrics: String,
}

impl Model {
    fn new(precision: Precision) -> Result<Self> {
        let world = World::threads(1, config(&device::open("cuda")?))?.remove(0);
        let vars = MixedVarMap::new(precision).seed(3);
        let vb = vars.var_builder(world.device());
        Ok(Self {
            embedding: candle_apex::embedding(CLASSES, 32, vb.pp("embedding"))?,
            norm: nn::batch_norm(32, 1e-5, vb.pp("norm"))?,
            head: candle_apex::linear(32, CLASSES, vb.pp("head"))?,
            generator: Generator::new(1),
            calls: AtomicUsize::new(0),
            world,
            vars,
        })
    }

    fn loss(&self, batch: &Batch) -> candle_core::Result<Tensor> {
        self.calls.fetch_add(1, Relaxed);
        let hidden = self.embedding.forward(&batch[0].flatten_all()?)?;
        let hidden = ops::dropout(&hidden, 0.1, &self.generator)?;
        let hidden = self.norm.forward_t(&hidden, true)?.relu()?;
        let logits = self
            .head
            .forward(&ops::dropout(&hidden, 0.2, &batch.generator())?)?;
        let targets = batch[1].flatten_all()?;
        CrossEntropy::new()
            .ignore_index(-100)
            .forward(&logits, &targets)
    }

    fn trainer(&self, config: TrainConfig) -> Trainer<'_> {
        Trainer::new(&self.world, &self.vars, config.steps(STEPS).lr(0.01))
    }

    /// `fit` gets the `config` with a file for the metrics.
    fn outcome(
        &self,
        config: TrainConfig,
        fit: impl FnOnce(Trainer) -> candle_core::Result<candle_apex::train::Outcome>,
    ) -> Result<Outcome> {
        let file = tempfile::NamedTempFile::new()?;
        fit(self.trainer(config.metrics(file.path())))?;
        Ok(Outcome {
            weights: self.vars.all_vars().iter().map(|var| values(var)).collect(),
            metrics: std::fs::read_to_string(file.path())?,
        })
    }

    fn calls(&self) -> usize {
        self.calls.load(Relaxed)
    }
}

/// Trains with the default choice and without capture, checks that both give the same bits, and
/// returns the share of the loss's calls that the default has made.
fn share_of_calls(
    precision: Precision,
    config: &TrainConfig,
    rows: &Rows,
    loss: impl Fn(&Model, &Batch) -> candle_core::Result<Loss> + Sync,
) -> Result<f64> {
    let plain = Model::new(precision)?;
    let expected = plain.outcome(config.clone().capture(false), |trainer| {
        trainer.fit(rows, |batch| loss(&plain, batch))
    })?;
    let model = Model::new(precision)?;
    let found = model.outcome(config.clone(), |trainer| {
        trainer.fit(rows, |batch| loss(&model, batch))
    })?;
    assert_eq!(found.metrics.lines().count(), STEPS);
    assert_eq!(found, expected);
    Ok(model.calls() as f64 / plain.calls() as f64)
}

fn with_a_metric(model: &Model, batch: &Batch) -> candle_core::Result<Loss> {
    Ok(Loss::from(model.loss(batch)?).metric("token", batch[0].clone()))
}

mod cuda {
    use super::*;

    #[test]
    fn captured_steps_have_the_bits_of_plain_ones() -> Result<()> {
        for precision in [Precision::F32, Precision::Bf16, Precision::F16] {
            // With parts of two rows, some steps have a part without a target.
            for micro_batches in [1, 2, 3] {
                for capture in [None, Some(true)] {
                    let config = TrainConfig::new(6)
                        .micro_batches(micro_batches)
                        .capture(capture);
                    let share =
                        share_of_calls(precision, &config, &Rows::default(), with_a_metric)?;
                    assert!(
                        share < 0.4,
                        "{precision} {micro_batches} {capture:?}: {share}"
                    );
                }
            }
        }
        Ok(())
    }

    #[test]
    fn another_shape_is_captured_anew() -> Result<()> {
        let rows = Rows {
            long_steps: 10..40,
            ..Rows::default()
        };
        let share = share_of_calls(Precision::Bf16, &TrainConfig::new(6), &rows, with_a_metric)?;
        assert!(share < 0.7, "{share}");
        Ok(())
    }

    #[test]
    fn a_loss_that_uses_the_host_runs_plainly() -> Result<()> {
        type Factor = fn(&Model, &Batch) -> candle_core::Result<f64>;
        let factors: [Factor; 5] = [
            |_, batch| Ok(if batch.step() > 20 { 2.0 } else { 1.0 }),
            |_, batch| Ok(batch.targets() as f64),
            |model, _| Ok((model.generator.next_u64() % 5 + 1) as f64),
            |_, batch| batch[0].to_dtype(DType::F64)?.mean_all()?.to_scalar(),
            |_, batch| Ok(batch[0].to_vec2::<u32>().unwrap()[0][0] as f64 + 1.0),
        ];
        for factor in factors {
            let config = TrainConfig::new(6).micro_batches(2);
            let share = share_of_calls(
                Precision::Bf16,
                &config,
                &Rows::default(),
                |model, batch| {
                    let loss = model.loss(batch)?;
                    Ok((loss * factor(model, batch)?)?.into())
                },
            )?;
            assert!(share >= 1.0, "{share}");
        }
        Ok(())
    }

    #[test]
    fn a_counter_in_the_loss_and_a_callback_are_not_captured() -> Result<()> {
        let model = Model::new(Precision::F32)?;
        model
            .trainer(TrainConfig::new(6))
            .fit(&Rows::default(), |batch| {
                // The counter changes only the gradients, as a gradient reversal's factor does.
                let loss = model.loss(batch)?;
                ((&loss - loss.detach())? * model.calls() as f64)? + loss.detach()
            })?;
        assert!(model.calls() > STEPS);

        let model = Model::new(Precision::F32)?;
        let trainer = model.trainer(TrainConfig::new(6));
        let trainer = trainer.callback(|_| Ok(ControlFlow::Continue(())));
        trainer.fit(&Rows::default(), |batch| model.loss(batch))?;
        assert!(model.calls() > STEPS);
        Ok(())
    }

    #[test]
    fn a_value_that_changes_after_the_capture_is_an_error() -> Result<()> {
        let model = Model::new(Precision::F32)?;
        let factor = AtomicUsize::new(1);
        let trainer = model.trainer(TrainConfig::new(6).eval_every(20));
        let trainer = trainer.evaluate_with(|| {
            factor.fetch_add(1, Relaxed);
            Ok((0.0, Metrics::new()))
        });
        let outcome = trainer.fit(&Rows::default(), |batch| {
            model.loss(batch)? * factor.load(Relaxed) as f64
        });
        assert_error(outcome, &["outside its batch", "`capture`"]);
        Ok(())
    }

    #[test]
    fn a_captured_run_saves_and_resumes_exactly() -> Result<()> {
        let fit = |config: TrainConfig| {
            let model = Model::new(Precision::F16)?;
            let mut generator = model.generator.clone();
            let trainer = model.trainer(config).part("generator", &mut generator);
            trainer.fit(&Rows::default(), |batch| model.loss(batch))?;
            anyhow::Ok(Vec::from_iter(
                model.vars.all_vars().iter().map(|var| values(var)),
            ))
        };
        let folder = tempfile::tempdir()?;
        let config = TrainConfig::new(6).checkpoint(folder.path()).save_every(7);
        fit(config.clone().stop_after(25))?;
        assert_eq!(fit(config)?, fit(TrainConfig::new(6).capture(false))?);
        Ok(())
    }

    #[test]
    fn a_bad_token_in_a_replay_is_named_and_the_run_is_saved() -> Result<()> {
        let model = Model::new(Precision::Bf16)?;
        let folder = tempfile::tempdir()?;
        let rows = Rows {
            bad_step: Some(20),
            ..Rows::default()
        };
        let trainer = model.trainer(TrainConfig::new(6).checkpoint(folder.path()));
        let outcome = trainer.fit(&rows, |batch| model.loss(batch));
        assert_error(outcome, &["99", "was saved"]);
        assert_eq!(
            checkpoint::Manager::open(folder.path(), 3)?.steps()?.len(),
            1
        );
        for var in model.vars.all_vars() {
            assert!(values(&var).iter().all(|value| value.is_finite()));
        }
        Ok(())
    }
}
