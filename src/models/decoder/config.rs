//! The choices in which the decoders' families differ.

use super::rope::{Frequencies, PerLayerType};
use super::sizes::LlamaConfig;
use crate::checkpoint::Import;
use crate::models::check;
use crate::ops::Gelu;
use candle_core::Result;

/// The name of the embeddings' weight, which a tied output layer shares.
pub const EMBEDDINGS_WEIGHT: &str = "model.embed_tokens.weight";

/// The sizes and options of a [`Decoder`](super::Decoder), from transformers' `config.json` or
/// from a [`LlamaConfig`].
#[derive(Clone, Debug, PartialEq)]
pub struct DecoderConfig {
    pub(crate) sizes: LlamaConfig,
    /// The token whose embedding gets no gradient from a lookup.
    pub(crate) pad_token: Option<usize>,
    /// Whether the embeddings are multiplied by the square root of the width.
    pub(crate) scales_embeddings: bool,
    pub(crate) norm_weight: NormWeight,
    pub(crate) norm_placement: NormPlacement,
    /// Whether each head of the queries and the keys is normalized before rope.
    pub(crate) has_qk_norms: bool,
    pub(crate) frequencies: PerLayerType<Frequencies>,
    /// Each layer's sliding window. A layer past the end of the list has none.
    pub(crate) windows: Vec<Option<usize>>,
    /// The factor of the attention scores, if it is not `1/√head_size`.
    pub(crate) attention_scale: Option<f64>,
    /// The soft cap on the attention scores.
    pub(crate) attention_cap: Option<f64>,
    pub(crate) attention_dropout: f32,
    pub(crate) activation: Activation,
    pub(crate) biases: Biases,
    /// The soft cap on the logits.
    pub(crate) logit_cap: Option<f64>,
}

/// What an RMSNorm multiplies by.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NormWeight {
    /// `weight`, which starts at 1.
    Plain,
    /// `1 + weight`, where `weight` starts at 0.
    OnePlus,
}

/// Where a block has norms, around each of its two branches: the attention and the MLP.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NormPlacement {
    /// On the branch's input.
    Pre,
    /// On the branch's input and on its result.
    Sandwich,
}

/// The activation of the MLP's gate.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    Silu,
    Gelu(Gelu),
    Relu,
}

/// Which of a block's projections have a bias.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Biases {
    pub qkv: bool,
    pub attention_output: bool,
    pub mlp: bool,
}

impl From<LlamaConfig> for DecoderConfig {
    fn from(sizes: LlamaConfig) -> Self {
        Self {
            sizes,
            pad_token: None,
            scales_embeddings: false,
            norm_weight: NormWeight::Plain,
            norm_placement: NormPlacement::Pre,
            has_qk_norms: false,
            frequencies: PerLayerType::same(Frequencies::plain(sizes.rope_theta)),
            windows: Vec::new(),
            attention_scale: None,
            attention_cap: None,
            attention_dropout: 0.0,
            activation: Activation::Silu,
            biases: Biases::default(),
            logit_cap: None,
        }
    }
}

impl DecoderConfig {
    /// The names of the seven `Linear`s of a block, for [`LoraConfig`](crate::lora::LoraConfig).
    pub const PROJECTIONS: [&str; 7] = [
        "q_proj",
        "k_proj",
        "v_proj",
        "o_proj",
        "gate_proj",
        "up_proj",
        "down_proj",
    ];

    /// The model's sizes.
    pub fn sizes(&self) -> LlamaConfig {
        self.sizes
    }

    /// Sets the longest sequence, for which the rotary tables are made. It changes no result.
    #[must_use]
    pub fn context(self, context: usize) -> Self {
        Self {
            sizes: self.sizes.context(context),
            ..self
        }
    }

    /// An import of the weights that transformers saves. A tied weight may be in the file under
    /// either of its names.
    pub fn import(&self) -> Import<'static> {
        let import = Import::new().rename(|name| {
            // Older files hold the rotary frequencies as if they were a weight.
            if name.ends_with("rotary_emb.inv_freq") {
                return None;
            }
            Some(name.into())
        });
        if self.sizes.tied {
            import.tie("lm_head.weight", EMBEDDINGS_WEIGHT)
        } else {
            import
        }
    }

    /// The sliding window of the block with this index, if it has one.
    pub(crate) fn window(&self, layer: usize) -> Option<usize> {
        self.windows.get(layer).copied().flatten()
    }

    /// Refuses a config that describes no model.
    pub(super) fn validate(&self) -> Result<()> {
        self.sizes.validate()?;
        let rates = [("attention_dropout", self.attention_dropout)];
        check::dropout_rates("DecoderConfig", &rates)
    }
}
