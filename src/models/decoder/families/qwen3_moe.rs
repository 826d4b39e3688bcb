//! Qwen3 with experts.

use super::Family;
use crate::models::decoder::config::{DecoderConfig, QkNorms};
use crate::models::decoder::json::{
    common::{self, MAX_COUNT},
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
        "vocab_size": 151_936,
        "max_position_embeddings": 32_768,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "num_key_value_heads": 4,
        "sliding_window": 4096,
        "decoder_sparse_step": 1,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "router_aux_loss_coef": 0.001,
    })
}

fn read(settings: Settings, config: &mut DecoderConfig) -> Result<()> {
    config.attention.qk_norms = QkNorms::EachHead;
    common::set_attention_biases(settings, config)?;
    layer_types::set_all_windows(config, layer_types::window_if_used(settings)?);

    let keys = ExpertKeys {
        count: "num_experts",
        picks: "num_experts_per_tok",
        width: "moe_intermediate_size",
    };
    let layer = experts::read(settings, config, keys)?;
    let layer = layer.normalizes(settings.flag("norm_topk_prob", false)?);
    let step = settings.size("decoder_sparse_step", MAX_COUNT)?;
    let dense_layers =
        settings.optional_list("mlp_only_layers", "layers' indices", Value::as_u64)?;
    let dense_layers = dense_layers.unwrap_or_default();
    experts::set(settings, config, layer, |index| {
        (index + 1).is_multiple_of(step) && !dense_layers.contains(&(index as u64))
    })
}
