//! The objectives within the trainer: across ranks, over a resume, and when something fails.

use crate::decoders::{config_of, fixture, pretrained};
use crate::jobs::{config, in_threads, outcomes};
use crate::objectives_against_trl::{END, pairs, ratings};
use crate::split_run::alone;
use crate::support::*;
use anyhow::Result;
use candle_apex::amp::{MixedVarMap, Precision};
use candle_apex::checkpoint::Manager;
use candle_apex::data::{Sequence, Task};
use candle_apex::distributed::{ShardConfig, World};
use candle_apex::lora::{Lora, LoraConfig};
use candle_apex::models::{Decoder, DecoderClassifier, SamplingConfig};
use candle_apex::train::{
    Distillation, Dpo, Event, Grpo, Kto, Metrics, Objective, RewardModel, Sample, TrainConfig,
    Trainer, evaluate_objective,
};
use candle_core::Device;
use std::ops::ControlFlow;
use std::sync::mpsc;

on_each_device!(
    each_is_the_same_however_it_is_spread_and_resumed,
    the_base_of_adapters_is_a_reference,
    grpo_raises_its_reward,
    equal_rewards_and_unfinished_answers_change_nothing,
    a_reward_that_fails_ends_the_run_after_a_save,
    bad_settings_are_refused,
);

/// The loss and the metrics of each step.
type Log = Vec<(f64, Metrics)>;

fn fit<O: Objective>(trainer: Trainer, objective: &O, examples: &[O::Example]) -> Result<Log> {
    let (sender, log) = mpsc::channel();
    trainer
        .callback(move |event| {
            if let Event::Step(step) = event {
                sender.send((step.loss, step.metrics.clone())).ok();
            }
            Ok(ControlFlow::Continue(()))
        })
        .fit_objective(objective, examples)?;
    Ok(log.try_iter().collect())
}

/// Each task wants a token of its own.
fn tasks() -> Vec<Task<u32>> {
    let task_of = |token: u32| Task {
        prompt: vec![token; token as usize % 3 + 1],
        data: 5 + token % 2,
    };
    (8..14).map(task_of).collect()
}

fn share_of_wanted_tokens(samples: &[Sample<u32>]) -> candle_core::Result<Vec<f64>> {
    let mut rewards = Vec::new();
    for sample in samples {
        let tokens = &sample.completion.tokens;
        let wanted = tokens.iter().filter(|&&token| token == sample.task.data);
        rewards.push(wanted.count() as f64 / tokens.len() as f64);
    }
    Ok(rewards)
}

fn sampling() -> SamplingConfig {
    SamplingConfig::new(6).stop_tokens(vec![END])
}

fn train(name: &str, world: &World, config: TrainConfig, is_sharded: bool) -> Result<Log> {
    let device = world.device();
    let vars = MixedVarMap::new(Precision::F32);
    if is_sharded {
        vars.shard_weights(world, ShardConfig::default())?;
    }
    let trainer = Trainer::new(world, &vars, config);
    if name == "reward" {
        let family = config_of("qwen2")?;
        let build =
            || DecoderClassifier::new(&family, family.sizes().width, 1, vars.var_builder(device));
        let (scorer, _) = family
            .import()
            .partial(true)
            .build(fixture("qwen2"), &vars, build)?;
        return fit(trainer, &RewardModel::new(&scorer), &pairs()?);
    }
    let policy = pretrained("qwen3", &vars, device)?.with_recomputation();
    let other = pretrained("qwen2", &MixedVarMap::new(Precision::F32), device)?;
    match name {
        "dpo" => fit(trainer, &Dpo::new(&policy, &other), &pairs()?),
        "kto" => fit(trainer, &Kto::new(&policy, &other), &ratings()?),
        "distillation" => {
            let sequences = Vec::from_iter(pairs()?.into_iter().map(|pair| pair.chosen));
            let objective = Distillation::new(&policy, &other).sampling(Some(sampling()));
            fit(trainer, &objective, &sequences)
        }
        _ => {
            let objective = Grpo::new(&policy, sampling(), share_of_wanted_tokens);
            fit(trainer, &objective.reference(&other, 0.1), &tasks())
        }
    }
}

