//! The decoder against transformers, on the tiny models of `tests/fixtures/record_decoders.py`.

use crate::support::*;
use anyhow::Result;
use candle_apex::amp::{MixedVarMap, Precision};
use candle_apex::autograd::no_grad;
use candle_apex::checkpoint::{Import, stored_dtype};
use candle_apex::models::{
    Decoder, DecoderConfig, Documents, LanguageModel, LlamaConfig, Packed, Split,
};
use candle_apex::multi_tensor::GradAccumulator;
use candle_apex::{Embedding, Generator, loss::CrossEntropy};
use candle_core::{DType, Device, Module, Tensor};
use serde_json::{Value, json};
use std::collections::HashMap;
use std::path::{Path, PathBuf};

on_each_device!(
    each_family_gives_the_results_of_transformers,
    each_family_gives_those_logits_in_two_stages,
    packed_documents_give_the_loss_of_separate_ones,
    capped_logits_are_taken_in_parts,
    a_pad_token_gets_no_gradient_from_a_lookup,
    attention_dropout_is_applied_when_asked,
);

pub const FAMILIES: [&str; 7] = [
    "llama2", "llama3", "mistral", "qwen2", "qwen3", "gemma2", "gemma3",
];

pub fn fixture(name: &str) -> PathBuf {
    Path::new("tests/fixtures/decoders").join(name)
}

pub fn config_of(family: &str) -> Result<DecoderConfig> {
    Ok(DecoderConfig::from_json(&std::fs::read_to_string(
        fixture(family).join("config.json"),
    )?)?)
}

/// Reads the family's config in transformers 4's keys, with the entries of `changes` put in.
pub fn changed(family: &str, changes: Value) -> Result<candle_core::Result<DecoderConfig>> {
    let file = fixture(family).join("config-4.json");
    let mut config: Value = serde_json::from_slice(&std::fs::read(file)?)?;
    if let Value::Object(entries) = changes {
        for (key, value) in entries {
            config[key] = value;
        }
    }
    Ok(DecoderConfig::from_json(&config.to_string()))
}

pub fn pretrained(
    family: &str,
    vars: &MixedVarMap,
    device: &Device,
) -> candle_core::Result<Decoder> {
    let config = config_of(family).map_err(candle_core::Error::msg)?;
    Ok(config
        .import()
        .build(fixture(family), vars, || {
            Decoder::new(&config, vars.var_builder(device))
        })?
        .0)
}

pub fn results_of(name: &str, device: &Device) -> Result<HashMap<String, Tensor>> {
    Ok(candle_core::safetensors::load(
        fixture(name).join("results.safetensors"),
        device,
    )?)
}

/// Asserts that no error is larger than `share` of the largest expected value.
#[track_caller]
pub fn assert_near(actual: &Tensor, expected: &Tensor, share: f64, what: &str) {
    let expected = values(expected);
    let largest = expected
        .iter()
        .fold(1e-4, |most, value| value.abs().max(most));
    assert_within(&values(actual), &expected, (0.0, share * largest), what);
}

/// Compares the loss, the logits and the gradients with those recorded under `name`. Exactly the
/// recorded weights must have a gradient.
pub fn assert_results(
    name: &str,
    model: &Decoder,
    vars: &MixedVarMap,
    share: f64,
    device: &Device,
) -> Result<()> {
    assert_recorded(&fixture(name), model, vars, share, device)
}

/// [`assert_results`] for the results in any folder.
pub fn assert_recorded(
    folder: &Path,
    model: &Decoder,
    vars: &MixedVarMap,
    share: f64,
    device: &Device,
) -> Result<()> {
    let expected = candle_core::safetensors::load(folder.join("results.safetensors"), device)?;
    let name = format!("{} in {}", folder.display(), vars.precision());
    let loss = model.loss(&expected["inputs"], &expected["targets"])?;
    assert_near(
        &loss,
        &expected["loss"],
        share,
        &format!("{name}: the loss"),
    );
    assert_near(
        &model.logits(&expected["inputs"])?,
        &expected["logits"],
        share,
        &format!("{name}: the logits"),
    );
    let grads = loss.backward()?;
    let mut compared = 0;
    for weight in vars.names() {
        if let Some(grad) = grads.get(vars.var(&weight)?.as_tensor()) {
            assert_near(
                grad,
                &expected[&format!("grad.{weight}")],
                share,
                &format!("{name}: {weight}"),
            );
            compared += 1;
        }
    }
    assert_eq!(compared, expected.len() - 4, "{name}");
    Ok(())
}

