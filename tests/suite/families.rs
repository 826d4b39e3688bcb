//! The newer families against transformers, on the tiny models of `tests/fixtures/record_families.py`.

use crate::decoders::{assert_near, assert_recorded};
use crate::jobs::in_threads;
use crate::support::*;
use anyhow::{Context, Result};
use candle_apex::amp::{MixedVarMap, Precision};
use candle_apex::checkpoint::Export;
use candle_apex::distributed::{DataParallel, DataParallelConfig, ShardConfig};
use candle_apex::lora::{Lora, LoraConfig};
use candle_apex::models::{
    Decoder, DecoderConfig, Documents, LanguageModel, LogProbConfig, Packed, Prompt,
    SamplingConfig, Split, tensor_parallel,
};
use candle_apex::pipeline::{Pipeline, Schedule};
use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Tensor};
use serde_json::{Value, json};
use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

on_each_device!(
    each_gives_the_results_of_transformers,
    each_keeps_packed_documents_apart,
    each_trains_on_packed_rows_in_a_pipeline,
    each_trains_with_sharded_weights,
    plain_blocks_are_split_over_ranks,
    each_generates_the_greedy_tokens_of_transformers,
    each_trains_adapters_on_nf4,
    adapters_on_experts_give_the_results_of_peft,
    an_export_is_laid_out_as_its_source,
);

pub const FAMILIES: [&str; 18] = [
    "qwen3_moe",
    "mixtral",
    "olmoe",
    "glm4_moe",
    "gpt_oss",
    "gpt_oss_mxfp4",
    "qwen3_5",
    "qwen3_5_moe",
    "gemma4",
    "gemma4_moe",
    "gemma4_unified",
    "gemma3",
    "mistral3",
    "phi3",
    "smollm3",
    "olmo2",
    "olmo3",
    "granite",
];

pub fn fixture(name: &str) -> PathBuf {
    Path::new("tests/fixtures/families").join(name)
}

pub fn config_of(family: &str) -> Result<DecoderConfig> {
    let text = std::fs::read_to_string(fixture(family).join("config.json"))?;
    Ok(DecoderConfig::from_json(&text)?)
}

/// Builds a model of `config` with the family's weights.
pub fn load(
    family: &str,
    config: &DecoderConfig,
    vars: &MixedVarMap,
    device: &Device,
) -> candle_core::Result<Decoder> {
    let build = || Decoder::new(config, vars.var_builder(device));
    let (model, _) = config.import().build(fixture(family), vars, build)?;
    Ok(model)
}

fn tensors_of(file: impl AsRef<Path>, device: &Device) -> Result<HashMap<String, Tensor>> {
    Ok(candle_core::safetensors::load(file, device)?)
}

/// The error that a tensor may have in bf16, as a share of its largest value. Each bound is at most
/// what the recording script measures for noise of twice bf16's rounding in the weights.
fn bf16_tolerance(family: &str) -> f64 {
    match family {
        "qwen3_5" | "qwen3_5_moe" | "gemma4_moe" => 0.1,
        _ => 0.06,
    }
}

fn each_gives_the_results_of_transformers(device: &Device) -> Result<()> {
    for family in FAMILIES {
        let config = config_of(family)?;
        let terse = std::fs::read_to_string(fixture(family).join("config-terse.json"))?;
        assert_eq!(DecoderConfig::from_json(&terse)?, config, "{family}");
        for (precision, share) in [
            (Precision::F32, 1e-4),
            (Precision::Bf16, bf16_tolerance(family)),
        ] {
            let vars = MixedVarMap::new(precision);
            let model = load(family, &config, &vars, device).context(family)?;
            for model in [model.with_recomputation(), model.with_offloading(), model] {
                assert_recorded(&fixture(family), &model, &vars, share, device).context(family)?;
            }
        }
    }
    Ok(())
}

/// Five documents of at most 8 tokens, which is where the Phi-3 changes its frequencies.
fn documents() -> Result<Documents> {
    let mut documents = Documents::default();
    for len in [7u32, 2, 8, 5, 3] {
        let tokens = Vec::from_iter((0..len).map(|at| (at * 7 + len) % 20));
        documents.push(&tokens, &vec![true; tokens.len()])?;
    }
    Ok(documents)
}

/// Those documents in two rows, one of which ends in padding.
pub fn packed_rows(device: &Device) -> Result<Packed> {
    let rows = [vec![0, 1, 3], vec![2, 4]];
    Ok(documents()?.batch(&rows, 14, device)?.0)
}

#[track_caller]
fn assert_same_grads(actual: &GradStore, expected: &GradStore, vars: &MixedVarMap, what: &str) {
    for name in vars.names() {
        let var = vars.var(&name).expect("a weight");
        if let Some(expected) = expected.get(&var) {
            assert_near(
                grad(actual, &var),
                expected,
                2e-4,
                &format!("{what}: {name}"),
            );
        }
    }
}

