//! gpt-oss: experts with biases and a clamped activation, and attention with sinks.

use super::Family;
use crate::models::decoder::config::DecoderConfig;
use crate::models::decoder::json::{
    common,
    experts::{self, ExpertKeys},
    layer_types,
    settings::Settings,
};
use crate::ops::GatedActivation;
use candle_core::Result;
use serde_json::{Value, json};

pub const FAMILY: Family = Family {
    defaults,
    read,
    ..Family::LLAMA
};

fn defaults() -> Value {
    json!({
        "vocab_size": 201_088,
        "max_position_embeddings": 131_072,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 36,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "rms_norm_eps": 1e-5,
        "attention_bias": true,
        "sliding_window": 128,
        "rope_theta": 150_000.0,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 32.0,
            "truncate": false,
            "original_max_position_embeddings": 4096,
        },
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "router_aux_loss_coef": 0.001,
    })
}

fn read(settings: Settings, config: &mut DecoderConfig) -> Result<()> {
    config.attention.has_sinks = true;
    common::set_attention_biases(settings, config)?;
    let window = layer_types::window(settings)?;
    layer_types::set_windows(settings, config, window, layer_types::all_but_every(2))?;
    config.files.transposes_experts = true;

    let keys = ExpertKeys {
        count: "num_local_experts",
        picks: "num_experts_per_tok",
        width: "intermediate_size",
    };
    let activation = GatedActivation::Clamped {
        alpha: settings.positive("swiglu_alpha", Some(1.702))?,
        limit: settings.positive("swiglu_limit", Some(7.0))?,
    };
    // A softmax over the picked logits equals their shares of the softmax over all.
    let layer = experts::read(settings, config, keys)?
        .activation(activation)
        .has_biases(true)
        .router_name("router");
    experts::set(settings, config, layer, |_| true)
}
