//! GLM-4.5: DeepSeek-V3's routing, a shared expert, and a rope on half of each head.

use super::Family;
use crate::models::decoder::config::{DecoderConfig, QkNorms};
use crate::models::decoder::json::{
    common::MAX_COUNT,
    experts::{self, ExpertKeys, MAX_EXPERTS},
    rope::RopeForm,
    settings::Settings,
};
use crate::moe::{Scoring, SharedExpert};
use candle_core::Result;
use serde_json::{Value, json};

pub const FAMILY: Family = Family {
    defaults,
    read,
    rope: RopeForm::Partial,
    ..Family::LLAMA
};

fn defaults() -> Value {
    json!({
        "vocab_size": 151_552,
        "max_position_embeddings": 131_072,
        "intermediate_size": 10_944,
        "num_hidden_layers": 46,
        "num_attention_heads": 96,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 0.5,
        "moe_intermediate_size": 1408,
        "n_routed_experts": 128,
        "num_experts_per_tok": 8,
        "n_shared_experts": 1,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 1,
    })
}

fn read(settings: Settings, config: &mut DecoderConfig) -> Result<()> {
    config.biases.qkv = settings.flag("attention_bias", false)?;
    if settings.flag("use_qk_norm", false)? {
        config.attention.qk_norms = QkNorms::EachHead;
    }
    config.files.has_spare_blocks = true;

    let keys = ExpertKeys {
        count: "n_routed_experts",
        picks: "num_experts_per_tok",
        width: "moe_intermediate_size",
    };
    let layer = experts::read(settings, config, keys)?;
    let width = layer.expert_width * settings.size("n_shared_experts", MAX_COUNT)?;
    let layer = layer
        .scoring(Scoring::Sigmoid)
        .normalizes(settings.flag("norm_topk_prob", true)?)
        .scale(settings.positive("routed_scaling_factor", Some(1.0))?)
        .groups(settings.size("n_group", MAX_EXPERTS)?)
        .picked_groups(settings.size("topk_group", MAX_EXPERTS)?)
        .shared(SharedExpert::Added { width });
    let dense_layers = settings.count("first_k_dense_replace", MAX_COUNT)?;
    experts::set(settings, config, layer, |index| index >= dense_layers)
}