/// The error that a tensor may have, as a share of its largest value. The half-precision bounds
/// are about twice the CPU's errors, since a GPU rounds in other places.
fn tolerance(family: &str, precision: Precision) -> f64 {
    // Gemma normalizes each branch's result, which magnifies the rounding of a small one.
    let is_gemma = family.starts_with("gemma");
    match precision {
        Precision::Bf16 if is_gemma => 0.07,
        Precision::Bf16 => 0.03,
        Precision::F16 if is_gemma => 0.009,
        Precision::F16 => 0.004,
        _ => 1e-4,
    }
}

fn each_family_gives_the_results_of_transformers(device: &Device) -> Result<()> {
    for family in FAMILIES {
        assert_eq!(
            changed(family, json!({}))??,
            config_of(family)?,
            "{family} in transformers 4 and 5"
        );
        for precision in [Precision::F32, Precision::F16, Precision::Bf16] {
            let vars = MixedVarMap::new(precision);
            let model = pretrained(family, &vars, device)?;
            let share = tolerance(family, precision);
            assert_results(family, &model, &vars, share, device)?;
            assert_results(family, &model.with_recomputation(), &vars, share, device)?;
        }
    }
    Ok(())
}

fn each_family_gives_those_logits_in_two_stages(device: &Device) -> Result<()> {
    for family in FAMILIES {
        let vars = MixedVarMap::new(Precision::F32);
        let config = config_of(family)?;
        let vb = vars.var_builder(device);
        let split = Split::new(&config, &[Some(vb.clone()), Some(vb)])?;
        config.import().load(fixture(family), &vars)?;
        let expected = results_of(family, device)?;
        let logits = split.logits(&expected["inputs"])?;
        assert_near(&logits, &expected["logits"], 1e-4, family);
    }
    Ok(())
}

#[test]
fn a_setting_that_would_change_the_results_is_refused_by_name() -> Result<()> {
    let rope = |scaling: Value| json!({"rope_scaling": scaling});
    for (family, changes, words) in [
        (
            "llama2",
            json!({"model_type": "mamba"}),
            "model_type \"mamba\"",
        ),
        (
            "llama2",
            json!({"hidden_act": "relu2"}),
            "hidden_act \"relu2\"",
        ),
        ("llama2", json!({"hidden_size": "16"}), "hidden_size \"16\""),
        (
            "llama2",
            json!({"num_hidden_layers": 1e9}),
            "num_hidden_layers",
        ),
        (
            "llama2",
            json!({"num_key_value_heads": 3}),
            "num_key_value_heads",
        ),
        ("llama2", json!({"head_dim": 3}), "head_size is 3"),
        ("llama2", json!({"mlp_bias": "true"}), "mlp_bias"),
        ("llama2", json!({"pad_token_id": 20}), "pad_token_id 20"),
        (
            "llama2",
            json!({"attention_dropout": 1}),
            "attention_dropout is 1",
        ),
        ("llama2", json!({"is_causal": false}), "is_causal"),
        (
            "llama2",
            json!({"partial_rotary_factor": 0.5}),
            "partial_rotary_factor 0.5",
        ),
        (
            "llama2",
            json!({"quantization_config": {"bits": 4}}),
            "quantization_config",
        ),
        (
            "llama2",
            rope(json!({"type": "dynamic", "factor": 2})),
            "type \"dynamic\"",
        ),
        (
            "llama2",
            rope(json!({"rope_type": "longrope"})),
            "rope_type \"longrope\"",
        ),
        (
            "llama2",
            rope(json!({"rope_type": "linear"})),
            "factor null",
        ),
        (
            "llama2",
            rope(json!({"rope_type": "default", "partial_rotary_factor": 0.5})),
            "partial_rotary_factor",
        ),
        ("llama2", rope(json!("linear")), "rope_scaling"),
        (
            "qwen2",
            json!({"layer_types": ["full_attention"]}),
            "layer_types",
        ),
        (
            "qwen2",
            json!({"layer_types": ["full_attention", "linear_attention"]}),
            "layer_types",
        ),
        (
            "qwen3",
            json!({"layer_types": ["full_attention", "sliding_attention"]}),
            "use_sliding_window",
        ),
        (
            "gemma2",
            json!({"rope_parameters": {"full_attention": {}}}),
            "rope_parameters",
        ),
        (
            "gemma3",
            json!({"use_bidirectional_attention": true}),
            "use_bidirectional_attention",
        ),
        (
            "gemma3",
            json!({"attn_logit_softcapping": 50}),
            "attn_logit_softcapping",
        ),
    ] {
        assert_error(changed(family, changes)?, &["config.json", words]);
    }
    for text in ["", "[]", "{}"] {
        assert_error(DecoderConfig::from_json(text), &["config.json"]);
    }
    let sizes = DecoderConfig::from_json("\u{feff}{\"model_type\": \"gemma2\"}")?.sizes();
    assert_eq!(
        (sizes.width, sizes.kv_heads, sizes.head_size, sizes.tied),
        (2304, 4, 256, true)
    );
    Ok(())
}

