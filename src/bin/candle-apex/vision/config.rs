//! Reads a model's sizes from the config.json of timm or of transformers.

use super::model::Sizes;
use anyhow::{Context, Result, bail, ensure};
use candle_apex::models::{ResNetConfig, VitConfig};
use clap::ValueEnum;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

#[derive(Clone, Copy, ValueEnum)]
pub enum Preset {
    /// One block a stage, at half the width: 1.2M parameters
    Tiny,
    Resnet18,
    Resnet34,
    Resnet50,
    Resnet101,
    Resnet152,
}

impl Preset {
    fn sizes(self) -> ResNetConfig {
        match self {
            Self::Tiny => ResNetConfig::RESNET_18.depths([1; 4]).width(32),
            Self::Resnet18 => ResNetConfig::RESNET_18,
            Self::Resnet34 => ResNetConfig::RESNET_34,
            Self::Resnet50 => ResNetConfig::RESNET_50,
            Self::Resnet101 => ResNetConfig::RESNET_101,
            Self::Resnet152 => ResNetConfig::RESNET_152,
        }
    }
}

pub fn is_of_transformers(config: &Value) -> bool {
    config.get("model_type").is_some()
}

pub fn sizes(config: &Value) -> Result<Sizes> {
    if !is_of_transformers(config) {
        return sizes_of_timm(config).map(Sizes::ResNet);
    }
    match &config["model_type"] {
        kind if kind == "resnet" => sizes_of_transformers(config).map(Sizes::ResNet),
        kind if kind == "vit" => sizes_of_vit(config).map(Sizes::Vit),
        kind => {
            bail!("config.json has the model_type {kind}; use a model with \"resnet\" or \"vit\"")
        }
    }
}

fn sizes_of_vit(config: &Value) -> Result<VitConfig> {
    require(config, "hidden_act", json!("gelu"))?;
    require(config, "num_channels", json!(3))?;
    // The narrow type refuses sizes that no memory could hold.
    let size = |key, default| setting::<u16>(config, key, default).map(usize::from);
    let head_size = size("hidden_size", 768)?.checked_div(size("num_attention_heads", 12)?);
    require(config, "head_dim", json!(head_size))?;
    let has_head = config["architectures"] != json!(["ViTModel"]);
    Ok(VitConfig::BASE_16
        .image_size(size("image_size", 224)?)
        .patch_size(size("patch_size", 16)?)
        .width(size("hidden_size", 768)?)
        .mlp_width(size("intermediate_size", 3072)?)
        .heads(size("num_attention_heads", 12)?)
        .layers(setting::<u8>(config, "num_hidden_layers", 12)?.into())
        .classes(if has_head { label_count(config) } else { 0 })
        .qkv_bias(setting(config, "qkv_bias", true)?)
        .norm_eps(setting(config, "layer_norm_eps", 1e-12)?)
        .dropout(setting(config, "hidden_dropout_prob", 0.0)?)
        .attention_dropout(setting(config, "attention_probs_dropout_prob", 0.0)?))
}

/// The number of classes in a config of transformers.
fn label_count(config: &Value) -> usize {
    config["id2label"]
        .as_object()
        .map_or(2, |labels| labels.len())
}

fn sizes_of_timm(config: &Value) -> Result<ResNetConfig> {
    let name = &config["architecture"];
    let Ok(preset) = Preset::from_str(name.as_str().unwrap_or_default(), false) else {
        bail!(
            "config.json has the architecture {name}; use a plain ResNet, such as \
             timm/resnet18.a1_in1k"
        );
    };
    require(config, "model_args", json!({}))?;
    require(config, "global_pool", json!("avg"))?;
    let classes = setting(config, "num_classes", 1000)?;
    let small_stem = setting(config, "small_stem", false)?;
    Ok(preset.sizes().classes(classes).small_stem(small_stem))
}

fn sizes_of_transformers(config: &Value) -> Result<ResNetConfig> {
    require(config, "hidden_act", json!("relu"))?;
    require(config, "num_channels", json!(3))?;
    require(config, "downsample_in_first_stage", json!(false))?;
    require(config, "downsample_in_bottleneck", json!(false))?;

    // The narrow types refuse sizes that no memory could hold.
    let width = usize::from(setting::<u16>(config, "embedding_size", 64)?);
    let depths = setting::<[u8; 4]>(config, "depths", [3, 4, 6, 3])?;
    let layer_type = setting(config, "layer_type", "bottleneck".to_owned())?;
    let is_bottleneck = layer_type == "bottleneck";

    let expansion = if is_bottleneck { 4 } else { 1 };
    let widths = [1, 2, 4, 8].map(|factor| width * factor * expansion);
    let given = setting(config, "hidden_sizes", [256, 512, 1024, 2048])?;
    ensure!(
        given == widths,
        "config.json has the hidden_sizes {given:?}; with its embedding_size, only {widths:?} are \
         built"
    );
    Ok(ResNetConfig::RESNET_50
        .width(width)
        .depths(depths.map(usize::from))
        .bottleneck(is_bottleneck)
        .classes(label_count(config)))
}

/// The value of `key`, or `default` if the config has none.
pub fn setting<T: DeserializeOwned>(config: &Value, key: &str, default: T) -> Result<T> {
    match &config[key] {
        Value::Null => Ok(default),
        value => T::deserialize(value)
            .with_context(|| format!("the model's {key} is {value}, which is not supported")),
    }
}

/// Checks a setting that our models do not vary. It must be absent, or equal to `only`.
fn require(config: &Value, key: &str, only: Value) -> Result<()> {
    let given = &config[key];
    ensure!(
        given.is_null() || *given == only,
        "config.json has the {key} {given}; use a model with {only}"
    );
    Ok(())
}
