//! Reads the settings that every family has.

use super::MAX_CONTEXT;
use super::settings::Settings;
use crate::models::decoder::config::DecoderConfig;
use crate::models::decoder::sizes::LlamaConfig;
use crate::ops::{GatedActivation, Gelu};
use candle_core::Result;
use serde_json::{Value, json};

// Each limit lies far above any real model's size, and turns a damaged config into an error before
// memory runs out.
pub const MAX_WIDTH: usize = 1 << 16;
pub const MAX_MLP_WIDTH: usize = 1 << 18;
pub const MAX_VOCABULARY: usize = 1 << 22;
/// The limit of heads, of a head's size, and of layers.
pub const MAX_COUNT: usize = 1 << 10;

const ACTIVATIONS: &[(&str, GatedActivation)] = &[
    ("silu", GatedActivation::Silu),
    ("swish", GatedActivation::Silu),
    ("gelu_pytorch_tanh", GatedActivation::Gelu(Gelu::Tanh)),
    ("gelu_new", GatedActivation::Gelu(Gelu::Tanh)),
    ("gelu", GatedActivation::Gelu(Gelu::Erf)),
    ("relu", GatedActivation::Relu),
];

/// transformers' values for the keys that a Llama's config leaves out. A family's own defaults
/// replace them.
pub fn llama_defaults() -> Value {
    json!({
        "vocab_size": 32_000,
        "max_position_embeddings": 2048,
        "hidden_size": 4096,
        "intermediate_size": 11_008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "rope_theta": 10_000.0,
    })
}

/// A Llama of the config's sizes, with an entry for each layer. Its rope and its activation are yet
/// to be read.
pub fn read(settings: Settings) -> Result<DecoderConfig> {
    let mut config = DecoderConfig::from(read_sizes(settings)?);
    config.layers = config.all_layers().collect();
    config.pad_token = read_pad_token(settings, config.sizes.vocabulary)?;
    let dropout = settings.optional_non_negative("attention_dropout")?;
    config.attention.dropout = dropout.unwrap_or(0.0) as f32;
    Ok(config)
}

fn read_sizes(settings: Settings) -> Result<LlamaConfig> {
    let width = settings.size("hidden_size", MAX_WIDTH)?;
    let heads = settings.size("num_attention_heads", MAX_COUNT)?;
    let kv_heads = settings.optional_size("num_key_value_heads", MAX_COUNT)?;
    let kv_heads = kv_heads.unwrap_or(heads);
    check_kv_heads(settings, heads, kv_heads)?;
    let head_size = settings.optional_size("head_dim", MAX_COUNT)?;
    let norm_eps = settings.optional_non_negative("rms_norm_eps")?;
    Ok(LlamaConfig {
        vocabulary: settings.size("vocab_size", MAX_VOCABULARY)?,
        context: settings.size("max_position_embeddings", MAX_CONTEXT)?,
        width,
        mlp_width: settings.size("intermediate_size", MAX_MLP_WIDTH)?,
        heads,
        kv_heads,
        head_size: head_size.unwrap_or(width / heads),
        layers: settings.size("num_hidden_layers", MAX_COUNT)?,
        norm_eps: norm_eps.unwrap_or(1e-6),
        tied: settings.flag("tie_word_embeddings", false)?,
        ..LlamaConfig::SMOLLM2_135M
    })
}

pub fn check_kv_heads(settings: Settings, heads: usize, kv_heads: usize) -> Result<()> {
    if !heads.is_multiple_of(kv_heads) {
        let fix = format!("it must be a multiple of the {kv_heads} num_key_value_heads");
        return Err(settings.error("num_attention_heads", fix));
    }
    Ok(())
}

/// A negative token counts from the end of the vocabulary, as PyTorch's `padding_idx` does.
fn read_pad_token(settings: Settings, vocabulary: usize) -> Result<Option<usize>> {
    let vocabulary = vocabulary as i64;
    let token = settings.optional_integer("pad_token_id", -vocabulary..=vocabulary - 1)?;
    Ok(token.map(|token| token.rem_euclid(vocabulary) as usize))
}

/// The activation that `key` names.
pub fn activation(settings: Settings, key: &str) -> Result<GatedActivation> {
    settings.choice(key, None, ACTIVATIONS)
}

/// Gives all four projections of attention a bias, if `attention_bias` is set.
pub fn set_attention_biases(settings: Settings, config: &mut DecoderConfig) -> Result<()> {
    config.biases.qkv = settings.flag("attention_bias", false)?;
    config.biases.attention_output = config.biases.qkv;
    Ok(())
}
