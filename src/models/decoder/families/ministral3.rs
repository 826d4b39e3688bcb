//! Ministral 3: a Mistral whose queries grow with their position.

use super::Family;
use crate::models::decoder::config::{DecoderConfig, QueryGrowth};
use crate::models::decoder::json::{layer_types, rope, settings::Settings};
use candle_core::Result;
use serde_json::{Value, json};

pub const FAMILY: Family = Family {
    defaults,
    read,
    ..Family::LLAMA
};

fn defaults() -> Value {
    json!({
        "vocab_size": 131_072,
        "max_position_embeddings": 262_144,
        "intermediate_size": 14_336,
        "num_hidden_layers": 34,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "pad_token_id": 11,
        "rope_parameters": {
            "type": "yarn",
            "rope_theta": 1e6,
            "factor": 16.0,
            "original_max_position_embeddings": 16_384,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "llama_4_scaling_beta": 0.1,
        },
    })
}

fn read(settings: Settings, config: &mut DecoderConfig) -> Result<()> {
    layer_types::set_all_windows(config, layer_types::window(settings)?);
    let json = rope::only_rope(settings)?;
    let rope = Settings::new(&json);
    if let Some(beta) = rope.optional_non_negative("llama_4_scaling_beta")? {
        let period = rope.size(rope::ORIGINAL_CONTEXT, usize::MAX >> 1)?;
        config.attention.query_growth = Some(QueryGrowth { beta, period });
    }
    Ok(())
}
