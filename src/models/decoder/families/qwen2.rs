//! Qwen2 and Qwen2.5: a Llama with biases on q, k and v.

use super::Family;
use crate::models::decoder::config::DecoderConfig;
use crate::models::decoder::json::{layer_types, settings::Settings};
use candle_core::Result;
use serde_json::{Value, json};

pub const FAMILY: Family = Family {
    defaults,
    read,
    ..Family::LLAMA
};

fn defaults() -> Value {
    json!({
        "vocab_size": 151_936,
        "max_position_embeddings": 32_768,
        "intermediate_size": 22_016,
        "num_key_value_heads": 32,
        "sliding_window": 4096,
    })
}

fn read(settings: Settings, config: &mut DecoderConfig) -> Result<()> {
    config.biases.qkv = true;
    set_windows(settings, config)
}

/// Under `use_sliding_window`, the layers from `max_window_layers` on have a window.
pub fn set_windows(settings: Settings, config: &mut DecoderConfig) -> Result<()> {
    let window = layer_types::window_if_used(settings)?;
    let first = settings.optional_integer("max_window_layers", 0..=1 << 20)?;
    let first = first.unwrap_or(28) as usize;
    layer_types::set_windows(settings, config, window, |layer| {
        window.is_some() && layer >= first
    })
}
