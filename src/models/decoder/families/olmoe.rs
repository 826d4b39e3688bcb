//! OLMoE: experts, and norms over all heads of q and k together.

use super::Family;
use crate::models::decoder::config::{DecoderConfig, QkNorms};
use crate::models::decoder::json::{
    common,
    experts::{self, ExpertKeys},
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
        "vocab_size": 50_304,
        "max_position_embeddings": 4096,
        "hidden_size": 2048,
        "intermediate_size": 2048,
        "num_hidden_layers": 16,
        "num_attention_heads": 16,
        "rms_norm_eps": 1e-5,
        "pad_token_id": 1,
        "num_experts": 64,
        "num_experts_per_tok": 8,
        "router_aux_loss_coef": 0.01,
    })
}

fn read(settings: Settings, config: &mut DecoderConfig) -> Result<()> {
    config.attention.qk_norms = QkNorms::AllHeadsTogether;
    config.attention.clip = settings.optional_positive("clip_qkv", None)?;
    common::set_attention_biases(settings, config)?;
    let keys = ExpertKeys {
        count: "num_experts",
        picks: "num_experts_per_tok",
        width: "intermediate_size",
    };
    let layer = experts::read(settings, config, keys)?;
    let layer = layer.normalizes(settings.flag("norm_topk_prob", false)?);
    experts::set(settings, config, layer, |_| true)
}
