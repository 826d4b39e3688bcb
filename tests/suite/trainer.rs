//! The trainer and its data sets, against loops that are written out by hand.

use crate::jobs::{config, in_threads};
use crate::support::*;
use anyhow::Result;
use candle_apex::amp::{MixedVarMap, Precision};
use candle_apex::data::{Batch, Dataset, Fingerprint, Request, TensorDataset};
use candle_apex::distributed::World;
use candle_apex::loss::mse;
use candle_apex::nn::{self, BatchNorm};
use candle_apex::optim::{FusedOptimizer, FusedSgd, SgdConfig};
use candle_apex::train::{Decay, Event, Loss, Outcome, Plan, StopRequest, TrainConfig, Trainer};
use candle_apex::{Generator, Linear, checkpoint, ops};
use candle_core::DType::F32;
use candle_core::{Device, Module, ModuleT, Tensor};
use std::ops::ControlFlow;
use std::path::Path;

on_each_device!(
    every_target_counts_alike_in_any_split,
    a_resumed_run_has_the_bits_of_one_that_never_stopped,
    an_evaluation_covers_each_item_once_and_the_best_weights_are_kept,
);

const CPU: &Device = &Device::Cpu;

type Built = candle_core::Result<Vec<Box<dyn FusedOptimizer>>>;

fn alone(device: &Device) -> Result<World> {
    Ok(World::threads(1, config(device))?.remove(0))
}

fn plain_sgd(vars: &MixedVarMap, plan: &Plan) -> Built {
    let config = SgdConfig::new(plan.lr).keep_settings(true);
    Ok(vec![Box::new(FusedSgd::for_vars(vars, config)?)])
}

/// Item `i` has the input `i + 1` and `i % 3` targets, all of which are zero.
struct Ragged(usize);

impl Dataset for Ragged {
    fn len(&self) -> usize {
        self.0
    }

    fn batch(&self, request: &Request) -> candle_core::Result<Batch> {
        let indexes = request.indexes();
        let counts: Vec<usize> = indexes.iter().map(|index| index % 3).collect();
        let inputs = Tensor::from_iter(indexes.iter().map(|&index| index as f32 + 1.0), CPU)?;
        let weights = Tensor::from_iter(counts.iter().map(|&count| count as f32), CPU)?;
        Batch::new([inputs.unsqueeze(1)?, weights.unsqueeze(1)?])?.with_targets_by_row(counts)
    }
}

/// The mean of `weight · input` over the targets. It is NaN for a batch that has none.
fn ragged_loss(layer: &Linear, batch: &Batch) -> candle_core::Result<Loss> {
    let total = (layer.forward(&batch[0])? * &batch[1])?.sum_all()?;
    let mean = (total / batch[1].sum_all()?)?;
    Ok(Loss::from(mean.clone()).metric("twice", (mean * 2.0)?))
}

/// The mean input over the targets of these items.
fn mean_input(indexes: &[usize]) -> f64 {
    let total: usize = indexes.iter().map(|index| (index + 1) * (index % 3)).sum();
    let targets: usize = indexes.iter().map(|index| index % 3).sum();
    total as f64 / targets as f64
}

#[test]
fn each_epoch_has_every_item_once_in_an_order_of_its_own() {
    for items in [1, 2, 5, 16, 17, 1000, 4097] {
        let epoch = |seed, step| Request::for_step(seed, step, 0..items, items, items).indexes();
        let mut sorted = epoch(0, 2);
        sorted.sort();
        assert_eq!(sorted, Vec::from_iter(0..items));
        if items >= 16 {
            assert_ne!(epoch(0, 1), epoch(0, 2));
            assert_ne!(epoch(0, 1), epoch(1, 1));
        }
    }
    // Over many seeds, each of 10 items comes first about 500 times, with a deviation of 21.
    let mut firsts = [0; 10];
    for seed in 0..5000 {
        firsts[Request::for_step(seed, 1, 0..1, 1, 10).indexes()[0]] += 1;
    }
    assert!(
        firsts.iter().all(|count| (400..600).contains(count)),
        "{firsts:?}"
    );
}

