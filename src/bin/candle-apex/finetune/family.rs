//! The two families of models that can be fine-tuned, behind one interface.

use super::gpt2;
use anyhow::{Result, bail};
use candle_apex::Generator;
use candle_apex::checkpoint::{Export, Import};
use candle_apex::data::{Batch, PackedRows};
use candle_apex::distributed::TensorParallel;
use candle_apex::models::{
    Decoder, DecoderConfig, Gpt2, Gpt2Config, LanguageModel, tensor_parallel,
};
use candle_core::{DType, Tensor};
use candle_nn::VarBuilder;
use serde_json::Value;

/// The length of the rotary tables, unless `--context` needs more.
const USUAL_CONTEXT: usize = 1 << 14;

pub enum Family {
    Gpt2(Gpt2Config),
    Decoder(Box<DecoderConfig>),
}

#[derive(Clone)]
pub enum Model {
    Gpt2(Gpt2),
    Decoder(Decoder),
}

impl Model {
    pub fn as_language_model(&self) -> &dyn LanguageModel {
        match self {
            Self::Gpt2(model) => model,
            Self::Decoder(model) => model,
        }
    }

    pub fn with_dropout(&self, generator: &Generator) -> Self {
        match self {
            Self::Gpt2(model) => Self::Gpt2(model.with_dropout(generator)),
            Self::Decoder(model) => Self::Decoder(model.with_dropout(generator)),
        }
    }

    /// The model with the ways to save memory that `--recompute` and `--offload` ask for.
    pub fn saving_memory(&self, recomputes: bool, offloads: bool) -> Result<Self> {
        Ok(match self {
            Self::Gpt2(_) if offloads => bail!("a GPT-2 takes no --offload; pass --recompute"),
            Self::Gpt2(model) if recomputes => Self::Gpt2(model.with_recomputation()),
            Self::Decoder(model) if offloads => Self::Decoder(model.with_offloading()),
            Self::Decoder(model) if recomputes => Self::Decoder(model.with_recomputation()),
            _ => self.clone(),
        })
    }

    pub fn loss(&self, batch: &Batch) -> candle_core::Result<Tensor> {
        let packed = PackedRows::packed(batch)?;
        match self {
            Self::Gpt2(model) => model.loss(&packed.tokens, &packed.targets),
            Self::Decoder(model) => model.packed_loss(&packed),
        }
    }
}

impl Family {
    /// `wanted_context` is the value of `--context`.
    pub fn from_config(json: &Value, wanted_context: Option<usize>) -> Result<Self> {
        if json["model_type"] == "gpt2" {
            return Ok(Self::Gpt2(gpt2::config(json)?));
        }
        let config = DecoderConfig::from_json(&json.to_string())?;
        let needed = wanted_context.unwrap_or(0).max(USUAL_CONTEXT);
        let context = config.sizes().context.min(needed);
        Ok(Self::Decoder(config.context(context).into()))
    }

    /// The keys of the config's dropout rates that are above 0.
    pub fn dropouts(json: &Value) -> Vec<&'static str> {
        let mut keys = vec!["attention_dropout"];
        let mut default = 0.0;
        if json["model_type"] == "gpt2" {
            keys = vec!["embd_pdrop", "attn_pdrop", "resid_pdrop"];
            default = gpt2::DEFAULT_DROPOUT;
        }
        keys.retain(|key| json[key].as_f64().unwrap_or(default) > 0.0);
        keys
    }

    pub fn vocabulary(&self) -> usize {
        match self {
            Self::Gpt2(config) => config.vocabulary,
            Self::Decoder(config) => config.sizes().vocabulary,
        }
    }

    pub fn max_context(&self) -> usize {
        match self {
            Self::Gpt2(config) => config.context,
            Self::Decoder(config) => config.sizes().context,
        }
    }

    /// The names of the linear layers in a block.
    pub fn linear_layers(&self) -> &'static [&'static str] {
        match self {
            Self::Gpt2(_) => &["c_attn", "c_proj", "c_fc"],
            Self::Decoder(_) => &DecoderConfig::PROJECTIONS,
        }
    }

    pub fn tensor_parallel(&self) -> TensorParallel {
        match self {
            Self::Gpt2(config) => tensor_parallel(config),
            Self::Decoder(config) => tensor_parallel(&**config),
        }
    }

    /// Whether the model keeps the documents of a row apart.
    pub fn takes_packed_rows(&self) -> bool {
        matches!(self, Self::Decoder(_))
    }

    /// The layers that have a row for each token.
    pub fn token_tables(&self) -> &'static [&'static str] {
        match self {
            Self::Gpt2(_) => &["wte"],
            Self::Decoder(config) if config.sizes().tied => &["model.embed_tokens"],
            Self::Decoder(_) => &["model.embed_tokens", "lm_head"],
        }
    }

    /// What transformers puts before the names of the model's weights.
    pub fn prefix(&self) -> &'static str {
        match self {
            Self::Gpt2(_) => gpt2::PREFIX,
            Self::Decoder(_) => "",
        }
    }

    pub fn build(&self, vb: VarBuilder) -> candle_core::Result<Model> {
        Ok(match self {
            Self::Gpt2(config) => Model::Gpt2(Gpt2::new(*config, vb)?),
            Self::Decoder(config) => Model::Decoder(Decoder::new(config, vb)?),
        })
    }

    pub fn import(&self) -> Import<'static> {
        match self {
            Self::Gpt2(_) => gpt2::import(),
            Self::Decoder(config) => config.import(),
        }
    }

    pub fn export(&self, dtype: DType) -> Export<'static> {
        match self {
            Self::Gpt2(_) => gpt2::export(dtype),
            Self::Decoder(_) => Export::new(dtype),
        }
    }
}
