//! OLMo 3: an OLMo 2 with a window on three layers of four. Only the others scale their rope.

use super::{Family, olmo2};
use crate::models::decoder::config::DecoderConfig;
use crate::models::decoder::json::layer_types;
use crate::models::decoder::json::rope::RopeForm;
use crate::models::decoder::json::settings::{Settings, overlay};
use candle_core::Result;
use serde_json::{Value, json};

pub const FAMILY: Family = Family {
    defaults,
    read,
    rope: RopeForm::ByLayerType,
    ..Family::LLAMA
};

fn defaults() -> Value {
    let own = json!({
        "sliding_window": 4096,
        "rope_theta": 500_000.0,
        "rope_local_base_freq": 500_000.0,
    });
    overlay(olmo2::defaults(), &own)
}

fn read(settings: Settings, config: &mut DecoderConfig) -> Result<()> {
    olmo2::read(settings, config)?;
    let window = layer_types::window(settings)?;
    layer_types::set_windows(settings, config, window, layer_types::all_but_every(4))
}
