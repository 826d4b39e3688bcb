//! Qwen3: a Llama with norms on each head of q and k.

use super::Family;
use super::qwen2;
use crate::models::decoder::config::{DecoderConfig, QkNorms};
use crate::models::decoder::json::{common, settings::Settings};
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
        "head_dim": 128,
        "sliding_window": 4096,
    })
}

fn read(settings: Settings, config: &mut DecoderConfig) -> Result<()> {
    config.attention.qk_norms = QkNorms::EachHead;
    common::set_attention_biases(settings, config)?;
    qwen2::set_windows(settings, config)
}