fn each_keeps_packed_documents_apart(device: &Device) -> Result<()> {
    let documents = documents()?;
    for family in FAMILIES {
        let vars = MixedVarMap::new(Precision::F32);
        let model = load(family, &config_of(family)?.balance_loss(0.0), &vars, device)?;
        let mut total = Tensor::zeros((), DType::F32, device)?;
        let mut count = 0;
        for index in 0..documents.len() {
            let (tokens, _) = documents.get(index)?;
            let targets = tokens.len() - 1;
            let row = Tensor::new(tokens, device)?.unsqueeze(0)?;
            let loss = model.loss(&row.narrow(1, 0, targets)?, &row.narrow(1, 1, targets)?)?;
            total = (total + (loss * targets as f64)?)?;
            count += targets;
        }
        let expected = (total / count as f64)?;
        let loss = model.packed_loss(&packed_rows(device)?)?;
        assert_near(&loss, &expected, 1e-5, family);
        assert_same_grads(&loss.backward()?, &expected.backward()?, &vars, family);
    }
    Ok(())
}

#[test]
fn padding_does_not_count_in_the_balancing_loss() -> Result<()> {
    let device = &Device::Cpu;
    let vars = MixedVarMap::new(Precision::F32);
    let model = load("mixtral", &config_of("mixtral")?, &vars, device)?;
    let loss_at = |length| -> Result<Tensor> {
        let (packed, _) = documents()?.batch(&[vec![0, 1]], length, device)?;
        Ok(model.packed_loss(&packed)?)
    };
    assert_near(&loss_at(30)?, &loss_at(9)?, 1e-6, "the loss");
    Ok(())
}

fn each_trains_on_packed_rows_in_a_pipeline(device: &Device) -> Result<()> {
    let packed = packed_rows(device)?;
    for family in FAMILIES {
        let config = config_of(family)?;
        let vars = MixedVarMap::new(Precision::F32);
        let whole = load(family, &config, &vars, device)?;
        let expected = whole.packed_loss(&packed)?;
        // With a stage for each part, every tensor of the stream is sent on.
        let stages = config.sizes().layers + 2;
        let split = Split::new(&config, &vec![Some(vars.var_builder(device)); stages])?;
        let schedule = Schedule::one_f_one_b(stages, 1)?;
        let pipeline = Pipeline::new(split.stages(), schedule, Split::stage_loss)?;
        let targets = std::slice::from_ref(&packed.targets);
        let (loss, grads) = pipeline
            .forward_backward(&packed.inputs(), targets, &unscaled(device)?)
            .context(family)?;
        assert_near(&loss, &expected, 1e-5, family);
        assert_same_grads(&grads, &expected.backward()?, &vars, family);
    }
    Ok(())
}

fn each_trains_with_sharded_weights(device: &Device) -> Result<()> {
    in_threads(2, device, |world| {
        let device = world.device();
        for family in FAMILIES {
            let vars = MixedVarMap::new(Precision::F32);
            vars.shard_weights(&world, ShardConfig::default())?;
            let model = load(family, &config_of(family)?, &vars, device).context(family)?;
            let mut parallel = DataParallel::new(&world, &vars, DataParallelConfig::default())?;
            let expected = tensors_of(fixture(family).join("results.safetensors"), device)?;
            let loss = model.loss(&expected["inputs"], &expected["targets"])?;
            assert_near(&loss, &expected["loss"], 1e-5, family);

            let grads = parallel.backward(&loss, &unscaled(device)?)?;
            for name in vars.names() {
                let Some(whole) = expected.get(&format!("grad.{name}")) else {
                    continue;
                };
                let own = values(grad(&grads, vars.var(&name)?.as_tensor()));
                let whole = values(whole);
                let start = world.rank() * (whole.len() - own.len());
                let largest = whole.iter().fold(1e-4, |most, value| value.abs().max(most));
                let shard = &whole[start..start + own.len()];
                assert_within(
                    &own,
                    shard,
                    (0.0, 1e-4 * largest),
                    &format!("{family}: {name}"),
                );
            }
        }
        Ok(())
    })?;
    Ok(())
}