fn every_target_counts_alike_in_any_split(device: &Device) -> Result<()> {
    const LR: f64 = 0.01;
    let mut expected = 1.0;
    for step in 1..=5 {
        expected -= LR * mean_input(&Request::for_step(0, step, 0..6, 6, 14).indexes());
    }
    for (ranks, micro_batches) in [(1, 1), (1, 4), (1, 6), (2, 1), (3, 2)] {
        let weights = in_threads(ranks, device, |world| {
            let (vars, layer) = scalar_model("weight", 1.0, world.device())?;
            let config = TrainConfig::new(6)
                .epochs(2)
                .lr(LR)
                .micro_batches(micro_batches);
            Trainer::new(&world, &vars, config)
                .optimizers(|plan| plain_sgd(&vars, plan))
                .fit(&Ragged(14), |batch| ragged_loss(&layer, batch))?;
            Ok(values(layer.weight())[0])
        })?;
        let what = format!("{ranks} ranks and {micro_batches} micro-batches");
        assert_within(&weights, &vec![expected; ranks], (1e-5, 1e-6), &what);
    }
    Ok(())
}

fn an_evaluation_covers_each_item_once_and_the_best_weights_are_kept(
    device: &Device,
) -> Result<()> {
    let held_out_mean = mean_input(&Vec::from_iter(0..11));
    for ranks in [1, 3] {
        let folder = tempfile::tempdir()?;
        in_threads(ranks, device, |world| {
            let (mut vars, layer) = scalar_model("weight", 1.0, world.device())?;
            let config = TrainConfig::new(6)
                .steps(5)
                .eval_every(2)
                .checkpoint(folder.path());
            let mut evaluations = Vec::new();
            // Training raises the weight, and so the evaluation's loss. The first one is the best.
            let falling = |batch: &Batch| layer.forward(&batch[0])?.mean_all()?.neg();
            Trainer::new(&world, &vars, config)
                .evaluate(&Ragged(11), |batch| ragged_loss(&layer, batch))
                .callback(|event| {
                    if let Event::Evaluation(evaluation) = event {
                        evaluations.push((evaluation.clone(), values(layer.weight())[0]));
                    }
                    Ok(ControlFlow::Continue(()))
                })
                .fit_mut(&Ragged(14), falling)?;

            let steps = evaluations.iter().map(|(evaluation, _)| evaluation.step);
            assert_eq!(Vec::from_iter(steps), [2, 4, 5]);
            for (evaluation, weight) in &evaluations {
                let found = [evaluation.loss, evaluation.metrics["twice"] / 2.0];
                assert_within(
                    &found,
                    &[weight * held_out_mean; 2],
                    (1e-5, 1e-6),
                    "the loss",
                );
            }
            checkpoint::load_partial(
                folder.path().join("best.safetensors"),
                &mut [("model", &mut vars)],
            )?;
            assert_eq!(values(layer.weight()), [evaluations[0].1]);
            Ok(())
        })?;
    }
    Ok(())
}

/// A model with running statistics, and with dropout from a batch's generator and from its own.
struct Noisy {
    vars: MixedVarMap,
    first: Linear,
    norm: BatchNorm,
    last: Linear,
    generator: Generator,
}

impl Noisy {
    fn new(device: &Device) -> Result<Self> {
        let vars = MixedVarMap::new(Precision::F32);
        let vb = vars.var_builder(device);
        Ok(Self {
            first: nn::linear(4, 8, vb.pp("first"))?,
            norm: nn::batch_norm(8, 1e-5, vb.pp("norm"))?,
            last: nn::linear(8, 1, vb.pp("last"))?,
            generator: Generator::new(5),
            vars: vars.clone(),
        })
    }

    fn loss(&self, batch: &Batch) -> candle_core::Result<Tensor> {
        let hidden = self.norm.forward_t(&self.first.forward(&batch[0])?, true)?;
        let hidden = ops::dropout(&hidden, 0.2, &batch.generator())?;
        let hidden = ops::dropout(&hidden, 0.2, &self.generator)?;
        mse(&self.last.forward(&hidden)?, &batch[1])
    }

    fn fit(&self, world: &World, config: TrainConfig) -> Result<Outcome> {
        let mut generator = self.generator.clone();
        let trainer = Trainer::new(world, &self.vars, config).part("generator", &mut generator);
        Ok(trainer.fit(&points(0)?, |batch| self.loss(batch))?)
    }

