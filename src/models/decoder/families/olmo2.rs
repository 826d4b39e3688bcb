//! OLMo 2: norms on each branch's result, and over all heads of q and k together.

use super::Family;
use crate::models::decoder::config::{DecoderConfig, NormPlacement, QkNorms};
use crate::models::decoder::json::{common, settings::Settings};
use candle_core::Result;
use serde_json::{Value, json};

pub const FAMILY: Family = Family {
    defaults,
    read,
    ..Family::LLAMA
};

pub fn defaults() -> Value {
    json!({
        "vocab_size": 50_304,
        "rms_norm_eps": 1e-5,
        "pad_token_id": 1,
    })
}

pub fn read(settings: Settings, config: &mut DecoderConfig) -> Result<()> {
    config.norm_placement = NormPlacement::Post;
    config.attention.qk_norms = QkNorms::AllHeadsTogether;
    common::set_attention_biases(settings, config)
}
