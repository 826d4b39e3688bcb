//! Gemma 3: a Gemma 2 with norms on q and k in the place of the cap on its scores.

use super::{Family, gemma2};
use crate::models::decoder::config::{DecoderConfig, QkNorms};
use crate::models::decoder::json::rope::RopeForm;
use crate::models::decoder::json::settings::{Settings, overlay};
use candle_core::Result;
use serde_json::{Value, json};

pub const FAMILY: Family = Family {
    defaults,
    read,
    rope: RopeForm::ByLayerType,
    ..gemma2::FAMILY
};

fn defaults() -> Value {
    let own = json!({
        "vocab_size": 262_208,
        "max_position_embeddings": 131_072,
        "sliding_window_pattern": 6,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
    });
    overlay(gemma2::defaults(), &own)
}

fn read(settings: Settings, config: &mut DecoderConfig) -> Result<()> {
    let period = settings.size("sliding_window_pattern", 1 << 20)?;
    gemma2::set_shared_choices(settings, config, period)?;
    config.attention.qk_norms = QkNorms::EachHead;
    let fix = "transformers does not apply it to Gemma 3, so set it to null";
    settings.refuse_unless("attn_logit_softcapping", Value::Null, fix)?;
    // Nor does transformers cap the logits of the class that has a vision tower.
    if !config.files.is_multimodal {
        config.logit_cap = settings.optional_positive("final_logit_softcapping", None)?;
    }
    Ok(())
}
