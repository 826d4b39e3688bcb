//! Mixtures of experts, against a dense sum over all experts in f64.

use crate::decoders::assert_near;
use crate::oracle::{compare_chain, inputs, wide};
use crate::support::*;
use anyhow::Result;
use candle_apex::amp::{LossScaler, MixedVarMap, Precision};
use candle_apex::lora::{Lora, LoraConfig};
use candle_apex::moe::{Experts, MixtureOfExperts, MoeConfig, Routing, balance_loss, loads};
use candle_apex::ops::{GatedActivation, Gelu};
use candle_apex::optim::{AdamConfig, FusedAdam, FusedMuon, MuonConfig};
use candle_core::{DType, Device, Tensor, Var};
use candle_nn::{Optimizer, VarBuilder};
use rand::SeedableRng;
use rand::rngs::StdRng;
use std::collections::HashMap;

on_each_device!(
    experts_give_the_dense_sum,
    experts_of_any_width_give_the_dense_sum,
    many_experts_give_the_dense_sum,
    adapters_add_to_each_experts_matrix,
    the_balancing_loss_has_its_formula,
    a_router_that_overflows_skips_the_step,
    muon_takes_each_expert_as_a_matrix,
    bad_settings_are_refused,
);

const WIDTH: usize = 24;
const EXPERT_WIDTH: usize = 8;
const EXPERTS: usize = 5;

fn routing_of(
    config: &MoeConfig,
    picks: &[Vec<u32>],
    weights: &Tensor,
) -> candle_core::Result<Routing> {
    let device = weights.device();
    let logits = Tensor::zeros((picks.len(), config.experts), DType::F32, device)?;
    let experts = Tensor::from_vec(picks.concat(), weights.shape(), device)?;
    Routing::new(config, &logits, None)?.with_picks(&experts, weights)
}

/// Runs [`Experts`] on the input, the picks' weights, and the two stacks.
fn ours(tensors: &[Tensor], config: MoeConfig, picks: &[Vec<u32>]) -> candle_core::Result<Tensor> {
    let [xs, weights, gate_up, down] = tensors else {
        unreachable!("there are four tensors")
    };
    let stacks = HashMap::from([
        ("gate_up_proj".into(), gate_up.clone()),
        ("down_proj".into(), down.clone()),
    ]);
    let experts = Experts::new(
        config,
        VarBuilder::from_tensors(stacks, xs.dtype(), xs.device()),
    )?;
    experts.forward(xs, &routing_of(&config, picks, weights)?)
}

/// Every token goes through every expert, with a weight of 0 for those that it has not picked.
fn dense_sum(
    tensors: &[Tensor],
    config: MoeConfig,
    picks: &[Vec<u32>],
) -> candle_core::Result<Tensor> {
    let [xs, weights, gate_up, down] = tensors else {
        unreachable!("there are four tensors")
    };
    let width = config.expert_width;
    let picks = Tensor::from_vec(picks.concat(), weights.shape(), xs.device())?;
    let mut sum = xs.zeros_like()?;
    for expert in 0..config.experts {
        let both = xs.matmul(&gate_up.get(expert)?.t()?)?;
        let gate = both.narrow(1, 0, width)?;
        let activated = match config.activation {
            GatedActivation::Silu => gate.silu()?,
            _ => gate.gelu()?,
        };
        let result =
            (activated * both.narrow(1, width, width)?)?.matmul(&down.get(expert)?.t()?)?;
        let is_picked = picks.eq(expert as u32)?.to_dtype(DType::F64)?;
        sum = (sum + result.broadcast_mul(&(weights * is_picked)?.sum_keepdim(1)?)?)?;
    }
    Ok(sum)
}

/// Each token picks this many different experts `among` the first ones.
fn draw_picks(rng: &mut StdRng, tokens: usize, among: usize, picks: usize) -> Vec<Vec<u32>> {
    let mut routing = Vec::new();
    for _ in 0..tokens {
        let picked = rand::seq::index::sample(rng, among, picks);
        routing.push(Vec::from_iter(picked.iter().map(|expert| expert as u32)));
    }
    routing
}

/// The input, the picks' weights, and the two stacks. The sums keep about the size of their terms.
fn tensors_for(
    config: MoeConfig,
    tokens: usize,
    dtype: DType,
    device: &Device,
) -> Result<Vec<Tensor>> {
    let shapes: [&[usize]; 4] = [
        &[tokens, config.width],
        &[tokens, config.picks],
        &[config.experts, 2 * config.expert_width, config.width],
        &[config.experts, config.width, config.expert_width],
    ];
    let mut tensors = inputs(&shapes, 0.7, dtype, device)?;
    tensors[0] = (&tensors[0] * (WIDTH as f64 / config.width as f64).sqrt())?;
    Ok(tensors)
}

fn compare_in_each_dtype(mut config: MoeConfig, picks: &[Vec<u32>], device: &Device) -> Result<()> {
    config.picks = picks[0].len();
    for dtype in DTYPES {
        compare_chain(
            &format!("{} tokens, {config:?}", picks.len()),
            4,
            &tensors_for(config, picks.len(), dtype, device)?,
            |tensors: &[Tensor]| ours(tensors, config, picks),
            |tensors: &[Tensor]| dense_sum(tensors, config, picks),
        )?;
    }
    Ok(())
}

