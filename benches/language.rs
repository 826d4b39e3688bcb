//! Experts, the gated delta rule, log-probabilities, sampling and DPO. A CPU takes smaller shapes, in
//! f32, for which `benches/pytorch_language.py` is the peer.

mod support;

use anyhow::Result;
use candle_apex::Generator;
use candle_apex::amp::{MixedVarMap, Precision};
use candle_apex::autograd::{backward, no_retain_graph};
use candle_apex::data::{Pair, Sequence};
use candle_apex::lora::{Lora, LoraConfig};
use candle_apex::models::{
    Decoder, DecoderConfig, LanguageModel, LlamaConfig, LogProbConfig, OutputLayer, Prompt,
    SamplingConfig,
};
use candle_apex::moe::{Experts, MoeConfig, Routing};
use candle_apex::ops::{Fused, GatedDeltaRule};
use candle_apex::train::{Dpo, Objective};
use candle_core::{DType, Tensor, Var};
use support::steps::{quick_builder, qwen3_small, tokens};
use support::{Bench, Work, peak_gib};

/// The first value on a GPU, and the second on a CPU.
fn by_device<T>(bench: &Bench, on_gpu: T, on_cpu: T) -> T {
    if bench.device.is_cpu() {
        on_cpu
    } else {
        on_gpu
    }
}

fn var_map(bench: &Bench) -> MixedVarMap {
    MixedVarMap::new(by_device(bench, Precision::Bf16, Precision::F32))
}

/// A variable of normal draws times `scale`.
fn variable(bench: &Bench, shape: &[usize], scale: f64) -> Result<Var> {
    let dtype = var_map(bench).precision().dtype();
    let draws = Generator::new(0).normal_as(shape, dtype, &bench.device)?;
    Ok(Var::from_tensor(&(draws * scale)?)?)
}

fn time(bench: &Bench, name: &str, work: impl Work) -> Result<()> {
    if bench.wants(name) {
        candle_apex::device::reset_peak_memory(&bench.device)?;
        let wall = bench.wall(work)?;
        println!("{name:<64} {wall:>10.2} {:>9.2}", peak_gib(&bench.device)?);
    }
    Ok(())
}

/// Times the forward and the backward pass of the sum of what `forward` gives.
fn time_both_passes(
    bench: &Bench,
    name: &str,
    forward: impl Fn() -> candle_core::Result<Tensor>,
) -> Result<()> {
    time(bench, name, |_| {
        let sum = no_retain_graph(&forward)?.fused_sum_all()?;
        backward(&sum, &sum.ones_like()?)?;
        Ok(())
    })
}

fn experts(bench: &Bench) -> Result<()> {
    let tokens = by_device(bench, 32_768, 2048);
    let config = by_device(
        bench,
        MoeConfig::new(4096, 512, 128, 8),
        MoeConfig::new(512, 256, 32, 4),
    );
    let layer = Experts::new(config, quick_builder(&var_map(bench), &bench.device))?;
    let xs = variable(bench, &[tokens, config.width], 1.0)?;
    let even = Generator::new(1).normal((tokens, config.experts), &bench.device)?;
    // Half of the tokens all pick the first experts.
    let favourites = Tensor::ones((tokens / 2, config.picks), DType::F32, &bench.device)?;
    let uneven = even.slice_assign(&[0..tokens / 2, 0..config.picks], &(favourites * 9.0)?)?;
    for (kind, logits) in [("even", even), ("uneven", uneven)] {
        let name = format!(
            "experts, {tokens}×{}, {} of {} of {}, {kind}",
            config.width, config.picks, config.experts, config.expert_width
        );
        let logits = Var::from_tensor(&logits)?;
        time_both_passes(bench, &name, || {
            layer.forward(&xs, &Routing::new(&config, &logits, None)?)
        })?;
    }
    Ok(())
}

