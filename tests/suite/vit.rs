//! The ViT gives transformers' results, as `tests/fixtures/record_vit.py` saved them.

use crate::decoders::assert_near;
use crate::support::*;
use anyhow::{Context, Result};
use candle_apex::Generator;
use candle_apex::amp::{MixedVarMap, Precision};
use candle_apex::checkpoint::Import;
use candle_apex::loss::cross_entropy;
use candle_apex::models::{Vit, VitConfig};
use candle_core::{DType, Device, Module, Tensor};
use std::path::{Path, PathBuf};

on_each_device!(
    a_tiny_vit_is_that_of_transformers,
    dropout_is_drawn_only_when_asked_for
);

/// The folder of the tiny model's files.
pub fn fixture() -> PathBuf {
    "tests/fixtures/vit".into()
}

fn tiny() -> VitConfig {
    let sizes = VitConfig::BASE_16.image_size(12).patch_size(4).classes(3);
    sizes.width(16).mlp_width(24).heads(2).layers(2)
}

fn check(
    folder: &Path,
    config: VitConfig,
    precision: Precision,
    tolerance: f64,
    device: &Device,
) -> Result<()> {
    let saved = candle_core::safetensors::load(folder.join("results.safetensors"), device)?;
    let vars = MixedVarMap::new(precision);
    let (model, _) = Import::new().build(folder.join("model"), &vars, || {
        Vit::new(config, vars.var_builder(device))
    })?;
    let logits = model.forward(&saved["images"].to_dtype(precision.dtype())?)?;
    assert_near(
        &logits.to_dtype(DType::F32)?,
        &saved["logits"],
        tolerance,
        "the logits",
    );
    let grads = cross_entropy(&logits, &saved["labels"])?.backward()?;
    // A key's bias changes no attention weight, so its gradient is only rounding.
    for name in vars
        .names()
        .iter()
        .filter(|name| !name.ends_with("key.bias"))
    {
        let ours = grad(&grads, vars.var(name)?.as_tensor()).to_dtype(DType::F32)?;
        assert_near(&ours, &saved[&format!("grad.{name}")], tolerance, name);
    }
    Ok(())
}

fn a_tiny_vit_is_that_of_transformers(device: &Device) -> Result<()> {
    check(&fixture(), tiny(), Precision::F32, 1e-4, device)?;
    check(&fixture(), tiny(), Precision::Bf16, 0.08, device)
}

#[test]
#[ignore = "needs the files that record_vit.py writes, in the folder VIT"]
fn the_pretrained_vit_is_that_of_transformers() -> Result<()> {
    let folder = std::env::var_os("VIT").context("set VIT to the folder")?;
    let device = candle_apex::device::open_default()?;
    check(
        folder.as_ref(),
        VitConfig::BASE_16,
        Precision::F32,
        2e-4,
        &device,
    )
}

fn dropout_is_drawn_only_when_asked_for(device: &Device) -> Result<()> {
    let config = tiny().dropout(0.1).attention_dropout(0.1);
    let model = Vit::new(config, MixedVarMap::new(Precision::F32).var_builder(device))?;
    let images = random(&[2, 3, 12, 12], 1, DType::F32, device)?;
    let generator = Generator::new(1);
    let dropped = model.with_dropout(&generator).forward(&images)?;
    assert_ne!(values(&dropped), values(&model.forward(&images)?));
    // The embeddings have one dropout, and each layer three.
    assert_draws(&generator, 1, 7);

    let larger = Tensor::zeros((2, 3, 16, 16), DType::F32, device)?;
    assert_error(
        model.forward(&larger),
        &["[2, 3, 16, 16]", "[batch, 3, 12, 12]"],
    );
    Ok(())
}