    fn numbers(&self) -> Vec<f64> {
        self.vars
            .all_vars()
            .iter()
            .flat_map(|var| values(var))
            .collect()
    }
}

fn points(seed: u64) -> Result<TensorDataset> {
    Ok(TensorDataset::new([
        random(&[20, 4], seed, F32, CPU)?,
        random(&[20, 1], 9, F32, CPU)?,
    ])?)
}

fn a_resumed_run_has_the_bits_of_one_that_never_stopped(device: &Device) -> Result<()> {
    let world = alone(device)?;
    let folder = tempfile::tempdir()?;
    let path = |name| folder.path().join(name);
    let config = TrainConfig::new(8).micro_batches(2);
    let whole = Noisy::new(world.device())?;
    whole.fit(
        &world,
        config.clone().steps(9).lr(0.01).metrics(path("whole")),
    )?;

    let config = config
        .checkpoint(path("saved"))
        .save_every(2)
        .metrics(path("parts"));
    let first_part = config.clone().steps(9).lr(0.01).stop_after(5);
    assert_eq!(
        Noisy::new(world.device())?.fit(&world, first_part)?,
        Outcome::Paused
    );
    let resumed = Noisy::new(world.device())?;
    assert_eq!(resumed.fit(&world, config)?, Outcome::Finished);
    assert_exact(&resumed.numbers(), &whole.numbers());
    assert_eq!(
        std::fs::read_to_string(path("parts"))?,
        std::fs::read_to_string(path("whole"))?
    );
    Ok(())
}

fn saved_steps(folder: &Path) -> Result<Vec<u64>> {
    Ok(checkpoint::Manager::open(folder, 3)?.steps()?)
}

#[test]
fn a_resume_with_other_data_or_settings_is_refused() -> Result<()> {
    let world = alone(CPU)?;
    let folder = tempfile::tempdir()?;
    let model = Noisy::new(CPU)?;
    let fit = |rows: usize, seed: u64, data: &TensorDataset, width: usize| {
        let config = TrainConfig::new(rows)
            .seed(seed)
            .steps(2)
            .checkpoint(folder.path());
        let mut fingerprint = Fingerprint::default();
        fingerprint.add_setting("the width", width);
        let trainer = Trainer::new(&world, &model.vars, config).fingerprint(fingerprint);
        trainer.fit(data, |batch| model.loss(batch))
    };
    fit(4, 0, &points(0)?, 8)?;
    assert_error(
        fit(5, 0, &points(0)?, 8),
        &["the batch size was 4, and is now 5", "`checkpoint`"],
    );
    assert_error(fit(4, 1, &points(0)?, 8), &["`seed` 0", "`seed` 1"]);
    assert_error(fit(4, 0, &points(1)?, 8), &["20 items (CRC"]);
    assert_error(
        fit(4, 0, &points(0)?, 9),
        &["the width was 8, and is now 9"],
    );
    Ok(())
}

#[test]
fn a_healthy_run_is_saved_however_it_ends_and_a_diverged_one_is_not() -> Result<()> {
    let world = alone(CPU)?;
    for ending in ["callback", "request", "error", "divergence"] {
        let folder = tempfile::tempdir()?;
        let (vars, layer) = scalar_model("weight", 1.0, CPU)?;
        let request = StopRequest::default();
        let config = TrainConfig::new(6)
            .steps(9)
            .save_every(2)
            .checkpoint(folder.path())
            .stop_request(request.clone());
        let done = std::cell::Cell::new(0);
        let outcome = Trainer::new(&world, &vars, config)
            .callback(|event| {
                if let Event::Step(step) = event {
                    done.set(step.step);
                }
                match (done.get(), ending) {
                    (3, "callback") => return Ok(ControlFlow::Break(())),
                    (3, "request") => request.request(),
                    _ => {}
                }
                Ok(ControlFlow::Continue(()))
            })
            .fit_mut(&Ragged(14), |batch| match (done.get(), ending) {
                (3.., "error") => candle_core::bail!("no memory"),
                (3.., "divergence") => layer.forward(&batch[0])?.mean_all()? * f64::NAN,
                _ => layer.forward(&batch[0])?.mean_all(),
            });
        match ending {
            "callback" => assert_eq!(outcome?, Outcome::Finished),
            "request" => assert_eq!(outcome?, Outcome::Interrupted),
            "error" => assert_error(outcome, &["step 3 was saved", "no memory"]),
            _ => assert_error(outcome, &["has diverged", "a lower `lr`"]),
        }
        let expected: &[u64] = if ending == "divergence" {
            &[2]
        } else {
            &[2, 3]
        };
        assert_eq!(saved_steps(folder.path())?, expected, "{ending}");
    }
    Ok(())
}