fn numbers(log: &Log) -> Vec<f64> {
    let mut numbers = Vec::new();
    for (loss, metrics) in log {
        numbers.push(*loss);
        numbers.extend(metrics.values());
    }
    numbers
}

fn each_is_the_same_however_it_is_spread_and_resumed(device: &Device) -> Result<()> {
    let config = TrainConfig::new(4).steps(5).lr(2e-3);
    for name in ["dpo", "kto", "reward", "distillation", "grpo"] {
        let expected = train(name, &alone(device)?, config.clone(), false)?;
        assert_ne!(expected[0].0, expected[4].0);
        for is_sharded in [false, true] {
            let spread = |world| train(name, &world, config.clone().micro_batches(2), is_sharded);
            for log in in_threads(2, device, spread)? {
                assert_within(&numbers(&log), &numbers(&expected), (1e-3, 2e-5), name);
            }
        }

        let folder = tempfile::tempdir()?;
        let saving = config.clone().checkpoint(folder.path()).save_every(1);
        let mut log = train(name, &alone(device)?, saving.clone().stop_after(2), false)?;
        log.extend(train(name, &alone(device)?, saving, false)?);
        assert_eq!(log, expected, "{name}");
    }
    Ok(())
}

fn the_base_of_adapters_is_a_reference(device: &Device) -> Result<()> {
    let world = alone(device)?;
    let device = world.device();
    let mut logs = Vec::new();
    for shares_weights in [true, false] {
        let vars = MixedVarMap::new(Precision::F32);
        let adapters = LoraConfig::new(2, ["q_proj", "down_proj"]).dropout(0.1);
        let (policy, lora) = Lora::build(adapters, &vars, || pretrained("qwen2", &vars, device))?;
        let trainer =
            || Trainer::new(&world, &vars, TrainConfig::new(4).steps(8).lr(0.02)).lora(&lora);

        let same = Decoder::new(&config_of("qwen2")?, vars.var_builder(device))?;
        assert_error(
            fit(trainer(), &Dpo::new(&policy, &same), &pairs()?),
            &["Lora::base"],
        );

        let reference = if shares_weights {
            Decoder::new(&config_of("qwen2")?, lora.base()?.var_builder(device))?
        } else {
            pretrained("qwen2", &MixedVarMap::new(Precision::F32), device)?
        };
        logs.push(fit(trainer(), &Dpo::new(&policy, &reference), &pairs()?)?);
    }
    assert_within(&[logs[0][0].0], &[2f64.ln()], (1e-5, 0.0), "the first loss");
    assert!(logs[0][7].1["margin"] > 0.02, "{logs:?}");
    assert_within(
        &numbers(&logs[0])[6..],
        &numbers(&logs[1])[6..],
        (1e-4, 1e-6),
        "the log",
    );
    Ok(())
}

fn grpo_raises_its_reward(device: &Device) -> Result<()> {
    let world = alone(device)?;
    let device = world.device();
    let vars = MixedVarMap::new(Precision::F32);
    let policy = pretrained("qwen2", &vars, device)?;
    let objective = Grpo::new(&policy, sampling(), share_of_wanted_tokens);
    let config = TrainConfig::new(6).steps(40).lr(0.02);
    let reward =
        || anyhow::Ok(evaluate_objective(&world, &config, &objective, &tasks())?.1["reward"]);

    assert!(reward()? < 0.2);
    let log = fit(
        Trainer::new(&world, &vars, config.clone()),
        &objective,
        &tasks(),
    )?;
    assert!(reward()? > 0.45, "{log:?}");
    assert!(log.iter().all(|(_, metrics)| metrics["sampler_gap"] < 1e-4));
    Ok(())
}

