//! Mistral and Ministral: a Llama with a sliding window.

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
        "max_position_embeddings": 131_072,
        "intermediate_size": 14_336,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    })
}

fn read(settings: Settings, config: &mut DecoderConfig) -> Result<()> {
    let window = layer_types::window(settings)?;
    layer_types::set_windows(settings, config, window, |_| window.is_some())
}
