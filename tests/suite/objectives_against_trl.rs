//! The objectives against TRL, on the results of `tests/fixtures/record_objectives.py`.

use crate::decoders::{assert_near, config_of, fixture, pretrained};
use crate::split_run::alone;
use crate::support::*;
use anyhow::Result;
use candle_apex::amp::{MixedVarMap, Precision};
use candle_apex::data::{Pair, Rating, Sequence};
use candle_apex::distributed::World;
use candle_apex::models::{Completion, Decoder, DecoderClassifier, SamplingConfig};
use candle_apex::optim::{FusedSgd, SgdConfig};
use candle_apex::train::{
    Distillation, Dpo, Draw, Event, Group, Grpo, Kto, Loss, Objective, RewardModel, TrainConfig,
    Trainer,
};
use candle_core::{Device, Tensor};
use serde_json::Value;
use std::collections::HashMap;
use std::ops::ControlFlow;

on_each_device!(dpo, kto, reward_model, distillation, grpo);

const FOLDER: &str = "tests/fixtures/objectives";
/// The token that ends each answer.
pub const END: u32 = 2;

fn examples() -> Result<Value> {
    Ok(serde_json::from_slice(&std::fs::read(format!(
        "{FOLDER}/examples.json"
    ))?)?)
}

pub fn pairs() -> Result<Vec<Pair>> {
    let rows: Vec<[Vec<u32>; 3]> = serde_json::from_value(examples()?["pairs"].take())?;
    let mut pairs = Vec::new();
    for [prompt, chosen, rejected] in rows {
        pairs.push(Pair {
            chosen: Sequence::new(&prompt, &chosen)?,
            rejected: Sequence::new(&prompt, &rejected)?,
        });
    }
    Ok(pairs)
}

pub fn ratings() -> Result<Vec<Rating>> {
    let labels: Vec<bool> = serde_json::from_value(examples()?["labels"].take())?;
    let mut ratings = Vec::new();
    for (pair, is_good) in pairs()?.into_iter().zip(labels) {
        let sequence = pair.rejected;
        ratings.push(Rating { sequence, is_good });
    }
    Ok(ratings)
}

fn recorded(name: &str, device: &Device) -> Result<HashMap<String, Tensor>> {
    Ok(candle_core::safetensors::load(
        format!("{FOLDER}/{name}.safetensors"),
        device,
    )?)
}

fn model(family: &str, device: &Device) -> Result<(Decoder, MixedVarMap)> {
    let vars = MixedVarMap::new(Precision::F32);
    Ok((pretrained(family, &vars, device)?, vars))
}

/// Takes one step of plain SGD on all examples, in two micro-batches. It must report the recorded
/// loss and metrics, and move each weight by the recorded gradient.
fn assert_step<O: Objective>(
    name: &str,
    objective: &O,
    examples: &[O::Example],
    vars: &MixedVarMap,
    world: &World,
) -> Result<()> {
    let mut before = HashMap::new();
    for weight in vars.names() {
        before.insert(weight.clone(), vars.master(&weight)?.copy()?);
    }
    let mut steps = Vec::new();
    let config = TrainConfig::new(examples.len()).steps(1).micro_batches(2);
    Trainer::new(world, vars, config)
        .optimizers(|_| {
            Ok(vec![Box::new(FusedSgd::for_vars(
                vars,
                SgdConfig::new(1.0),
            )?)])
        })
        .callback(|event| {
            if let Event::Step(step) = event {
                steps.push(step.clone());
            }
            Ok(ControlFlow::Continue(()))
        })
        .fit_objective(objective, examples)?;

    let expected = recorded(name, world.device())?;
    assert_within(
        &[steps[0].loss],
        &values(&expected["loss"]),
        (1e-4, 0.0),
        name,
    );
    for (key, value) in &expected {
        if let Some(metric) = key.strip_prefix("metric.") {
            let what = format!("{name}: {metric}");
            assert_within(
                &[steps[0].metrics[metric]],
                &values(value),
                (1e-4, 1e-6),
                &what,
            );
        }
    }
    for (weight, before) in before {
        let gradient = &expected[&format!("grad.{weight}")];
        let moved = (before - vars.master(&weight)?)?;
        assert_near(&moved, gradient, 1e-3, &format!("{name}: {weight}"));
    }
    Ok(())
}

fn dpo(device: &Device) -> Result<()> {
    let world = alone(device)?;
    let device = world.device();
    let (policy, vars) = model("qwen2", device)?;
    let (reference, _) = model("qwen3", device)?;
    assert_step(
        "dpo",
        &Dpo::new(&policy, &reference).beta(0.3),
        &pairs()?,
        &vars,
        &world,
    )
}

