//! Steps with adapters of rank 16 on all projections, and loading a model.
//! The peers are `benches/unsloth_lora.py`, `benches/pytorch_llama.py` and `benches/pytorch_lora.py`.

#[path = "../support/mod.rs"]
mod support;

mod loading;

use anyhow::Result;
use candle_apex::Generator;
use candle_apex::amp::{LossScaler, MixedVarMap, Precision};
use candle_apex::autograd::no_retain_graph;
use candle_apex::lora::{Lora, LoraConfig};
use candle_apex::models::{Decoder, DecoderConfig, LanguageModel, LlamaConfig, Packed};
use candle_apex::optim::{AdamConfig, FusedAdam};
use candle_core::Tensor;
use loading::{loading, loading_experts};
use serde_json::json;
use std::time::Instant;
use support::steps::{
    Loss, Workload, llama_1b, llama_8b, quick_builder, qwen3_small, start_table, time_steps,
    token_batches, tokens,
};
use support::{Bench, gib_in_use, peak_gib};

/// A way to fine-tune. The variant's name is printed in its row.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Form {
    Plain,
    Dropout,
    /// The adapters have another rank than 16, and dropout if the flag is set.
    Rank(usize, bool),
    /// Each row holds four documents.
    Packed,
    Nf4,
    Nf4Recomputed,
}

fn gemma3_small() -> Result<DecoderConfig> {
    let config = r#"{
        "model_type": "gemma3_text", "hidden_size": 1152, "intermediate_size": 6912,
        "num_hidden_layers": 26, "num_attention_heads": 4, "num_key_value_heads": 1,
        "head_dim": 256, "vocab_size": 262144, "sliding_window": 512
    }"#;
    Ok(DecoderConfig::from_json(config)?.context(2048))
}

/// The shape of Qwen3-30B-A3B, which has 48 blocks.
fn qwen3_moe(blocks: usize) -> Result<DecoderConfig> {
    let config = json!({
        "model_type": "qwen3_moe", "hidden_size": 2048, "num_hidden_layers": blocks,
        "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "vocab_size": 151_936,
        "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
        "norm_topk_prob": true
    });
    Ok(DecoderConfig::from_json(&config.to_string())?.context(2048))
}

fn qwen3_5_small() -> Result<DecoderConfig> {
    let config = r#"{
        "model_type": "qwen3_5_text", "hidden_size": 1024, "intermediate_size": 3584,
        "num_hidden_layers": 24, "num_attention_heads": 8, "num_key_value_heads": 2,
        "linear_num_value_heads": 16, "tie_word_embeddings": true
    }"#;
    Ok(DecoderConfig::from_json(config)?.context(2048))
}

fn gemma4_e2b() -> Result<DecoderConfig> {
    let layer_type = |index: usize| match index % 5 {
        4 => "full_attention",
        _ => "sliding_attention",
    };
    let config = json!({
        "model_type": "gemma4_text", "hidden_size": 1536, "intermediate_size": 6144,
        "num_hidden_layers": 35, "num_key_value_heads": 1, "num_kv_shared_layers": 20,
        "use_double_wide_mlp": true, "final_logit_softcapping": 30.0,
        "layer_types": Vec::from_iter((0..35).map(layer_type))
    });
    Ok(DecoderConfig::from_json(&config.to_string())?.context(2048))
}

fn adapters(config: &DecoderConfig, rank: usize) -> LoraConfig {
    LoraConfig::new(rank, config.projections()).alpha(32.0)
}

/// A map that stores the projections' weights in NF4 if `is_quantized`.
fn var_map(config: &DecoderConfig, precision: Precision, is_quantized: bool) -> MixedVarMap {
    let is_projection = config.projection_weights();
    MixedVarMap::new(precision).quantize_nf4(move |name| is_quantized && is_projection(name))
}

fn steps(
    bench: &Bench,
    name: &str,
    config: impl Into<DecoderConfig>,
    shape: (usize, usize),
    form: Form,
) -> Result<()> {
    let device = &bench.device;
    let config = config.into();
    let (rows, time) = shape;
    let name = format!("{name}, {rows}×{time}, {form:?}");
    let precision = if device.is_cpu() {
        Precision::F32
    } else {
        Precision::Bf16
    };
    let is_quantized = matches!(form, Form::Nf4 | Form::Nf4Recomputed);
    let vars = var_map(&config, precision, is_quantized);
    time_steps(bench, &name, &vars, |vb| {
        let adapters = match form {
            Form::Dropout => adapters(&config, 16).dropout(0.05),
            Form::Rank(rank, true) => adapters(&config, rank).dropout(0.05),
            Form::Rank(rank, false) => adapters(&config, rank),
            _ => adapters(&config, 16),
        };
        let (mut model, lora) = Lora::build(adapters, &vars, || Decoder::new(&config, vb))?;
        let generator = Generator::new(0);
        let batches = token_batches(shape, config.sizes().vocabulary as u32, &generator, device)?;
        lora.train(&generator);
        if form == Form::Nf4Recomputed {
            model = model.with_recomputation();
        }

        let document_len = time / 4;
        let positions = (0..rows * time).map(|token| (token % document_len) as u32);
        let positions = Tensor::from_iter(positions, device)?.reshape(shape)?;
        let documents = (0..rows * time).map(|token| (token / document_len) as u32);
        let documents = Tensor::from_iter(documents, device)?.reshape(shape)?;
        let loss: Loss = if form == Form::Packed {
            Box::new(move |batch| {
                model.packed_loss(&Packed {
                    tokens: batch[0].clone(),
                    positions: positions.clone(),
                    documents: documents.clone(),
                    targets: batch[1].clone(),
                })
            })
        } else {
            Box::new(move |batch| model.loss(&batch[0], &batch[1]))
        };
        Ok(Workload { loss, batches })
    })
}

