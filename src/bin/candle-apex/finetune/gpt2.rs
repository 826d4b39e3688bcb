//! Reads transformers' config of a GPT-2, and converts between its weights and ours.

use anyhow::{Context, Result, bail, ensure};
use candle_apex::checkpoint::{Export, Import};
use candle_apex::models::Gpt2Config;
use candle_core::DType;
use serde_json::{Value, json};

/// transformers puts this before the name of each weight.
pub const PREFIX: &str = "transformer.";

/// The names of the linear layers in a block.
pub const LINEAR_LAYERS: [&str; 3] = ["c_attn", "c_proj", "c_fc"];

/// The rate that transformers takes for each dropout that the config leaves out.
pub const DEFAULT_DROPOUT: f64 = 0.1;

pub fn config(json: &Value) -> Result<Gpt2Config> {
    let width = size(json, "n_embd", 1 << 16)?;
    let heads = size(json, "n_head", 1 << 10)?;
    ensure!(
        width.is_multiple_of(heads),
        "config.json has n_embd {width}, which is no multiple of n_head {heads}"
    );
    let tanh_gelus = ["gelu_new", "gelu_pytorch_tanh", "gelu_fast"].map(Value::from);
    require(json, "activation_function", &tanh_gelus)?;
    require(json, "n_inner", &[json!(4 * width)])?;
    require(json, "scale_attn_weights", &[json!(true)])?;
    require(json, "tie_word_embeddings", &[json!(true)])?;
    require(json, "scale_attn_by_inverse_layer_idx", &[json!(false)])?;
    require(json, "add_cross_attention", &[json!(false)])?;
    Ok(Gpt2Config::TINY
        .vocabulary(size(json, "vocab_size", 1 << 22)?)
        .context(size(json, "n_positions", 1 << 20)?)
        .width(width)
        .heads(heads)
        .layers(size(json, "n_layer", 1 << 10)?)
        .norm_eps(number(json, "layer_norm_epsilon", 1e-5)?)
        .embedding_dropout(number(json, "embd_pdrop", DEFAULT_DROPOUT)? as f32)
        .attention_dropout(number(json, "attn_pdrop", DEFAULT_DROPOUT)? as f32)
        .residual_dropout(number(json, "resid_pdrop", DEFAULT_DROPOUT)? as f32))
}

pub fn import() -> Import<'static> {
    Import::new()
        .rename(our_name)
        .transpose(is_conv1d)
        .tie("lm_head.weight", "wte.weight")
}

pub fn export(dtype: DType) -> Export<'static> {
    Export::new(dtype)
        .rename(|name| Some(stored_name(name)))
        .transpose(is_conv1d)
}

/// A reward model's head lies outside the transformer.
fn stored_name(name: &str) -> String {
    if name.starts_with("score.") {
        return name.into();
    }
    format!("{PREFIX}{name}")
}

/// Returns `None` for the causal mask, which older files hold as if it were a weight.
fn our_name(name: &str) -> Option<String> {
    if name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") {
        return None;
    }
    Some(name.strip_prefix(PREFIX).unwrap_or(name).into())
}

/// transformers keeps GPT-2's linear weights in `Conv1D` layers, whose shape is `[in, out]`.
pub fn is_conv1d(name: &str) -> bool {
    let layer = name.strip_suffix(".weight").unwrap_or_default();
    LINEAR_LAYERS.iter().any(|ending| layer.ends_with(ending))
}

fn size(json: &Value, key: &str, max: u64) -> Result<usize> {
    let value = &json[key];
    if let Some(size) = value.as_f64()
        && size.fract() == 0.0
        && (1.0..=max as f64).contains(&size)
    {
        return Ok(size as usize);
    }
    bail!(
        "config.json has {key} {value}; it must be a whole number from 1 to {max}, without quotes"
    )
}

fn number(json: &Value, key: &str, default: f64) -> Result<f64> {
    let value = &json[key];
    if value.is_null() {
        return Ok(default);
    }
    value
        .as_f64()
        .with_context(|| format!("config.json has {key} {value}; it must be a number"))
}

/// Checks a setting that our GPT-2 does not vary. It must be absent, or one of `allowed`.
fn require(json: &Value, key: &str, allowed: &[Value]) -> Result<()> {
    let value = &json[key];
    ensure!(
        value.is_null() || allowed.contains(value),
        "config.json has {key} {value}; `finetune` takes only {}",
        json!(allowed)
    );
    Ok(())
}