fn kto(device: &Device) -> Result<()> {
    let world = alone(device)?;
    let device = world.device();
    for [name, policy, reference] in [
        ["kto", "qwen2", "qwen3"],
        ["kto_reversed", "qwen3", "qwen2"],
    ] {
        let (policy, vars) = model(policy, device)?;
        let (reference, _) = model(reference, device)?;
        let objective = Kto::new(&policy, &reference)
            .beta(0.3)
            .good_weight(1.5)
            .bad_weight(0.7);
        let listed = ratings()?;
        let order = values(&recorded(name, device)?["order"]);
        let ratings = Vec::from_iter(order.iter().map(|&index| listed[index as usize].clone()));
        assert_step(name, &objective, &ratings, &vars, &world)?;
    }
    Ok(())
}

fn reward_model(device: &Device) -> Result<()> {
    let world = alone(device)?;
    let device = world.device();
    let config = config_of("qwen2")?;
    let vars = MixedVarMap::new(Precision::F32);
    let scorer =
        DecoderClassifier::new(&config, config.sizes().width, 1, vars.var_builder(device))?;
    config
        .import()
        .partial(true)
        .load(fixture("qwen2"), &vars)?;
    vars.set("score.weight", &recorded("reward", device)?["score"])?;
    let objective = RewardModel::new(&scorer).pad_token(Some(END));
    assert_step("reward", &objective, &pairs()?, &vars, &world)
}

fn distillation(device: &Device) -> Result<()> {
    let world = alone(device)?;
    let device = world.device();
    let sequences = Vec::from_iter(pairs()?.into_iter().map(|pair| pair.chosen));
    for beta in [0.0, 0.3, 1.0] {
        let (student, vars) = model("qwen2", device)?;
        let (teacher, _) = model("qwen3", device)?;
        let objective = Distillation::new(&student, &teacher)
            .beta(beta)
            .temperature(1.5);
        assert_step(
            &format!("distillation_{beta}"),
            &objective,
            &sequences,
            &vars,
            &world,
        )?;
    }
    Ok(())
}

/// GRPO's loss, on groups that were sampled elsewhere.
struct GivenGroups<'a>(Grpo<'a, ()>);

impl Objective for GivenGroups<'_> {
    type Example = Group;
    type Row = Group;

    fn describe(&self, _: &[Group]) -> String {
        "given groups".into()
    }

    fn prepare(&self, draw: &Draw<Group>) -> candle_core::Result<Vec<Group>> {
        Ok(draw.examples().cloned().collect())
    }

    fn targets(&self, group: &Group) -> usize {
        self.0.targets(group)
    }

    fn loss(&self, groups: &[Group]) -> candle_core::Result<Loss> {
        self.0.loss(groups)
    }
}

/// The three answers that TRL has sampled for each prompt.
fn recorded_groups(name: &str) -> Result<Vec<Group>> {
    let tensors = recorded(name, &Device::Cpu)?;
    let log_probs: Vec<Vec<f32>> = tensors["log_probs"].to_vec2()?;
    let mut completions = Vec::new();
    for (padded, log_probs) in tensors["answers"].to_vec2::<i64>()?.iter().zip(log_probs) {
        let mut completion = Completion::default();
        completion
            .tokens
            .extend(padded.iter().filter_map(|&token| u32::try_from(token).ok()));
        completion.log_probs = log_probs[..completion.tokens.len()].into();
        completion.is_stopped = completion.tokens.last() == Some(&END);
        completions.push(completion);
    }
    let rewards = values(&tensors["rewards"]);
    let mut groups = Vec::new();
    for (index, pair) in pairs()?.iter().enumerate() {
        let own = 3 * index..3 * index + 3;
        groups.push(Group::new(
            pair.chosen.prompt(),
            &completions[own.clone()],
            &rewards[own],
        )?);
    }
    Ok(groups)
}

fn grpo(device: &Device) -> Result<()> {
    let world = alone(device)?;
    let device = world.device();
    for name in ["grpo", "grpo_with_reference"] {
        let (policy, vars) = model("qwen2", device)?;
        let sampling = SamplingConfig::new(9).temperature(1.5);
        let mut objective = Grpo::new(&policy, sampling, |_| unreachable!("nothing is sampled"));
        if name == "grpo_with_reference" {
            objective = objective.reference(&model("qwen3", device)?.0, 0.2);
        }
        assert_step(
            name,
            &GivenGroups(objective),
            &recorded_groups(name)?,
            &vars,
            &world,
        )?;
    }
    Ok(())
}
