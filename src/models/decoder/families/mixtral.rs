//! Mixtral: a Mistral with experts.

use super::Family;
use crate::models::decoder::config::DecoderConfig;
use crate::models::decoder::json::{
    experts::{self, ExpertKeys},
    layer_types,
    settings::Settings,
};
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
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "router_aux_loss_coef": 0.001,
    })
}

fn read(settings: Settings, config: &mut DecoderConfig) -> Result<()> {
    layer_types::set_all_windows(config, layer_types::window(settings)?);
    let keys = ExpertKeys {
        count: "num_local_experts",
        picks: "num_experts_per_tok",
        width: "intermediate_size",
    };
    let layer = experts::read(settings, config, keys)?;
    experts::set(settings, config, layer, |_| true)?;
    if let Some(mixture) = &mut config.mixture {
        mixture.jitter = settings
            .optional_non_negative("router_jitter_noise")?
            .unwrap_or(0.0);
    }
    Ok(())
}
