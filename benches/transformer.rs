//! Whole training steps of the examples' models, and attention alone. `benches/pytorch_step.py` is the peer.
//!
//! With `CURVE=TEXT_FILE`, it instead trains GPT-2 for 200 steps and writes `curve.safetensors` and
//! `curve-start.safetensors`, from which that script repeats the run.

#[path = "../examples/common/mod.rs"]
mod common;
mod support;

use anyhow::Result;
use candle_apex::amp::{LossScaler, MixedVarMap, Precision};
use candle_apex::checkpoint::Export;
use candle_apex::graph::CapturedStep;
use candle_apex::ops::Attention;
use candle_apex::optim::{AdamConfig, FusedAdam};
use candle_apex::{autograd, device};
use candle_core::{DType, Device, Tensor, Var};
use candle_nn::{Optimizer, VarBuilder};
use common::data::Corpus;
use common::gpt2::{self, Gpt2};
use common::llama::{self, Llama};
use common::model::LanguageModel;
use std::collections::HashMap;
use support::Bench;

type Build<'a> = &'a dyn Fn(VarBuilder) -> candle_core::Result<Box<dyn LanguageModel>>;

fn gpt2(config: gpt2::Config) -> impl Fn(VarBuilder) -> candle_core::Result<Box<dyn LanguageModel>> {
    move |vb| Ok(Box::new(Gpt2::new(config, vb)?))
}

fn gib(device: &Device, figure: fn(device::Memory) -> u64) -> Result<f64> {
    Ok(device::memory(device)?.map_or(f64::NAN, |memory| figure(memory) as f64 / f64::from(1 << 30)))
}

fn steps(
    bench: &Bench,
    name: &str,
    build: Build,
    vocabulary: u32,
    (rows, time): (usize, usize),
    precision: Precision,
) -> Result<()> {
    let (name, device) = (format!("{name}, {rows}×{time}, {precision}"), &bench.device);
    if !bench.wants(&name) {
        return Ok(());
    }
    let (vars, benchmark_own) = (MixedVarMap::new(precision), gib(device, |memory| memory.in_use)?);
    let model = build(vars.var_builder(device))?;
    let mut optimizer = FusedAdam::for_vars(&vars, AdamConfig::new(1e-4).clip_norm(1.0))?;
    let (mut scaler, generator) = (LossScaler::for_vars(&vars)?, candle_apex::Generator::new(0));
    let tokens = || {
        Tensor::from_iter((0..rows * time).map(|_| generator.next_u64() as u32 % vocabulary), device)?
            .reshape((rows, time))
    };
    let batches = (0..4).map(|_| Ok([tokens()?, tokens()?])).collect::<Result<Vec<_>>>()?;
    let loss = |batch: &[Tensor]| model.loss(&batch[0], &batch[1]);

    let (at_rest, held) = (gib(device, |memory| memory.in_use)?, loss(&batches[0])?);
    let activations = gib(device, |memory| memory.in_use)? - at_rest;
    drop(held);
    device::reset_peak_memory(device)?;
    let plain = bench.wall(|run| {
        let grads = scaler.scale(&loss(&batches[run % 4])?)?.backward()?;
        scaler.step(&mut optimizer, &grads)
    })?;
    let peak = gib(device, |memory| memory.peak)? - benchmark_own;
    let direct = bench.wall(|run| {
        let grads = scaler.backward(&loss(&batches[run % 4])?)?;
        scaler.step(&mut optimizer, &grads)
    })?;
    let mut step = CapturedStep::new(&mut optimizer, &mut scaler, loss)?;
    step.run(&batches[0])?;
    let captured = bench.wall(|run| step.run(&batches[run % 4]).map(drop))?;
    println!("{name:<32} {plain:>16.3} {direct:>16.3} {captured:>9.3} {peak:>9.2} {activations:>16.3}");
    Ok(())
}

fn attention(bench: &Bench) -> Result<()> {
    for (heads, size) in [(12, 64), (6, 128)].into_iter().filter(|_| bench.wants("attention")) {
        let (qkv, dy) =
            (bench.random(&[8, 1024, 3 * 768], DType::BF16)?, bench.random(&[8, 1024, 768], DType::BF16)?);
        let (qkv, attention) = (Var::from_tensor(&qkv)?, Attention::new(heads).causal(true));
        let ms = bench.kernels(|_| autograd::backward(&attention.forward_packed(&qkv)?, &dy).map(drop))?;
        println!(
            "causal attention forward + backward, 8×{heads}×1024×{size}, bf16, kernels: {:.3}",
            ms.unwrap_or(f64::NAN)
        );
    }
    Ok(())
}

fn curve(device: &Device, text: Vec<u8>) -> Result<()> {
    let (vars, corpus) = (
        MixedVarMap::new(Precision::Bf16),
        Corpus::new(text.into_iter().map(u32::from).collect(), 8, 1024, device)?,
    );
    let model = Gpt2::new(gpt2::Config::GPT2_124M, vars.var_builder(device))?;
    Export::new(DType::F32).save("curve-start.safetensors", &vars)?;
    let mut optimizer = FusedAdam::for_vars(&vars, AdamConfig::default().clip_norm(1.0))?;
    let mut columns = [const { Vec::new() }; 4];
    for step in 1..=200 {
        let (batch, lr) = (corpus.training_batch(0, step)?, 2e-5 * (step as f64 / 50.0).min(1.0));
        optimizer.set_learning_rate(lr);
        let loss = model.loss(&batch.inputs, &batch.targets)?;
        optimizer.backward_step(&loss)?;
        for (column, value) in
            columns.iter_mut().zip([batch.inputs, batch.targets, Tensor::new(lr, device)?, loss.detach()])
        {
            column.push(value);
        }
    }
    let named = ["inputs", "targets", "lr", "loss"]
        .into_iter()
        .zip(columns)
        .map(|(name, column)| Ok((name, Tensor::stack(&column, 0)?)));
    Ok(candle_core::safetensors::save(&named.collect::<Result<HashMap<_, _>>>()?, "curve.safetensors")?)
}

fn main() -> Result<()> {
    let bench = Bench::from_args()?;
    if let Some(path) = std::env::var_os("CURVE") {
        return curve(&bench.device, std::fs::read(path)?);
    }
    println!(
        "{:<32} {:>16} {:>16} {:>9} {:>9} {:>16}",
        "step", "loss.backward()", "scaler.backward", "captured", "peak GiB", "activations GiB"
    );
    let (large, small) = (gpt2(gpt2::Config::GPT2_124M), gpt2(gpt2::Config::TINY));
    if bench.device.is_cpu() {
        return steps(&bench, "GPT-2 124M", &large, 50257, (2, 256), Precision::F32);
    }
    for precision in [Precision::Bf16, Precision::F16, Precision::F32] {
        steps(&bench, "GPT-2 124M", &large, 50257, (8, 1024), precision)?;
    }
    steps(
        &bench,
        "SmolLM2 135M",
        &|vb| Ok(Box::new(Llama::new(llama::Config::SMOLLM2_135M, vb)?)),
        49152,
        (8, 1024),
        Precision::Bf16,
    )?;
    steps(&bench, "tiny GPT", &small, 256, (16, 32), Precision::Bf16)?;
    attention(&bench)
}
