//! A decoder's cache gives the logits of a whole pass, whatever has changed since it was filled.

use crate::decoders::{FAMILIES, assert_near, changed, config_of, fixture, pretrained, results_of};
use crate::support::*;
use anyhow::Result;
use candle_apex::amp::{MixedVarMap, Precision};
use candle_apex::autograd::no_grad;
use candle_apex::checkpoint;
use candle_apex::lora::{Lora, LoraConfig};
use candle_apex::models::{Decoder, DecoderCache, DecoderConfig, LanguageModel};
use candle_apex::multi_tensor::Versions;
use candle_apex::optim::{AdamConfig, FusedAdam};
use candle_core::{Device, Tensor};
use candle_nn::Optimizer;
use serde_json::json;

on_each_device!(
    a_cache_gives_the_logits_of_a_whole_pass,
    a_cache_follows_a_change_to_any_weight,
    a_cache_follows_steps_and_loads,
    a_cache_follows_adapters_and_nf4,
    a_cache_serves_another_model_from_its_own_tokens,
);

fn a_cache_gives_the_logits_of_a_whole_pass(device: &Device) -> Result<()> {
    for family in FAMILIES {
        let model = pretrained(family, &MixedVarMap::new(Precision::F32), device)?;
        let expected = results_of(family, device)?;
        let mut cache = DecoderCache::default();
        let tokens = &expected["inputs"];
        for (start, end) in [(0, 5), (5, 6), (6, 7), (7, 12)] {
            assert_error(
                model.next_logits(&tokens.narrow(1, 0, 0)?, &mut cache),
                &["at least one"],
            );
            let logits = model.next_logits(&tokens.narrow(1, start, end - start)?, &mut cache)?;
            assert!(!logits.track_op());
            assert_near(
                &logits,
                &expected["logits"].narrow(1, end - 1, 1)?,
                1e-4,
                family,
            );
        }
        assert_error(
            model.next_logits(&tokens.repeat((1, 5))?, &mut cache),
            &["12 tokens", "context of 64"],
        );
        assert_error(
            model.next_logits(&tokens.narrow(0, 0, 1)?, &mut cache),
            &["a batch of 2", "one of 1"],
        );
    }
    Ok(())
}

/// The logits after the last of `tokens`, from a pass without a cache.
fn last_logits(model: &Decoder, tokens: &Tensor) -> Result<Tensor> {
    let logits = no_grad(|| model.logits(tokens))?;
    Ok(logits.narrow(1, tokens.dim(1)? - 1, 1)?)
}

/// Fills a cache, makes a `change` to the weights, and asserts that the cache then gives the logits
/// of the new weights.
fn assert_cache_follows(
    what: &str,
    model: &Decoder,
    device: &Device,
    change: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let tokens = Tensor::new(&[[4u32, 9, 1, 7, 12, 5]], device)?;
    let mut cache = DecoderCache::default();
    model.next_logits(&tokens.narrow(1, 0, 3)?, &mut cache)?;
    model.next_logits(&tokens.narrow(1, 3, 1)?, &mut cache)?;
    change()?;
    for position in [4, 5] {
        let logits = model.next_logits(&tokens.narrow(1, position, 1)?, &mut cache)?;
        let expected = last_logits(model, &tokens.narrow(1, 0, position + 1)?)?;
        assert_near(&logits, &expected, 1e-4, what);
    }
    Ok(())
}

fn negate(vars: &MixedVarMap, name: &str) -> Result<()> {
    Ok(vars.set(name, &vars.master(name)?.neg()?)?)
}

fn take_a_step(model: &Decoder, optimizer: &mut FusedAdam, device: &Device) -> Result<()> {
    let tokens = Tensor::new(&[[1u32, 2, 3, 4]], device)?;
    Ok(optimizer.backward_step(&model.loss(&tokens, &tokens)?)?)
}

fn a_cache_follows_a_change_to_any_weight(device: &Device) -> Result<()> {
    // Between them, these two have every kind of weight.
    for family in ["llama2", "gemma3"] {
        let vars = MixedVarMap::new(Precision::F32);
        let model = pretrained(family, &vars, device)?;
        for name in vars.names() {
            assert_cache_follows(&name, &model, device, || negate(&vars, &name))?;
        }
    }
    Ok(())
}

fn a_cache_follows_steps_and_loads(device: &Device) -> Result<()> {
    let vars = MixedVarMap::new(Precision::F32);
    let model = pretrained("qwen2", &vars, device)?;
    let mut adam = FusedAdam::for_vars(&vars, AdamConfig::new(0.05))?;
    let folder = tempfile::tempdir()?;
    let file = folder.path().join("run.safetensors");

    assert_cache_follows("a step", &model, device, || {
        take_a_step(&model, &mut adam, device)
    })?;
    checkpoint::save(&file, &[("model", &vars)])?;
    assert_cache_follows("an import", &model, device, || {
        config_of("qwen2")?.import().load(fixture("qwen2"), &vars)?;
        Ok(())
    })?;
    assert_cache_follows("a load", &model, device, || {
        checkpoint::load(&file, &mut [("model", &mut vars.clone())])?;
        Ok(())
    })?;
    assert_cache_follows("a step after a load", &model, device, || {
        take_a_step(&model, &mut adam, device)
    })?;

    // Reading the weights changes no version, so a cache is not refilled for each token.
    let weights = vars.all_vars();
    let versions = || Versions::of(weights.iter().map(|var| var.as_tensor()));
    let before = versions();
    assert_cache_follows("no change", &model, device, || Ok(()))?;
    assert_eq!(versions(), before);
    Ok(())
}

fn a_cache_follows_adapters_and_nf4(device: &Device) -> Result<()> {
    let vars = MixedVarMap::new(Precision::F32).quantize_nf4(|name| name.ends_with("_proj.weight"));
    let config = LoraConfig::new(2, DecoderConfig::PROJECTIONS);
    let (model, _lora) = Lora::build(config, &vars, || pretrained("qwen2", &vars, device))?;
    let mut adam = FusedAdam::for_vars(&vars, AdamConfig::new(0.05))?;
    assert_cache_follows("a step of the adapters", &model, device, || {
        take_a_step(&model, &mut adam, device)
    })?;
    for tensor in ["weight", "lora_A.weight", "lora_B.weight"] {
        let name = format!("model.layers.0.self_attn.v_proj.{tensor}");
        assert_cache_follows(&name, &model, device, || negate(&vars, &name))?;
    }
    Ok(())
}

fn a_cache_serves_another_model_from_its_own_tokens(device: &Device) -> Result<()> {
    let vars = MixedVarMap::new(Precision::F32);
    let model = pretrained("mistral", &vars, device)?;
    let other_rope = changed("mistral", json!({"rope_theta": 2.0}))??;
    let others = [
        Decoder::new(&other_rope, vars.var_builder(device))?,
        pretrained("mistral", &MixedVarMap::new(Precision::F32), device)?,
        pretrained("gemma3", &MixedVarMap::new(Precision::F32), device)?,
    ];

    let tokens = Tensor::new(&[[4u32, 9, 1, 7]], device)?;
    let buffer = Tensor::new(&[[4i64, 9, 1]], device)?;
    let mut cache = DecoderCache::default();
    model.next_logits(&buffer, &mut cache)?;
    buffer.slice_set(&buffer.zeros_like()?, 0, 0)?;

    for other in &others {
        let logits = other.next_logits(&tokens.narrow(1, 3, 1)?, &mut cache.clone())?;
        assert_near(&logits, &last_logits(other, &tokens)?, 1e-4, "the logits");
    }
    Ok(())
}
