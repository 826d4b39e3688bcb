//! Granite: a Llama with four constant factors.

use super::{Family, llama};
use crate::models::decoder::config::{DecoderConfig, EmbeddingScale};
use crate::models::decoder::json::settings::Settings;
use candle_core::Result;

pub const FAMILY: Family = Family {
    read,
    ..Family::LLAMA
};

fn read(settings: Settings, config: &mut DecoderConfig) -> Result<()> {
    let factor = |key: &str| settings.positive(key, Some(1.0));
    config.embedding_scale = EmbeddingScale::Factor(factor("embedding_multiplier")?);
    config.attention.scale = Some(factor("attention_multiplier")?);
    config.branch_scale = factor("residual_multiplier")?;
    config.logit_scale = factor("logits_scaling")?.recip();
    llama::read(settings, config)
}