fn packed_documents_give_the_loss_of_separate_ones(device: &Device) -> Result<()> {
    let chats = [7u32, 2, 12, 5, 1, 9].map(|len| {
        (
            Vec::from_iter((0..len).map(|i| (i * 7 + len) % 20)),
            Vec::from_iter((0..len).map(|i| i % 3 != 2)),
        )
    });
    let mut documents = Documents::default();
    for (tokens, learned) in &chats {
        documents.push(tokens, learned)?;
    }
    let rows = documents.pack(0..6, 14)?;
    assert_eq!(rows, [vec![0, 1, 3], vec![2, 4], vec![5]]);
    assert_error(documents.pack(0..6, 11), &["document 2 has 12 tokens"]);
    assert_error(documents.batch(&rows, 13, device), &["row 0"]);
    assert_error(documents.batch(&[vec![6]], 13, device), &["index is 6"]);
    let (packed, count) = documents.batch(&rows, 14, device)?;
    for family in ["llama3", "gemma2", "gemma3"] {
        let vars = MixedVarMap::new(Precision::F32);
        let model = pretrained(family, &vars, device)?;
        let mut total = Tensor::zeros((), DType::F32, device)?;
        let mut counted = 0;
        for (tokens, learned) in &chats {
            let logits = model
                .logits(&Tensor::new(&tokens[..], device)?.unsqueeze(0)?)?
                .get(0)?;
            for next in (1..tokens.len()).filter(|&next| learned[next]) {
                let chances = candle_nn::ops::log_softmax(&logits.get(next - 1)?, 0)?;
                total = (total - chances.get(tokens[next] as usize)?)?;
                counted += 1;
            }
        }
        assert_eq!(count, counted);
        let loss = model.with_recomputation().packed_loss(&packed)?;
        let expected = (total / counted as f64)?;
        assert_near(&loss, &expected, 1e-5, family);
        let grads = loss.backward()?;
        let expected = expected.backward()?;
        vars.all_vars()
            .iter()
            .for_each(|var| assert_near(grad(&grads, var), grad(&expected, var), 1e-4, family));
    }
    Ok(())
}

fn capped_logits_are_taken_in_parts(device: &Device) -> Result<()> {
    let config = changed(
        "gemma2",
        json!({"vocab_size": 1 << 20, "hidden_size": 4, "num_hidden_layers": 1, "tie_word_embeddings": false}),
    )??;
    let vars = MixedVarMap::new(Precision::F32);
    let model = Decoder::new(&config, vars.var_builder(device))?;
    let tokens = Tensor::arange(0u32, 66, device)?.reshape((2, 33))?;
    let targets = Tensor::from_iter(
        (0..66).map(|i| if i % 4 == 0 { Packed::IGNORED } else { i * 999 }),
        device,
    )?;
    let targets = targets.reshape((2, 33))?;
    let norm = vars.var("model.norm.weight")?;
    let results =
        |loss: Tensor| anyhow::Ok((loss.detach(), grad(&loss.backward()?, &norm).clone()));
    let (loss, gradient) = results(model.loss(&tokens, &targets)?)?;
    let expected = results(
        CrossEntropy::new()
            .ignore_index(-100)
            .forward(&model.logits(&tokens)?, &targets)?,
    )?;
    assert_near(&loss, &expected.0, 1e-6, "the loss");
    assert_near(&gradient, &expected.1, 1e-3, "the gradient");
    Ok(())
}

