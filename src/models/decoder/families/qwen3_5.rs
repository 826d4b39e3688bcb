//! Qwen3.5: most layers are Gated DeltaNet, and the rest are attention with an output gate.
//!
//! Its rope has three axes for images, which all have the token's position for text.

use super::Family;
use crate::GatedDeltaNetConfig;
use crate::models::decoder::config::{DecoderConfig, NormWeight, QkNorms};
use crate::models::decoder::json::{
    common::{self, MAX_COUNT},
    layer_types,
    rope::RopeForm,
    settings::Settings,
};
use crate::ops::GatedActivation;
use candle_core::Result;
use serde_json::{Value, json};

pub const FAMILY: Family = Family {
    defaults,
    read,
    rope: RopeForm::Partial,
    ..Family::LLAMA
};

pub fn defaults() -> Value {
    json!({
        "vocab_size": 248_320,
        "intermediate_size": 12_288,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32_768,
        "num_attention_heads": 16,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4,
        "linear_num_key_heads": 16,
        "linear_key_head_dim": 128,
        "linear_num_value_heads": 32,
        "linear_value_head_dim": 128,
    })
}

pub fn read(settings: Settings, config: &mut DecoderConfig) -> Result<()> {
    config.norm_weight = NormWeight::OnePlus;
    config.attention.qk_norms = QkNorms::EachHead;
    config.attention.has_output_gate = true;
    common::set_attention_biases(settings, config)?;
    if config.activation != GatedActivation::Silu {
        return Err(settings.error("hidden_act", "Gated DeltaNet has only silu"));
    }

    let size = |key: &str| settings.size(key, MAX_COUNT);
    let delta_net = GatedDeltaNetConfig::new(config.sizes.width)
        .key_heads(size("linear_num_key_heads")?)
        .key_size(size("linear_key_head_dim")?)
        .value_heads(size("linear_num_value_heads")?)
        .value_size(size("linear_value_head_dim")?)
        .conv_taps(size("linear_conv_kernel_dim")?)
        .norm_eps(config.sizes.norm_eps);
    if !delta_net.value_heads.is_multiple_of(delta_net.key_heads) {
        let fix = "it must be a multiple of linear_num_key_heads";
        return Err(settings.error("linear_num_value_heads", fix));
    }
    let rule = layer_types::all_but_every(size("full_attention_interval")?);
    let is_linear = layer_types::read(settings, config.sizes.layers, "linear_attention", rule)?;
    for (layer, is_linear) in config.layers.iter_mut().zip(is_linear) {
        layer.delta_net = is_linear.then_some(delta_net);
    }
    Ok(())
}
