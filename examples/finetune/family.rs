//! From a Hugging Face config to one of the crate's models, and between their tensor names.

use anyhow::{Context, Result, bail, ensure};
use candle_apex::checkpoint::{Export, Import};
use candle_apex::models::{Gpt2, Gpt2Config, LanguageModel, Llama, LlamaConfig};
use candle_core::DType;
use candle_nn::VarBuilder;
use serde_json::{Value, json};

pub enum Family {
    Gpt2(Gpt2Config),
    Llama(LlamaConfig),
}

pub enum Model {
    Gpt2(Gpt2),
    Llama(Llama),
}

impl Model {
    pub fn without_dropout(&self) -> &dyn LanguageModel {
        match self {
            Self::Gpt2(model) => model,
            Self::Llama(model) => model,
        }
    }
}

impl Family {
    pub fn from_config(json: &Value) -> Result<Self> {
        let config = Settings(json);
        match json["model_type"].as_str() {
            Some("gpt2") => gpt2_config(&config).map(Self::Gpt2),
            Some("llama") => llama_config(&config).map(Self::Llama),
            _ => bail!(
                "config.json has model_type {}; this example takes \"gpt2\" and \"llama\"",
                json["model_type"]
            ),
        }
    }

    /// The config's dropouts that are above 0.
    pub fn dropouts(json: &Value) -> Vec<&'static str> {
        // With transformers' defaults.
        let keys = match json["model_type"].as_str() {
            Some("gpt2") => &[("embd_pdrop", 0.1), ("attn_pdrop", 0.1), ("resid_pdrop", 0.1)][..],
            _ => &[("attention_dropout", 0.0)],
        };
        keys.iter()
            .filter(|(key, default)| json[key].as_f64().unwrap_or(*default) > 0.0)
            .map(|(key, _)| *key)
            .collect()
    }

    /// The size of the vocabulary, and the longest context.
    pub fn limits(&self) -> (usize, usize) {
        match self {
            Self::Gpt2(config) => (config.vocabulary, config.context),
            Self::Llama(config) => (config.vocabulary, config.context),
        }
    }

    pub fn build(&self, vb: VarBuilder) -> Result<Model> {
        Ok(match self {
            Self::Gpt2(config) => Model::Gpt2(Gpt2::new(*config, vb)?),
            Self::Llama(config) => Model::Llama(Llama::new(*config, vb)?),
        })
    }

    pub fn import(&self) -> Import<'static> {
        if let Self::Llama(config) = self {
            // Older files hold the rotary frequencies as if they were a weight.
            let import =
                Import::new().rename(|name| (!name.ends_with("rotary_emb.inv_freq")).then(|| name.into()));
            return if config.tied {
                import.tie("lm_head.weight", "model.embed_tokens.weight")
            } else {
                import
            };
        }
        // Older files hold the causal mask as if it were a weight.
        let is_mask = |name: &str| name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias");
        Import::new()
            .rename(move |name| {
                (!is_mask(name)).then(|| name.strip_prefix("transformer.").unwrap_or(name).into())
            })
            .transpose(is_conv1d)
            .tie("lm_head.weight", "wte.weight")
    }

    pub fn export(&self, dtype: DType) -> Export<'static> {
        if let Self::Llama(_) = self {
            return Export::new(dtype);
        }
        Export::new(dtype).rename(|name| Some(format!("transformer.{name}"))).transpose(is_conv1d)
    }
}

/// transformers keeps GPT-2's linear weights as `[in, out]`.
fn is_conv1d(name: &str) -> bool {
    ["c_attn.weight", "c_proj.weight", "c_fc.weight"].iter().any(|ending| name.ends_with(ending))
}

fn gpt2_config(config: &Settings) -> Result<Gpt2Config> {
    let (width, heads) = (config.size("n_embd", 1 << 16)?, config.size("n_head", 1 << 10)?);
    ensure!(
        width.is_multiple_of(heads),
        "config.json has n_embd {width}, which is no multiple of n_head {heads}"
    );
    config.require(
        "activation_function",
        &[json!("gelu_new"), json!("gelu_pytorch_tanh"), json!("gelu_fast")],
    )?;
    config.require("n_inner", &[json!(4 * width)])?;
    config.require("scale_attn_weights", &[json!(true)])?;
    config.require("tie_word_embeddings", &[json!(true)])?;
    config.require("scale_attn_by_inverse_layer_idx", &[json!(false)])?;
    config.require("add_cross_attention", &[json!(false)])?;
    Ok(Gpt2Config::TINY
        .vocabulary(config.size("vocab_size", 1 << 22)?)
        .context(config.size("n_positions", 1 << 20)?)
        .width(width)
        .heads(heads)
        .layers(config.size("n_layer", 1 << 10)?)
        .norm_eps(config.number("layer_norm_epsilon", 1e-5)?)
        .embedding_dropout(config.number("embd_pdrop", 0.1)? as f32)
        .attention_dropout(config.number("attn_pdrop", 0.1)? as f32)
        .residual_dropout(config.number("resid_pdrop", 0.1)? as f32))
}

fn llama_config(config: &Settings) -> Result<LlamaConfig> {
    let (width, heads) = (config.size("hidden_size", 1 << 16)?, config.size("num_attention_heads", 1 << 10)?);
    let size_or = |key: &str, default: usize| {
        if config.0[key].is_null() { Ok(default) } else { config.size(key, 1 << 10) }
    };
    config.require("hidden_act", &[json!("silu")])?;
    config.require("attention_bias", &[json!(false)])?;
    config.require("mlp_bias", &[json!(false)])?;
    config.require("rope_scaling", &[Value::Null])?;
    // Where transformers keeps these from version 5 on.
    let rope = Settings(&config.0["rope_parameters"]);
    rope.require("rope_type", &[json!("default")])?;
    Ok(LlamaConfig::SMOLLM2_135M
        .vocabulary(config.size("vocab_size", 1 << 22)?)
        .context(config.size("max_position_embeddings", 1 << 24)?.min(1 << 14))
        .width(width)
        .mlp_width(config.size("intermediate_size", 1 << 18)?)
        .heads(heads)
        .kv_heads(size_or("num_key_value_heads", heads)?)
        .head_size(size_or("head_dim", width / heads)?)
        .layers(config.size("num_hidden_layers", 1 << 10)?)
        .norm_eps(config.number("rms_norm_eps", 1e-6)?)
        .rope_theta(rope.number("rope_theta", config.number("rope_theta", 10_000.0)?)?)
        .tied(config.0["tie_word_embeddings"] == true))
}

struct Settings<'a>(&'a Value);

impl Settings<'_> {
    fn size(&self, key: &str, max: u64) -> Result<usize> {
        let size =
            self.0[key].as_f64().filter(|size| size.fract() == 0.0 && (1.0..=max as f64).contains(size));
        let expected = || {
            format!(
                "config.json has {key} {}; it must be a whole number from 1 to {max}, without quotes",
                self.0[key]
            )
        };
        Ok(size.with_context(expected)? as usize)
    }

    fn number(&self, key: &str, default: f64) -> Result<f64> {
        let value = &self.0[key];
        let number = if value.is_null() { Some(default) } else { value.as_f64() };
        number.with_context(|| format!("config.json has {key} {value}; it must be a number"))
    }

    /// A setting that the model here does not vary: it must be absent, or one of `allowed`.
    fn require(&self, key: &str, allowed: &[Value]) -> Result<()> {
        let value = &self.0[key];
        ensure!(
            value.is_null() || allowed.contains(value),
            "config.json has {key} {value}; this example takes only {}",
            json!(allowed)
        );
        Ok(())
    }
}
