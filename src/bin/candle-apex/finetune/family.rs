//! GPT-2 and the decoders that `DecoderConfig` reads, behind one interface.

use super::gpt2;
use anyhow::Result;
use candle_apex::checkpoint::{Export, Import};
use candle_apex::data::{Batch, PackedRows};
use candle_apex::distributed::TensorParallel;
use candle_apex::models::{
    Decoder, DecoderClassifier, DecoderConfig, Gpt2Config, Stream, tensor_parallel,
};
use candle_apex::moe::MoeConfig;
use candle_core::DType;
use candle_nn::VarBuilder;
use serde_json::Value;
use std::path::Path;

/// The length of the rotary tables, unless `--context` needs more.
const USUAL_CONTEXT: usize = 1 << 14;

#[derive(Clone)]
pub enum Family {
    Gpt2(Gpt2Config),
    Decoder(Box<DecoderConfig>),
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

    pub fn with_balance_loss(self, factor: Option<f64>) -> Self {
        match (self, factor) {
            (Self::Decoder(config), Some(factor)) => {
                Self::Decoder(config.balance_loss(factor).into())
            }
            (family, _) => family,
        }
    }

    /// The keys of the text model's dropout rates that are above 0.
    pub fn dropouts(json: &Value) -> Vec<&'static str> {
        let mut keys = vec!["attention_dropout", "resid_pdrop", "router_jitter_noise"];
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

    pub fn experts(&self) -> Option<MoeConfig> {
        match self {
            Self::Gpt2(_) => None,
            Self::Decoder(config) => config.experts(),
        }
    }

    pub fn is_capturable(&self) -> bool {
        match self {
            Self::Gpt2(_) => true,
            Self::Decoder(config) => config.is_capturable(),
        }
    }

    /// The names of the linear layers in a block.
    pub fn linear_layers(&self) -> Vec<&'static str> {
        match self {
            Self::Gpt2(_) => gpt2::LINEAR_LAYERS.into(),
            Self::Decoder(config) => config.projections(),
        }
    }

    /// Tells the weights of those layers by their names.
    pub fn linear_weights(&self) -> Box<dyn Fn(&str) -> bool + Send + Sync> {
        match self {
            Self::Gpt2(_) => Box::new(gpt2::is_conv1d),
            Self::Decoder(config) => Box::new(config.projection_weights()),
        }
    }

    pub fn tensor_parallel(&self) -> TensorParallel {
        match self {
            Self::Gpt2(config) => tensor_parallel(config),
            Self::Decoder(config) => tensor_parallel(&**config),
        }
    }

    /// Whether `finetune` packs several documents into a row. A GPT-2's runs have one in each.
    pub fn takes_packed_rows(&self) -> bool {
        matches!(self, Self::Decoder(_))
    }

    /// The model's input for a batch of [`PackedRows`].
    pub fn input(&self, batch: &Batch) -> candle_core::Result<Stream> {
        let packed = PackedRows::packed(batch)?;
        if self.takes_packed_rows() {
            return Ok(Stream::from(&packed));
        }
        Ok(Stream::from(&packed.tokens))
    }

    /// The layers that have a row for each token, with the embeddings first.
    pub fn token_tables(&self) -> Vec<String> {
        match self {
            Self::Gpt2(_) => vec!["wte".into()],
            Self::Decoder(config) if config.sizes().tied => vec![config.embeddings_name()],
            Self::Decoder(config) => vec![config.embeddings_name(), "lm_head".into()],
        }
    }

    /// What transformers puts before the names of the model's weights.
    pub fn prefix(&self) -> &'static str {
        match self {
            Self::Gpt2(_) => gpt2::PREFIX,
            Self::Decoder(_) => "",
        }
    }

    pub fn build(&self, vb: VarBuilder) -> candle_core::Result<Decoder> {
        match self {
            Self::Gpt2(config) => Decoder::from_architecture(config, vb),
            Self::Decoder(config) => Decoder::new(config, vb),
        }
    }

    /// Builds the model with a head that gives a sequence one score.
    pub fn build_scorer(&self, vb: VarBuilder) -> candle_core::Result<DecoderClassifier> {
        match self {
            Self::Gpt2(config) => DecoderClassifier::new(config, config.width, 1, vb),
            Self::Decoder(config) => DecoderClassifier::new(&**config, config.sizes().width, 1, vb),
        }
    }

    pub fn import(&self) -> Import<'static> {
        match self {
            Self::Gpt2(_) => gpt2::import(),
            Self::Decoder(config) => config.import(),
        }
    }

    /// `source` has the weights that the model was imported from.
    pub fn export(&self, dtype: DType, source: &Path) -> Export<'static> {
        match self {
            Self::Gpt2(_) => gpt2::export(dtype),
            Self::Decoder(config) => Export::new(dtype).like(source, config.import()),
        }
    }
}