fn delta_rule(bench: &Bench) -> Result<()> {
    let length = by_device(bench, 8192, 1024);
    let q = variable(bench, &[1, length, 16, 128], 0.08)?;
    let k = variable(bench, &[1, length, 16, 128], 0.08)?;
    let v = variable(bench, &[1, length, 32, 128], 1.0)?;
    let log_decay = Var::from_tensor(&Tensor::full(-0.1f32, (1, length, 32), &bench.device)?)?;
    let beta = Var::from_tensor(&Tensor::full(0.5f32, (1, length, 32), &bench.device)?)?;
    let name = format!("gated delta rule, 1×{length}, 16 and 32 heads of 128");
    time_both_passes(bench, &name, || {
        let (mixed, _) = GatedDeltaRule::new().forward(&q, &k, &v, &log_decay, &beta)?;
        Ok(mixed)
    })
}

fn log_probs(bench: &Bench) -> Result<()> {
    let [count, width, classes] = by_device(bench, [8192, 4096, 131_072], [1024, 576, 49_152]);
    let hidden = variable(bench, &[1, count, width], 1.0)?;
    let layer = OutputLayer::new(variable(bench, &[classes, width], 0.02)?.into_inner());
    let targets = tokens(
        (1, count),
        classes as u32,
        &Generator::new(0),
        &bench.device,
    )?;
    let name = format!("log-probabilities, {count}×{width}, {classes} classes");
    time_both_passes(bench, &name, || {
        Ok(layer
            .log_probs(&hidden, &targets, LogProbConfig::default())?
            .of_targets)
    })
}

fn sampling_and_dpo(bench: &Bench) -> Result<()> {
    let device = &bench.device;
    let smollm2 = DecoderConfig::from(LlamaConfig::SMOLLM2_135M);
    let (model_name, config) = by_device(
        bench,
        ("Qwen3 0.6B", qwen3_small()?),
        ("SmolLM2 135M", smollm2),
    );
    let vocabulary = config.sizes().vocabulary as u32;
    let generator = Generator::new(0);
    let vars = var_map(bench);
    let adapters = LoraConfig::new(16, config.projections());
    let (policy, lora) = Lora::build(adapters, &vars, || {
        Decoder::new(&config, quick_builder(&vars, device))
    })?;

    let [rows, prompt_length, new_tokens] = by_device(bench, [64, 128, 512], [16, 32, 32]);
    let mut prompts = Vec::new();
    for row in tokens((rows, prompt_length), vocabulary, &generator, device)?.to_vec2::<u32>()? {
        prompts.push(Prompt::new(row, generator.next_u64()));
    }
    let name =
        format!("sampling, {model_name}, {rows} rows, {new_tokens} tokens after {prompt_length}");
    time(bench, &name, |_| {
        policy.generate(&prompts, &SamplingConfig::new(new_tokens))?;
        Ok(())
    })?;

    // Each sequence is half prompt and half answer.
    let (rows, length) = by_device(bench, (8, 1024), (4, 128));
    let batch = tokens((rows, length), vocabulary, &generator, device)?;
    let sequence_of = |row: &[u32]| Sequence::new(&row[..length / 2], &row[length / 2..]);
    let mut pairs = Vec::new();
    for both in batch.to_vec2::<u32>()?.chunks(2) {
        pairs.push(Pair {
            chosen: sequence_of(&both[0])?,
            rejected: sequence_of(&both[1])?,
        });
    }
    let dpo = Dpo::new(
        &policy,
        &Decoder::new(&config, lora.base()?.var_builder(device))?,
    );
    let shape = format!("{model_name} with LoRA, {rows}×{length}");
    time_both_passes(bench, &format!("fine-tuning, {shape}"), || {
        policy.loss(&batch, &batch)
    })?;
    time_both_passes(bench, &format!("DPO, {shape}"), || {
        Ok(dpo.loss(&pairs)?.value().clone())
    })
}

fn main() -> Result<()> {
    let bench = Bench::from_args()?;
    println!("{:<64} {:>10} {:>9}", "work", "wall", "peak GiB");
    experts(&bench)?;
    delta_rule(&bench)?;
    log_probs(&bench)?;
    sampling_and_dpo(&bench)
}