fn experts_give_the_dense_sum(device: &Device) -> Result<()> {
    let config = MoeConfig::new(WIDTH, EXPERT_WIDTH, EXPERTS, 1);
    let rng = &mut StdRng::seed_from_u64(0);
    for tokens in [1, 7, 63, 64, 65, 127, 128, 129, 257] {
        // In the second routing, two experts get no token. In the last, one gets all.
        for picks in [
            draw_picks(rng, tokens, EXPERTS, 2),
            draw_picks(rng, tokens, 3, 2),
            draw_picks(rng, tokens, EXPERTS, EXPERTS),
            vec![vec![3]; tokens],
        ] {
            compare_in_each_dtype(config, &picks, device)?;
        }
    }
    Ok(())
}

/// The widths lie on both sides of the edges of tiles. The last ones are no multiples of 8.
fn experts_of_any_width_give_the_dense_sum(device: &Device) -> Result<()> {
    let rng = &mut StdRng::seed_from_u64(1);
    for [width, expert_width] in [
        [64, 56],
        [72, 64],
        [128, 136],
        [248, 128],
        [264, 264],
        [70, 67],
    ] {
        let config = MoeConfig::new(width, expert_width, 4, 1);
        compare_in_each_dtype(config, &draw_picks(rng, 200, 3, 2), device)?;
    }
    let config = MoeConfig::new(72, 136, 4, 1).activation(GatedActivation::Gelu(Gelu::Tanh));
    compare_in_each_dtype(config, &draw_picks(rng, 200, 4, 2), device)
}

/// A GPU's blocks then take several pieces each, and its sort takes several steps in each segment.
fn many_experts_give_the_dense_sum(device: &Device) -> Result<()> {
    let picks = draw_picks(&mut StdRng::seed_from_u64(2), 1100, 140, 8);
    compare_in_each_dtype(MoeConfig::new(16, 8, 150, 1), &picks, device)
}

fn adapters_add_to_each_experts_matrix(device: &Device) -> Result<()> {
    let config = MoeConfig::new(136, 72, 3, 2);
    let picks = draw_picks(&mut StdRng::seed_from_u64(3), 210, 3, 2);
    for (precision, share) in [
        (Precision::F32, 1e-5),
        (Precision::F16, 3e-3),
        (Precision::Bf16, 2e-2),
    ] {
        for rank in [3, 16, 72] {
            let vars = MixedVarMap::new(precision);
            let adapters = LoraConfig::new(rank, ["experts.gate_up_proj", "experts.down_proj"]);
            let build = || Experts::new(config, vars.var_builder(device).pp("mlp.experts"));
            let (experts, lora) = Lora::build(adapters.alpha(2.0 * rank as f64), &vars, build)?;
            let mut trained = Vec::new();
            for (name, seed) in lora.trained().names().iter().zip(0..) {
                let var = vars.var(name)?;
                vars.set(
                    name,
                    &(random(var.dims(), seed, DType::F32, device)? * 0.1)?,
                )?;
                trained.push(var);
            }
            let given = tensors_for(config, picks.len(), precision.dtype(), device)?;
            trained.push(Var::from_tensor(&given[0])?);
            let ys = experts.forward(&trained[4], &routing_of(&config, &picks, &given[1])?)?;
            let grads = ys.to_dtype(DType::F32)?.sqr()?.sum_all()?.backward()?;

            // In the order of their names, the trained tensors are `a` and `b` of `down_proj`, and
            // then of `gate_up_proj`.
            let mut exact = Vec::new();
            for var in &trained {
                exact.push(Var::from_tensor(&wide(var)?)?.into_inner());
            }
            let merged = |name: &str, a: &Tensor, b: &Tensor| -> Result<Tensor> {
                let stack = wide(vars.var(&format!("mlp.experts.{name}"))?.as_tensor())?;
                let a = a.reshape((config.experts, rank, ()))?;
                let b = b.reshape(((), rank, config.experts))?.permute((2, 0, 1))?;
                Ok((stack + (b.contiguous()?.matmul(&a)? * 2.0)?)?)
            };
            let tensors = [
                exact[4].clone(),
                wide(&given[1])?,
                merged("gate_up_proj", &exact[2], &exact[3])?,
                merged("down_proj", &exact[0], &exact[1])?,
            ];
            let expected = dense_sum(&tensors, config, &picks)?;
            let expected_grads = expected.sqr()?.sum_all()?.backward()?;
            let what = format!("rank {rank} in {precision:?}");
            assert_near(&ys, &expected, share, &what);
            for (var, exact) in trained.iter().zip(&exact) {
                assert_near(
                    grad(&grads, var),
                    grad(&expected_grads, exact),
                    share,
                    &what,
                );
            }
        }
    }
    Ok(())
}

fn the_balancing_loss_has_its_formula(device: &Device) -> Result<()> {
    let scores = [[0.5f32, 0.3, 0.2], [0.1, 0.6, 0.3], [0.2, 0.1, 0.7]];
    let logits = Tensor::new(&scores, device)?.log()?;
    let routing = Routing::new(&MoeConfig::new(4, 4, 3, 2), &logits, None)?;
    assert_eq!(
        routing.experts().to_vec2::<u32>()?,
        [[0, 1], [1, 2], [2, 0]]
    );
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

    assert_error(
        build(MoeConfig::new(8, 8, 8193, 1), plain()),
        &["8193 experts", "8192"],
    );
    assert_error(
        routing_of(
            &config,
            &[vec![0, 4]],
            &Tensor::ones((1, 2), DType::F32, device)?,
        ),
        &["is 4", "below 4"],
    );

    let layer = build(config, plain())?;
    let (ys, _) = layer.forward(&Tensor::zeros((2, 0, 32), DType::BF16, device)?)?;
    assert_eq!(ys.dims(), [2, 0, 32]);
    assert_error(
        layer.forward(&Tensor::zeros((2, 31), DType::BF16, device)?),
        &["31"],
    );
    Ok(())
}
