//! Qwen3.5 with experts, and a shared expert that has a gate.

use super::{Family, qwen3_5};
use crate::models::decoder::config::DecoderConfig;
use crate::models::decoder::json::common::MAX_MLP_WIDTH;
use crate::models::decoder::json::experts::{self, ExpertKeys};
use crate::models::decoder::json::settings::{Settings, overlay};
use crate::moe::SharedExpert;
use candle_core::Result;
use serde_json::{Value, json};

pub const FAMILY: Family = Family {
    defaults,
    read,
    ..qwen3_5::FAMILY
};

fn defaults() -> Value {
    let own = json!({
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "num_key_value_heads": 2,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "router_aux_loss_coef": 0.001,
    });
    overlay(qwen3_5::defaults(), &own)
}

fn read(settings: Settings, config: &mut DecoderConfig) -> Result<()> {
    qwen3_5::read(settings, config)?;
    let keys = ExpertKeys {
        count: "num_experts",
        picks: "num_experts_per_tok",
        width: "moe_intermediate_size",
    };
    let width = settings.size("shared_expert_intermediate_size", MAX_MLP_WIDTH)?;
    let layer = experts::read(settings, config, keys)?.shared(SharedExpert::Gated { width });
    experts::set(settings, config, layer, |_| true)
}