fn equal_rewards_and_unfinished_answers_change_nothing(device: &Device) -> Result<()> {
    let world = alone(device)?;
    let device = world.device();
    let vars = MixedVarMap::new(Precision::F32);
    let policy = pretrained("qwen2", &vars, device)?;
    let before = values(&vars.master("lm_head.weight")?);
    let mut sample_count = 0;
    let constant = |samples: &[Sample<u32>]| {
        sample_count += samples.len();
        Ok(vec![0.1; samples.len()])
    };
    let objective = Grpo::new(&policy, SamplingConfig::new(3), constant).group_size(3);
    let config = TrainConfig::new(2).steps(2).weight_decay(0.0);
    for (loss, metrics) in fit(Trainer::new(&world, &vars, config), &objective, &tasks())? {
        assert_eq!(loss, 0.0);
        let names = [
            "reward",
            "reward_std",
            "flat_groups",
            "length",
            "unfinished",
        ];
        assert_exact(&names.map(|name| metrics[name]), &[0.1, 0.0, 1.0, 3.0, 1.0]);
    }
    assert_eq!(values(&vars.master("lm_head.weight")?), before);
    drop(objective);
    assert_eq!(sample_count, 2 * 2 * 3);
    Ok(())
}

fn a_reward_that_fails_ends_the_run_after_a_save(device: &Device) -> Result<()> {
    for ranks in [1, 2] {
        let folder = tempfile::tempdir()?;
        let errors = outcomes(ranks, config(device), |world| {
            let vars = MixedVarMap::new(Precision::F32);
            let policy = pretrained("qwen2", &vars, world.device())?;
            let mut calls = 0;
            let reward = |samples: &[Sample<u32>]| {
                calls += 1;
                let fails = calls == 3 && world.rank() == ranks - 1;
                Ok(vec![if fails { f64::NAN } else { 1.0 }; samples.len()])
            };
            let config = TrainConfig::new(2).steps(5).checkpoint(folder.path());
            fit(
                Trainer::new(&world, &vars, config),
                &Grpo::new(&policy, sampling(), reward),
                &tasks(),
            )
        })?;
        for error in errors {
            assert_error(error, &["step 2 was saved", "a reward is NaN"]);
        }
        assert_eq!(Manager::open(folder.path(), 1)?.steps()?, [2]);
    }
    Ok(())
}

fn bad_settings_are_refused(device: &Device) -> Result<()> {
    let world = alone(device)?;
    let device = world.device();
    let vars = MixedVarMap::new(Precision::F32);
    let policy = pretrained("qwen2", &vars, device)?;
    let other = pretrained("qwen3", &MixedVarMap::new(Precision::F32), device)?;
    let folder = tempfile::tempdir()?;
    let trainer = || Trainer::new(&world, &vars, TrainConfig::new(2).checkpoint(folder.path()));
    let pairs = pairs()?;

    assert_error(
        fit(trainer(), &Dpo::new(&policy, &policy), &pairs),
        &["the same weights"],
    );
    assert_error(
        fit(trainer(), &Dpo::new(&policy, &other).beta(0.0), &pairs),
        &["beta is 0"],
    );
    assert_error(fit(trainer(), &Dpo::new(&policy, &other), &[]), &["empty"]);
    let grpo = |sampling| Grpo::new(&policy, sampling, |_| Ok(vec![1.0]));
    assert_error(
        fit(trainer(), &grpo(sampling()), &tasks()),
        &["1 numbers for 16 samples"],
    );
    assert_error(
        fit(trainer(), &grpo(sampling()).group_size(1), &tasks()),
        &["group_size is 1"],
    );
    assert_error(
        fit(trainer(), &grpo(sampling().temperature(0.0)), &tasks()),
        &["temperature 0"],
    );
    assert_error(Sequence::new(&[], &[1]), &["prompt is empty"]);
    assert_error(Sequence::new(&[1], &[]), &["answer is empty"]);

    fit(trainer(), &Dpo::new(&policy, &other), &pairs)?;
    assert_error(
        fit(trainer(), &Dpo::new(&policy, &other).beta(0.2), &pairs),
        &["beta 0.1", "beta 0.2"],
    );
    Ok(())
}