#[test]
fn a_diverged_run_that_an_error_ends_is_not_saved() -> Result<()> {
    let world = alone(CPU)?;
    let folder = tempfile::tempdir()?;
    let (vars, layer) = scalar_model("weight", 1e6, CPU)?;
    let config = TrainConfig::new(2)
        .steps(9)
        .warm_up(20)
        .max_loss(100.0)
        .checkpoint(folder.path());
    let mut calls = 0;
    let outcome = Trainer::new(&world, &vars, config).fit_mut(&Ragged(14), |batch| {
        calls += 1;
        if calls == 3 {
            candle_core::bail!("no memory");
        }
        layer.forward(&batch[0])?.mean_all()
    });
    assert_error(outcome, &["has diverged by step 2"]);
    assert_eq!(saved_steps(folder.path())?, [0u64; 0]);
    Ok(())
}

#[test]
fn the_rate_follows_the_schedule() -> Result<()> {
    let world = alone(CPU)?;
    let (vars, layer) = scalar_model("weight", 1.0, CPU)?;
    let config = TrainConfig::new(6)
        .steps(4)
        .lr(0.5)
        .warm_up(2)
        .decay(Decay::Constant);
    let mut rates = Vec::new();
    Trainer::new(&world, &vars, config)
        .callback(|event| {
            if let Event::Step(step) = event {
                rates.push(step.lr);
            }
            Ok(ControlFlow::Continue(()))
        })
        .fit(&Ragged(14), |batch| layer.forward(&batch[0])?.mean_all())?;
    assert_eq!(rates, [0.25, 0.5, 0.5, 0.5]);
    Ok(())
}

/// A data set whose batches have one row, or that panics if it has 13 items.
struct Faulty(usize);

impl Dataset for Faulty {
    fn len(&self) -> usize {
        self.0
    }

    fn batch(&self, _: &Request) -> candle_core::Result<Batch> {
        assert!(self.0 != 13, "unlucky");
        Batch::new([Tensor::zeros((1, 1), F32, CPU)?])
    }
}

#[test]
fn bad_settings_and_bad_data_are_named() -> Result<()> {
    let world = alone(CPU)?;
    let (vars, layer) = scalar_model("weight", 1.0, CPU)?;
    let fit = |config: TrainConfig, data: &dyn Dataset| {
        Trainer::new(&world, &vars, config).fit(data, |batch| layer.forward(&batch[0])?.mean_all())
    };
    let config = || TrainConfig::new(2);
    assert_error(fit(TrainConfig::new(0), &Ragged(4)), &["`batch_size` is 0"]);
    assert_error(
        fit(config().micro_batches(3), &Ragged(4)),
        &["`micro_batches` is 3"],
    );
    assert_error(
        fit(config().steps(1).epochs(1), &Ragged(4)),
        &["`steps`", "`epochs`"],
    );
    assert_error(
        fit(config().stop_after(1), &Ragged(4)),
        &["`stop_after`", "`checkpoint`"],
    );
    assert_error(fit(config().lr(f64::NAN), &Ragged(4)), &["NaN"]);
    assert_error(fit(config(), &Ragged(0)), &["is empty"]);
    assert_error(fit(config(), &Faulty(4)), &["1 rows for a request of 2"]);
    assert_error(fit(config(), &Faulty(13)), &["panicked", "unlucky"]);
    assert_eq!(values(layer.weight()), [1.0]);

    let unequal = [Tensor::zeros(2, F32, CPU)?, Tensor::zeros(3, F32, CPU)?];
    assert_error(TensorDataset::new(unequal), &["[[2], [3]]"]);
    Ok(())
}