fn plain_blocks_are_split_over_ranks(device: &Device) -> Result<()> {
    let mut folders = Vec::from(["gemma3", "mistral3", "smollm3", "granite"].map(fixture));
    folders.push(crate::decoders::fixture("gemma2"));
    in_threads(2, device, |world| {
        let world = world.with_tensor_parallel(2)?;
        let packed = packed_rows(world.device())?;
        for folder in &folders {
            // Two ranks need a key head each.
            let text = std::fs::read_to_string(folder.join("config.json"))?;
            let text = text.replace("_value_heads\": 1", "_value_heads\": 2");
            let config = DecoderConfig::from_json(&text)?;
            let split = MixedVarMap::new(Precision::F32);
            split.split_layers(&world, tensor_parallel(&config))?;
            let mut results = Vec::new();
            for vars in [split, MixedVarMap::new(Precision::F32)] {
                let model = Decoder::new(&config, vars.var_builder(world.device()))?;
                let log_probs = model.log_probs(&packed, LogProbConfig::default())?;
                results.push([log_probs.of_targets, model.packed_loss(&packed)?]);
            }
            for (actual, expected) in results[0].iter().zip(&results[1]) {
                assert_near(actual, expected, 1e-5, &folder.to_string_lossy());
            }
        }
        Ok(())
    })?;
    Ok(())
}

#[test]
fn tensor_parallelism_is_refused_by_name() -> Result<()> {
    in_threads(2, &Device::Cpu, |world| {
        let world = world.with_tensor_parallel(2)?;
        for (family, obstacle) in [
            ("mixtral", "a mixture of experts"),
            ("qwen3_5", "Gated DeltaNet"),
            ("phi3", "one projection"),
            ("olmo2", "a norm over all heads"),
            ("gemma4", "blocks that share keys"),
        ] {
            let plan = tensor_parallel(&config_of(family)?);
            let vars = MixedVarMap::new(Precision::F32);
            assert_error(vars.split_layers(&world, plan), &[obstacle, "shard"]);
        }
        Ok(())
    })?;
    Ok(())
}

fn each_generates_the_greedy_tokens_of_transformers(device: &Device) -> Result<()> {
    for family in FAMILIES {
        let vars = MixedVarMap::new(Precision::F32);
        let model = load(family, &config_of(family)?, &vars, device)?;
        let recorded = tensors_of(fixture(family).join("greedy.safetensors"), device)?;
        let rows: Vec<Vec<u32>> = recorded["tokens"].to_dtype(DType::U32)?.to_vec2()?;
        // Each row is continued from its prompt, and from later points of its own continuation.
        let mut prompts = Vec::new();
        let mut continuations = Vec::new();
        for length in [4, 7, 5] {
            for row in &rows {
                prompts.push(Prompt::new(&row[..length], 0));
                continuations.push(&row[length..]);
            }
        }
        let config = SamplingConfig::new(8).temperature(0.0).max_rows(4);
        let completions = model.generate(&prompts, &config).context(family)?;
        for (completion, expected) in completions.iter().zip(continuations) {
            assert_eq!(&completion.tokens[..expected.len()], expected, "{family}");
        }
    }
    Ok(())
}

fn each_trains_adapters_on_nf4(device: &Device) -> Result<()> {
    let packed = packed_rows(device)?;
    for family in FAMILIES {
        let config = config_of(family)?;
        let lora_config = LoraConfig::new(2, config.projections());
        let vars = MixedVarMap::new(Precision::F32).quantize_nf4(config.projection_weights());
        let (model, lora) = Lora::build(lora_config.clone(), &vars, || {
            load(family, &config, &vars, device)
        })
        .context(family)?;

        // The same model on weights that are not quantized, but have the values of those that are.
        let plain_vars = MixedVarMap::new(Precision::F32);
        let (plain_model, _) = Lora::build(lora_config, &plain_vars, || {
            load(family, &config, &plain_vars, device)
        })?;
        for (name, seed) in lora.trained().names().iter().zip(0..) {
            let shape = vars.var(name)?.dims().to_vec();
            vars.set(name, &(random(&shape, seed, DType::F32, device)? * 0.2)?)?;
        }
        let mut changed = 0;
        for name in plain_vars.names() {
            let value = vars.master(&name)?;
            changed += usize::from(values(&value) != values(&plain_vars.master(&name)?));
            plain_vars.set(&name, &value)?;
        }
        let adapters = lora.trained().names();
        assert_eq!(changed, adapters.len() / 2 * 3, "{family}");

        let loss = model.with_recomputation().packed_loss(&packed)?;
        let expected = plain_model.packed_loss(&packed)?;
        assert_near(&loss, &expected, 1e-5, family);
        let grads = loss.backward()?;
        let expected = expected.backward()?;
        for name in adapters {
            let actual = grad(&grads, vars.var(&name)?.as_tensor());
            let expected = grad(&expected, plain_vars.var(&name)?.as_tensor());
            assert!(
                values(actual).iter().any(|&value| value != 0.0),
                "{family}: {name}"
            );
            assert_near(actual, expected, 2e-4, &format!("{family}: {name}"));
        }
    }
    Ok(())
}

