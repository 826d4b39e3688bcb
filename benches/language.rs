//! Experts, the gated delta rule, log-probabilities, sampling, DPO and GRPO. A CPU takes smaller shapes, in
//! f32, for which `benches/pytorch_language.py` is the peer.

mod support;

use anyhow::Result;
use candle_apex::Generator;
use candle_apex::amp::{MixedVarMap, Precision};
use candle_apex::autograd::{backward, no_retain_graph};
use candle_apex::data::{Pair, Sequence, Task};
use candle_apex::distributed::{World, WorldConfig};
use candle_apex::lora::{Lora, LoraConfig};
use candle_apex::models::{
    Decoder, DecoderConfig, LanguageModel, LlamaConfig, LogProbConfig, OutputLayer, Prompt,
    SamplingConfig,
};
use candle_apex::moe::{Experts, MoeConfig, Routing};
use candle_apex::ops::GatedDeltaRule;
use candle_apex::train::{Dpo, Grpo, Objective, Sample, TrainConfig, Trainer};
use candle_core::{DType, Tensor, Var};
use std::time::Instant;
use support::steps::{quick_builder, qwen3_small, tokens};
use support::{Bench, Work, gib_in_use, median, peak_gib};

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
        let at_rest = gib_in_use(&bench.device)?;
        report(bench, name, bench.wall(work)?, at_rest)?;
    }
    Ok(())
}

/// `at_rest` is the memory that the weights and the inputs take, in GiB.
fn report(bench: &Bench, name: &str, wall: f64, at_rest: f64) -> Result<()> {
    let added = peak_gib(&bench.device)? - at_rest;
    println!("{name:<72} {wall:>10.2} {added:>10.2}");
    Ok(())
}

/// Times `forward` and its backward pass, whose gradient is random.
fn time_both_passes(
    bench: &Bench,
    name: &str,
    forward: impl Fn() -> candle_core::Result<Tensor>,
) -> Result<()> {
    if !bench.wants(name) {
        return Ok(());
    }
    let grad = Generator::new(2).normal_like(&forward()?.detach())?;
    time(bench, name, |_| {
        backward(&no_retain_graph(&forward)?, &grad)?;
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
    let base = Decoder::new(&config, lora.base()?.var_builder(device))?;
    let sampling = SamplingConfig::new(new_tokens).capture(true);
    let mut forms = vec![("with LoRA", &policy, sampling.clone())];
    if !device.is_cpu() {
        forms.extend([
            ("captured", &base, sampling.clone()),
            ("not captured", &base, sampling.clone().capture(false)),
            ("top 50", &base, sampling.clone().top_k(Some(50)).top_p(0.9)),
        ]);
    }
    for (form, model, sampling) in forms {
        time(bench, &format!("{name}, {form}"), |_| {
            model.generate(&prompts, &sampling)?;
            Ok(())
        })?;
    }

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
    let dpo = Dpo::new(&policy, &base);
    let shape = format!("{model_name} with LoRA, {rows}×{length}");
    time_both_passes(bench, &format!("fine-tuning, {shape}"), || {
        policy.loss(&batch, &batch)
    })?;
    time_both_passes(bench, &format!("DPO, {shape}"), || {
        Ok(dpo.loss(&pairs)?.value().clone())
    })
}

/// Times whole steps of the trainer, from one call of the reward to the next.
fn grpo(bench: &Bench) -> Result<()> {
    const NAME: &str = "GRPO step, Qwen3 0.6B with LoRA, 8×8 samples of 512 after 128";
    if bench.device.is_cpu() || !bench.wants(NAME) {
        return Ok(());
    }
    let world = World::from_env(WorldConfig::default())?;
    let device = world.device();
    let config = qwen3_small()?;
    let vars = var_map(bench);
    let build = || Decoder::new(&config, quick_builder(&vars, device));
    let (policy, lora) = Lora::build(LoraConfig::new(16, config.projections()), &vars, build)?;
    let prompts = tokens(
        (8, 128),
        config.sizes().vocabulary as u32,
        &Generator::new(0),
        device,
    )?;
    let prompts = prompts.to_vec2::<u32>()?.into_iter();
    let tasks = Vec::from_iter(prompts.map(|prompt| Task { prompt, data: () }));

    let mut times = Vec::new();
    let reward = |samples: &[Sample<()>]| {
        times.push(Instant::now());
        let is_odd = |sample: &Sample<()>| f64::from(sample.completion.tokens[0] % 2);
        Ok(samples.iter().map(is_odd).collect())
    };
    candle_apex::device::reset_peak_memory(device)?;
    let at_rest = gib_in_use(device)?;
    let objective = Grpo::new(&policy, SamplingConfig::new(512).capture(true), reward);
    let trainer = Trainer::new(&world, &vars, TrainConfig::new(8).steps(4).lr(1e-6));
    trainer.lora(&lora).fit_objective(&objective, &tasks)?;
    drop(objective);

    let steps = times
        .windows(2)
        .map(|pair| (pair[1] - pair[0]).as_secs_f64() * 1e3);
    report(bench, NAME, median(steps.collect()), at_rest)
}

fn main() -> Result<()> {
    let bench = Bench::from_args()?;
    println!("{:<72} {:>10} {:>10}", "work", "wall", "added GiB");
    experts(&bench)?;
    delta_rule(&bench)?;
    log_probs(&bench)?;
    sampling_and_dpo(&bench)?;
    grpo(&bench)
}
