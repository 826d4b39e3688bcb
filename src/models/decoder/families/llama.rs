//! Llama 2 to 3.3, and the many models that share their `model_type`.

use crate::models::decoder::config::DecoderConfig;
use crate::models::decoder::json::common;
use crate::models::decoder::json::settings::Settings;
use candle_core::Result;

pub fn read(settings: Settings, config: &mut DecoderConfig) -> Result<()> {
    config.biases.mlp = settings.flag("mlp_bias", false)?;
    common::set_attention_biases(settings, config)
}