/// QLoRA on one very long row. A step takes many seconds, so only the second is timed.
fn long_row(bench: &Bench, time: usize) -> Result<()> {
    let name = format!("Llama 8B, 1×{time}, Nf4Offloaded");
    if !bench.wants(&name) {
        return Ok(());
    }
    let device = &bench.device;
    let baseline_gib = gib_in_use(device)?;
    let config = DecoderConfig::from(llama_8b().context(time));
    let vars = var_map(&config, Precision::Bf16, true);
    let build = || Decoder::new(&config, quick_builder(&vars, device));
    let model = Lora::build(adapters(&config, 16), &vars, build)?
        .0
        .with_offloading();
    let mut optimizer = FusedAdam::for_vars(&vars, AdamConfig::new(1e-4).clip_norm(1.0))?;
    let mut scaler = LossScaler::for_vars(&vars)?;
    let vocabulary = config.sizes().vocabulary as u32;
    let row = tokens((1, time), vocabulary, &Generator::new(0), device)?;

    candle_apex::device::reset_peak_memory(device)?;
    let mut seconds = Vec::new();
    for _ in 0..2 {
        let start = Instant::now();
        let grads = scaler.backward(&no_retain_graph(|| model.loss(&row, &row))?)?;
        scaler.step(&mut optimizer, &grads)?;
        anyhow::ensure!(
            scaler.status()?.skipped_steps == 0,
            "{name}: a step was skipped"
        );
        seconds.push(start.elapsed().as_secs_f64());
    }
    let peak = peak_gib(device)? - baseline_gib;
    println!(
        "{name}: {:.1} s after a first step of {:.1} s, with a peak of {peak:.2} GiB",
        seconds[1], seconds[0]
    );
    Ok(())
}

fn main() -> Result<()> {
    use Form::{Dropout, Nf4, Nf4Recomputed, Packed, Plain, Rank};

    let bench = Bench::from_args()?;
    start_table();
    if bench.device.is_cpu() {
        let config = LlamaConfig::SMOLLM2_135M;
        for form in [Plain, Dropout, Packed, Nf4, Nf4Recomputed] {
            steps(&bench, "SmolLM2 135M", config, (2, 256), form)?;
        }
        loading_experts(&bench, 1)?;
        return loading(&bench, "Llama 1B", llama_1b());
    }
    let ranks = [
        Rank(8, true),
        Rank(32, false),
        Rank(64, false),
        Rank(64, true),
    ];
    for form in [Plain, Dropout, Packed, Nf4].into_iter().chain(ranks) {
        steps(&bench, "Llama 1B", llama_1b(), (4, 2048), form)?;
    }
    for (shape, form) in [
        ((4, 2048), Plain),
        ((4, 2048), Dropout),
        ((2, 512), Plain),
        ((2, 512), Dropout),
    ] {
        steps(&bench, "Qwen3 0.6B", qwen3_small()?, shape, form)?;
        steps(&bench, "Gemma 3 1B", gemma3_small()?, shape, form)?;
    }
    for form in [Plain, Packed] {
        steps(&bench, "Qwen3.5 0.8B", qwen3_5_small()?, (4, 2048), form)?;
        steps(&bench, "Gemma 4 E2B", gemma4_e2b()?, (4, 2048), form)?;
    }
    steps(
        &bench,
        "4 blocks of Qwen3-30B-A3B",
        qwen3_moe(4)?,
        (4, 2048),
        Plain,
    )?;
    steps(
        &bench,
        "Qwen3-30B-A3B",
        qwen3_moe(48)?,
        (1, 2048),
        Nf4Recomputed,
    )?;
    steps(&bench, "Llama 8B", llama_8b(), (2, 4096), Plain)?;
    steps(&bench, "Llama 8B", llama_8b(), (1, 2048), Nf4Recomputed)?;
    long_row(&bench, 80_000)?;
    loading_experts(&bench, 48)?;
    loading(&bench, "Llama 8B", llama_8b())
}
