//! Phi-3 and Phi-4: joined projections, a partial rope, and longrope.

use super::Family;
use crate::models::decoder::config::DecoderConfig;
use crate::models::decoder::json::{layer_types, rope::RopeForm, settings::Settings};
use candle_core::Result;
use serde_json::{Value, json};

pub const FAMILY: Family = Family {
    defaults,
    read,
    rope: RopeForm::PartialOrLong,
    ..Family::LLAMA
};

fn defaults() -> Value {
    json!({
        "vocab_size": 32_064,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "rms_norm_eps": 1e-5,
        "pad_token_id": 32_000,
    })
}

fn read(settings: Settings, config: &mut DecoderConfig) -> Result<()> {
    config.joins_projections = true;
    layer_types::set_all_windows(config, layer_types::window(settings)?);
    // transformers applies this dropout, and passes over `embd_pdrop`.
    config.branch_dropout = settings
        .optional_non_negative("resid_pdrop")?
        .unwrap_or(0.0) as f32;
    Ok(())
}