fn a_pad_token_gets_no_gradient_from_a_lookup(device: &Device) -> Result<()> {
    let vars = MixedVarMap::new(Precision::Bf16);
    let table = vars.var_builder(device).get((3, 2), "table")?;
    let embedding = Embedding::new(table.clone(), 2).padding_idx(Some(1));
    let tokens = Tensor::new(&[1u32, 2, 1, 2], device)?;
    assert_exact(
        &values(grad(
            &embedding.forward(&tokens)?.sum_all()?.backward()?,
            &table,
        )),
        &[0., 0., 0., 0., 2., 2.],
    );
    // The sums hold a gradient for that row before the lookup adds its own.
    let mut sums = GradAccumulator::new(vars.all_vars());
    sums.backward(&table.sum_all()?, 1.0)?;
    sums.backward(&embedding.forward(&tokens)?.sum_all()?, 1.0)?;
    assert_exact(
        &values(grad(&sums.take(), &table)),
        &[1., 1., 1., 1., 3., 3.],
    );
    assert_error(
        embedding.padding_idx(Some(3)).forward(&tokens),
        &["padding_idx is 3"],
    );
    Ok(())
}

fn attention_dropout_is_applied_when_asked(device: &Device) -> Result<()> {
    let config = changed("mistral", json!({"attention_dropout": 0.5}))??;
    let model = Decoder::new(
        &config,
        MixedVarMap::new(Precision::F32).var_builder(device),
    )?;
    let tokens = Tensor::new(&[[1u32, 2, 3, 4]], device)?;
    let generator = Generator::new(3);
    assert_ne!(
        values(&model.with_dropout(&generator).logits(&tokens)?),
        values(&model.logits(&tokens)?)
    );
    assert_draws(&generator, 3, 2);
    Ok(())
}

#[test]
fn a_model_is_built_from_what_torch_saves() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let device = &Device::Cpu;
    let config = config_of("llama3")?;
    let file = folder.path().join("pytorch_model.bin");
    let bytes = std::fs::read(fixture("pytorch_model.bin"))?;
    let expected = results_of("llama3", device)?;
    let build = |vars: &MixedVarMap| {
        config.import().build(&folder, vars, || {
            Decoder::new(&config, vars.var_builder(device))
        })
    };
    std::fs::write(&file, &bytes)?;
    assert_eq!(stored_dtype(&folder)?, DType::BF16);
    // bf16 is read in place, and f32 is converted.
    for (precision, share) in [(Precision::Bf16, 0.01), (Precision::F32, 1e-4)] {
        let (model, _) = build(&MixedVarMap::new(precision))?;
        assert_near(
            &no_grad(|| model.logits(&expected["inputs"]))?,
            &expected["logits"],
            share,
            "the logits",
        );
    }
    let vars = MixedVarMap::new(Precision::F32);
    for broken in [&bytes[..bytes.len() / 2], b"\x80\x02}q\x00.", b""] {
        std::fs::write(&file, broken)?;
        assert_error(build(&vars), &["pytorch_model.bin", "state dict"]);
    }
    for place in (0..bytes.len()).step_by(97) {
        let mut damaged = bytes.clone();
        damaged[place] ^= 0x55;
        std::fs::write(&file, damaged)?;
        let vars = MixedVarMap::new(Precision::F32);
        assert!(build(&vars).is_ok() || vars.names().is_empty());
    }
    Ok(())
}

#[test]
fn building_from_a_file_draws_only_what_that_lacks() -> Result<()> {
    let vars = MixedVarMap::new(Precision::Bf16);
    let device = &Device::Cpu;
    let larger = DecoderConfig::from(LlamaConfig::SMOLLM2_135M.vocabulary(5).layers(1));
    let build = || Decoder::new(&larger, vars.var_builder(device));
    assert_error(
        larger.import().build(fixture("llama3"), &vars, build),
        &["has shape"],
    );
    assert_eq!(vars.names(), [""; 0]);

    let folder = tempfile::tempdir()?;
    let file = folder.path().join("weights");
    let exact = Tensor::new(&[1.001f32, -3.0], device)?;
    exact.save_safetensors("held", &file)?;
    let get = |name: &str, stdev| {
        vars.var_builder(device).get_with_hints(
            2,
            name,
            candle_nn::Init::Randn { mean: 0.0, stdev },
        )
    };
    // No value could be drawn with such a spread.
    let ((_, new), report) = Import::new()
        .partial(true)
        .build(&file, &vars, || Ok((get("held", -1.0)?, get("new", 1.0)?)))?;
    assert_eq!(
        (values(&vars.master("held")?), report.missing),
        (values(&exact), vec!["new".into()])
    );
    assert_ne!(values(&new), [0.0; 2]);
    Ok(())
}