fn adapters_on_experts_give_the_results_of_peft(device: &Device) -> Result<()> {
    for family in ["qwen3_moe", "gpt_oss", "olmoe"] {
        let config = config_of(family)?;
        let folder = fixture(family).join("adapter");
        let vars = MixedVarMap::new(Precision::F32);
        let build = || load(family, &config, &vars, device);
        let (model, lora) = Lora::build(LoraConfig::from_peft(&folder)?, &vars, build)?;
        lora.load_peft(&folder).context(family)?;
        assert_recorded(&folder, &model, &vars, 1e-4, device).context(family)?;

        let saved = tempfile::tempdir()?;
        lora.save_peft(saved.path())?;
        let file = "adapter_model.safetensors";
        assert_same_tensors(&saved.path().join(file), &folder.join(file))?;

        let base_vars = lora.base()?;
        let base = Decoder::new(&config, base_vars.var_builder(device))?;
        let expected = tensors_of(fixture(family).join("results.safetensors"), device)?;
        assert_near(
            &base.logits(&expected["inputs"])?,
            &expected["logits"],
            1e-4,
            family,
        );

        let adapted = model.logits(&expected["inputs"])?;
        lora.merge()?;
        assert_near(&base.logits(&expected["inputs"])?, &adapted, 1e-4, family);
        assert_error(lora.base(), &["merged"]);
    }
    Ok(())
}

fn assert_same_tensors(actual: &Path, expected: &Path) -> Result<()> {
    let actual = tensors_of(actual, &Device::Cpu)?;
    let expected = tensors_of(expected, &Device::Cpu)?;
    assert_eq!(
        BTreeSet::from_iter(actual.keys()),
        BTreeSet::from_iter(expected.keys())
    );
    for (name, expected) in &expected {
        let actual = &actual[name];
        assert_eq!(actual.dtype(), expected.dtype(), "{name}");
        assert_eq!(actual.dims(), expected.dims(), "{name}");
        assert_eq!(values(actual), values(expected), "{name}");
    }
    Ok(())
}

fn an_export_is_laid_out_as_its_source(device: &Device) -> Result<()> {
    for family in FAMILIES {
        let config = config_of(family)?;
        let vars = MixedVarMap::new(Precision::F32);
        load(family, &config, &vars, device)?;
        let folder = tempfile::tempdir()?;
        let export = Export::new(DType::BF16).like(fixture(family), config.import());
        export.save_folder(folder.path(), &vars).context(family)?;
        if family == "gpt_oss_mxfp4" {
            let vars = MixedVarMap::new(Precision::F32);
            let build = || Decoder::new(&config, vars.var_builder(device));
            let (model, _) = config.import().build(folder.path(), &vars, build)?;
            assert_recorded(&fixture(family), &model, &vars, 1e-4, device)?;
        } else {
            let file = "model.safetensors";
            assert_same_tensors(&folder.path().join(file), &fixture(family).join(file))?;
        }
    }
    Ok(())
}

#[test]
fn a_setting_that_would_change_the_results_is_refused_by_name() -> Result<()> {
    for (family, key, value, words) in [
        (
            "qwen3_moe",
            "num_experts_per_tok",
            json!(5),
            "at most the 4 experts",
        ),
        ("qwen3_moe", "num_experts", json!("4"), "num_experts \"4\""),
        (
            "qwen3_moe",
            "router_aux_loss_coef",
            json!(-1),
            "router_aux_loss_coef",
        ),
        ("glm4_moe", "n_group", json!(4), "6 experts form 4 groups"),
        ("mixtral", "hidden_act", json!("relu2"), "hidden_act"),
        ("gemma3", "text_config", Value::Null, "text_config"),
        (
            "gemma4_moe",
            "use_bidirectional_attention",
            json!("all"),
            "use_bidirectional_attention",
        ),
        (
            "qwen3_5_moe",
            "layer_types",
            json!(["mamba", "mamba"]),
            "layer_types",
        ),
        ("qwen3_5_moe", "linear_num_key_heads", json!(3), "key_heads"),
        (
            "phi3",
            "rope_scaling",
            json!({"type": "longrope", "short_factor": [1]}),
            "short_factor",
        ),
        (
            "mistral3",
            "quantization_config",
            json!({"quant_method": "fp8"}),
            "quantization_config",
        ),
    ] {
        let file = fixture(family).join("config-terse.json");
        let mut json: Value = serde_json::from_slice(&std::fs::read(file)?)?;
        json[key] = value;
        let model = DecoderConfig::from_json(&json.to_string()).and_then(|config| {
            Decoder::new(
                &config,
                MixedVarMap::new(Precision::F32).var_builder(&Device::Cpu),
            )
        });
        assert_error(model, &[words]);
    }
    Ok(())
}
