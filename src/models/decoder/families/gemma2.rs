//! Gemma 2: norms on both sides of each branch, windows on every second layer, and soft caps.

use super::Family;
use crate::models::decoder::config::{DecoderConfig, EmbeddingScale, NormPlacement, NormWeight};
use crate::models::decoder::json::{common, layer_types, settings::Settings};
use candle_core::Result;
use serde_json::{Value, json};

pub const FAMILY: Family = Family {
    defaults,
    read,
    activation_key: "hidden_activation",
    ..Family::LLAMA
};

pub fn defaults() -> Value {
    json!({
        "vocab_size": 256_000,
        "max_position_embeddings": 8192,
        "num_hidden_layers": 26,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "tie_word_embeddings": true,
        "pad_token_id": 0,
        "sliding_window": 4096,
        "query_pre_attn_scalar": 256,
    })
}

fn read(settings: Settings, config: &mut DecoderConfig) -> Result<()> {
    set_shared_choices(settings, config, 2)?;
    config.attention.cap = settings.optional_positive("attn_logit_softcapping", Some(50.0))?;
    config.logit_cap = settings.optional_positive("final_logit_softcapping", Some(30.0))?;
    Ok(())
}

/// What Gemma 3 has too. Of every `period` layers, all but the last have a window.
pub fn set_shared_choices(
    settings: Settings,
    config: &mut DecoderConfig,
    period: usize,
) -> Result<()> {
    config.embedding_scale = EmbeddingScale::RootOfWidth;
    config.norm_weight = NormWeight::OnePlus;
    config.norm_placement = NormPlacement::Sandwich;
    let scalar = settings.positive("query_pre_attn_scalar", None)?;
    config.attention.scale = Some(scalar.powf(-0.5));
    common::set_attention_biases(settings, config)?;
    let window = layer_types::window(settings)?;
    layer_types::set_windows(settings, config, window, layer_types::all_but_every(period))
}
