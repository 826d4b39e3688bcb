//! Mixtures of experts, against a dense sum over all experts in f64.

use crate::decoders::assert_near;
use crate::oracle::{compare_chain, inputs};
use crate::support::*;
use anyhow::Result;
use candle_apex::amp::{LossScaler, MixedVarMap, Precision};
use candle_apex::moe::{Experts, MixtureOfExperts, MoeConfig, Routing, balance_loss, loads};
use candle_apex::optim::{AdamConfig, FusedAdam, FusedMuon, MuonConfig};
use candle_core::{DType, Device, Tensor, Var};
use candle_nn::{Optimizer, VarBuilder};
use rand::SeedableRng;
use rand::rngs::StdRng;
use std::collections::HashMap;

on_each_device!(
    experts_give_the_dense_sum,
    the_balancing_loss_has_its_formula,
    a_router_that_overflows_skips_the_step,
    muon_takes_each_expert_as_a_matrix,
    bad_settings_are_refused,
);

const WIDTH: usize = 24;
const EXPERT_WIDTH: usize = 8;
const EXPERTS: usize = 5;

/// Runs [`Experts`] on the input, the picks' weights, and the two stacks.
fn ours(tensors: &[Tensor], picks: &[Vec<u32>]) -> candle_core::Result<Tensor> {
    let [xs, weights, gate_up, down] = tensors else {
        unreachable!("there are four tensors")
    };
    let device = xs.device();
    let config = MoeConfig::new(WIDTH, EXPERT_WIDTH, EXPERTS, weights.dim(1)?);
    let stacks = HashMap::from([
        ("gate_up_proj".into(), gate_up.clone()),
        ("down_proj".into(), down.clone()),
    ]);
    let experts = Experts::new(config, VarBuilder::from_tensors(stacks, xs.dtype(), device))?;
    let logits = Tensor::zeros((picks.len(), EXPERTS), DType::F32, device)?;
    let mut routing = Routing::new(&config, &logits, None)?;
    routing.experts = Tensor::from_vec(picks.concat(), weights.shape(), device)?;
    routing.weights = weights.to_dtype(DType::F32)?;
    experts.forward(xs, &routing)
}

/// Every token goes through every expert, with a weight of 0 for those that it has not picked.
fn dense_sum(tensors: &[Tensor], picks: &[Vec<u32>]) -> candle_core::Result<Tensor> {
    let [xs, weights, gate_up, down] = tensors else {
        unreachable!("there are four tensors")
    };
    let picks = Tensor::from_vec(picks.concat(), weights.shape(), xs.device())?;
    let mut sum = xs.zeros_like()?;
    for expert in 0..EXPERTS {
        let both = xs.matmul(&gate_up.get(expert)?.t()?)?;
        let gate = both.narrow(1, 0, EXPERT_WIDTH)?;
        let up = both.narrow(1, EXPERT_WIDTH, EXPERT_WIDTH)?;
        let result = (gate.silu()? * up)?.matmul(&down.get(expert)?.t()?)?;
        let is_picked = picks.eq(expert as u32)?.to_dtype(DType::F64)?;
        sum = (sum + result.broadcast_mul(&(weights * is_picked)?.sum_keepdim(1)?)?)?;
    }
    Ok(sum)
}

fn experts_give_the_dense_sum(device: &Device) -> Result<()> {
    let mut rng = StdRng::seed_from_u64(0);
    let mut routings = Vec::new();
    for tokens in [1, 7, 63, 64, 65, 127, 128, 129, 257] {
        let mut draw = |among: usize, picks: usize| {
            let mut routing = Vec::new();
            for _ in 0..tokens {
                let picked = rand::seq::index::sample(&mut rng, among, picks);
                routing.push(Vec::from_iter(picked.iter().map(|expert| expert as u32)));
            }
            routing
        };
        // In the second routing, two experts get no token. In the last, one gets all.
        routings.extend([draw(EXPERTS, 2), draw(3, 2), draw(EXPERTS, EXPERTS)]);
        routings.push(vec![vec![3]; tokens]);
    }
    for picks in &routings {
        let shapes: [&[usize]; 4] = [
            &[picks.len(), WIDTH],
            &[picks.len(), picks[0].len()],
            &[EXPERTS, 2 * EXPERT_WIDTH, WIDTH],
            &[EXPERTS, WIDTH, EXPERT_WIDTH],
        ];
        for dtype in DTYPES {
            compare_chain(
                &format!("{} tokens that pick {}", picks.len(), picks[0].len()),
                4,
                &inputs(&shapes, 0.7, dtype, device)?,
                |tensors: &[Tensor]| ours(tensors, picks),
                |tensors: &[Tensor]| dense_sum(tensors, picks),
            )?;
        }
    }
    Ok(())
}

