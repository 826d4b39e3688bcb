//! SmolLM3: a Llama in which some layers have no rope.

use super::Family;
use super::llama;
use crate::models::decoder::config::DecoderConfig;
use crate::models::decoder::json::{common::MAX_COUNT, layer_types, settings::Settings};
use candle_core::Result;
use serde_json::{Value, json};

pub const FAMILY: Family = Family {
    defaults,
    read,
    ..Family::LLAMA
};

fn defaults() -> Value {
    json!({
        "vocab_size": 128_256,
        "max_position_embeddings": 32_768,
        "hidden_size": 2048,
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "tie_word_embeddings": true,
        "pad_token_id": 128_004,
        "rope_theta": 2e6,
        "no_rope_layer_interval": 4,
    })
}

fn read(settings: Settings, config: &mut DecoderConfig) -> Result<()> {
    llama::read(settings, config)?;
    let layers = config.sizes.layers;
    // Despite its name, this list has a 1 for each layer that has a rope.
    let listed = settings.optional_list("no_rope_layers", "0s and 1s", Value::as_u64)?;
    let has_rope: Vec<bool> = match listed {
        Some(flags) if flags.len() >= layers => flags.iter().map(|&flag| flag != 0).collect(),
        Some(_) => return Err(settings.error("no_rope_layers", "it needs an entry for each layer")),
        None => {
            let period = settings.size("no_rope_layer_interval", MAX_COUNT)?;
            (0..layers)
                .map(layer_types::all_but_every(period))
                .collect()
        }
    };
    for (layer, &has_rope) in config.layers.iter_mut().zip(&has_rope) {
        layer.has_rope = has_rope;
    }
    let window = layer_types::window_if_used(settings)?;
    layer_types::set_windows(settings, config, window, |layer| {
        window.is_some() && !has_rope[layer]
    })
}
