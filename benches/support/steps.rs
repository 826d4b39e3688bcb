//! Times whole training steps, by each way to run one.

use super::{Bench, gib};
use anyhow::Result;
use candle_apex::amp::{LossScaler, MixedVarMap};
use candle_apex::graph::CapturedStep;
use candle_apex::models::LlamaConfig;
use candle_apex::optim::{AdamConfig, FusedAdam};
use candle_apex::{Generator, device};
use candle_core::{Device, Tensor};
use candle_nn::VarBuilder;

pub type Loss = Box<dyn Fn(&[Tensor]) -> candle_core::Result<Tensor>>;

/// The shape of Llama 3.2 1B.
pub fn llama_1b() -> LlamaConfig {
    let config = LlamaConfig::SMOLLM2_135M.vocabulary(128_256).context(16384).width(2048).mlp_width(8192);
    config.heads(32).kv_heads(8).head_size(64).layers(16)
}

pub fn tokens(
    shape: (usize, usize),
    vocabulary: u32,
    generator: &Generator,
    device: &Device,
) -> Result<Tensor> {
    let tokens = (0..shape.0 * shape.1).map(|_| generator.next_u64() as u32 % vocabulary);
    Ok(Tensor::from_iter(tokens, device)?.reshape(shape)?)
}

pub fn start_table() {
    println!(
        "{:<44} {:>16} {:>16} {:>9} {:>9} {:>16}",
        "step", "loss.backward()", "scaler.backward", "captured", "peak GiB", "activations GiB"
    );
}

/// `build` gives a model's loss, and four batches.
pub fn time_steps(
    bench: &Bench,
    name: &str,
    vars: &MixedVarMap,
    build: impl FnOnce(VarBuilder) -> Result<(Loss, Vec<Vec<Tensor>>)>,
) -> Result<()> {
    if !bench.wants(name) {
        return Ok(());
    }
    let device = &bench.device;
    let benchmark_own = gib(device, |memory| memory.in_use)?;
    let (loss, batches) = build(vars.var_builder(device))?;
    let mut optimizer = FusedAdam::for_vars(vars, AdamConfig::new(1e-4).clip_norm(1.0))?;
    let mut scaler = LossScaler::for_vars(vars)?;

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
    println!("{name:<44} {plain:>16.3} {direct:>16.3} {captured:>9.3} {peak:>9.2} {activations:>16.3}");
    Ok(())
}