fn the_balancing_loss_has_its_formula(device: &Device) -> Result<()> {
    let scores = [[0.5f32, 0.3, 0.2], [0.1, 0.6, 0.3], [0.2, 0.1, 0.7]];
    let logits = Tensor::new(&scores, device)?.log()?;
    let routing = Routing::new(&MoeConfig::new(4, 4, 3, 2), &logits, None)?;
    assert_eq!(routing.experts.to_vec2::<u32>()?, [[0, 1], [1, 2], [2, 0]]);
    assert_exact(&values(&routing.weights.get(0)?), &[0.625, 0.375]);
    assert_exact(&values(&balance_loss(&routing.totals(None)?)?), &[2.0]);

    let totals = routing.totals(Some(&Tensor::new(&[1u8, 1, 0], device)?))?;
    assert_exact(&values(&loads(&totals)?), &[0.25, 0.5, 0.25]);
    let expected = 3.0 * (0.5 * 0.3 + 1.0 * 0.45 + 0.5 * 0.25);
    assert_exact(&values(&balance_loss(&totals)?), &[expected]);

    let nothing = routing.totals(Some(&Tensor::zeros(3, DType::U8, device)?))?;
    assert_exact(&values(&balance_loss(&nothing)?), &[0.0]);
    Ok(())
}

fn a_router_that_overflows_skips_the_step(device: &Device) -> Result<()> {
    let vars = MixedVarMap::new(Precision::F16);
    let config = MoeConfig::new(WIDTH, EXPERT_WIDTH, EXPERTS, 2);
    let layer = MixtureOfExperts::new(config, vars.var_builder(device))?;
    vars.set(
        "gate.weight",
        &Tensor::full(6e4f32, (EXPERTS, WIDTH), device)?,
    )?;
    let mut optimizer = FusedAdam::for_vars(&vars, AdamConfig::new(0.1))?;
    let mut scaler = LossScaler::for_vars(&vars)?;
    let before = values(&vars.master("experts.down_proj")?);

    let (ys, _) = layer.forward(&Tensor::ones((3, WIDTH), DType::F16, device)?)?;
    let grads = scaler.backward(&ys.to_dtype(DType::F32)?.mean_all()?)?;
    scaler.step(&mut optimizer, &grads)?;
    assert!(scaler.status()?.last_step_skipped);
    assert_eq!(values(&vars.master("experts.down_proj")?), before);
    Ok(())
}

fn muon_takes_each_expert_as_a_matrix(device: &Device) -> Result<()> {
    let vars = MixedVarMap::new(Precision::F32);
    let config = MoeConfig::new(WIDTH, EXPERT_WIDTH, EXPERTS, 2);
    Experts::new(config, vars.var_builder(device).pp("experts"))?;
    let mut on_stacks = FusedMuon::for_vars(&vars, MuonConfig::new(0.05))?;

    let stacks = vars.all_vars();
    let mut matrices = Vec::new();
    for stack in &stacks {
        for expert in 0..EXPERTS {
            matrices.push(Var::from_tensor(&stack.detach().get(expert)?.copy()?)?);
        }
    }
    let mut on_matrices = FusedMuon::new(matrices.clone(), MuonConfig::new(0.05))?;

    for step in 0..3 {
        let mut stack_grads = Vec::new();
        let mut matrix_grads = Vec::new();
        for stack in &stacks {
            let grad = random(stack.dims(), step, DType::F32, device)?;
            for expert in 0..EXPERTS {
                matrix_grads.push(grad.get(expert)?);
            }
            stack_grads.push(grad);
        }
        on_stacks.step(&store(stacks.iter().zip(stack_grads)))?;
        on_matrices.step(&store(matrices.iter().zip(matrix_grads)))?;
    }
    for (stack, matrices) in stacks.iter().zip(matrices.chunks(EXPERTS)) {
        let matrices = Vec::from_iter(matrices.iter().map(Var::as_tensor));
        assert_near(stack, &Tensor::stack(&matrices, 0)?, 1e-4, "a stack");
    }
    Ok(())
}

fn bad_settings_are_refused(device: &Device) -> Result<()> {
    let config = MoeConfig::new(32, 16, 4, 2);
    let build = |config, vars: MixedVarMap| MixtureOfExperts::new(config, vars.var_builder(device));
    let plain = || MixedVarMap::new(Precision::Bf16);
    assert_error(
        build(MoeConfig::new(32, 16, 4, 5), plain()),
        &["picks 5 of 4 experts"],
    );
    assert_error(
        build(MoeConfig::new(32, 16, 4, 0), plain()),
        &["picks is 0"],
    );
    assert_error(build(config.groups(4), plain()), &["pick more groups"]);
    assert_error(build(config, plain().fp8(|_| true)), &["FP8", "experts"]);

    let layer = build(config, plain())?;
    let (ys, _) = layer.forward(&Tensor::zeros((2, 0, 32), DType::BF16, device)?)?;
    assert_eq!(ys.dims(), [2, 0, 32]);
    assert_error(
        layer.forward(&Tensor::zeros((2, 31), DType::BF16, device)?),
        &["31"],
    );
    Ok(())
}
