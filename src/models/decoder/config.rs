//! The choices in which the decoders' families differ.

use super::frequencies::{Frequencies, LongRope, PerLayerType};
use super::sizes::LlamaConfig;
use crate::GatedDeltaNetConfig;
use crate::models::check;
use crate::moe::MoeConfig;
use crate::ops::GatedActivation;
use candle_core::{Result, bail};

/// The sizes and options of a [`Decoder`](crate::models::Decoder), from transformers' `config.json`
/// or from a [`LlamaConfig`].
#[derive(Clone, Debug, PartialEq)]
pub struct DecoderConfig {
    pub(crate) sizes: LlamaConfig,
    /// The choices that differ by layer. A layer past the end of the list is a Llama's.
    pub(crate) layers: Vec<LayerConfig>,
    /// The token whose embedding gets no gradient from a lookup.
    pub(crate) pad_token: Option<usize>,
    pub(crate) embedding_scale: EmbeddingScale,
    pub(crate) per_layer_inputs: Option<PerLayerInputs>,
    pub(crate) norm_weight: NormWeight,
    pub(crate) norm_placement: NormPlacement,
    /// The factor of each branch's result.
    pub(crate) branch_scale: f64,
    /// The dropout rate of each branch's result.
    pub(crate) branch_dropout: f32,
    /// Whether each block multiplies the whole stream by a fixed `layer_scalar`.
    pub(crate) has_layer_scalar: bool,
    pub(crate) attention: AttentionConfig,
    pub(crate) frequencies: PerLayerType<Frequencies>,
    pub(crate) long_rope: Option<LongRope>,
    pub(crate) activation: GatedActivation,
    pub(crate) biases: Biases,
    /// Whether q, k and v come from one layer, and so do the MLP's gate and up.
    pub(crate) joins_projections: bool,
    pub(crate) mixture: Option<Mixture>,
    /// The factor of the logits.
    pub(crate) logit_scale: f64,
    /// The soft cap on the logits.
    pub(crate) logit_cap: Option<f64>,
    pub(crate) files: Files,
}

/// The choices of one block.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LayerConfig {
    /// Set if the block mixes tokens by Gated DeltaNet, and not by attention.
    pub delta_net: Option<GatedDeltaNetConfig>,
    /// Attention's sliding window.
    pub window: Option<usize>,
    pub head_size: usize,
    pub kv_heads: usize,
    pub has_rope: bool,
    pub keys: KeySource,
    /// Whether the values come from the keys' projection.
    pub values_from_keys: bool,
    pub feed_forward: FeedForwardKind,
    /// The width of the dense MLP's hidden layer.
    pub mlp_width: usize,
}

/// Where a block's keys and values come from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KeySource {
    Own,
    /// They are its own, and later blocks of its layer type use them too.
    OwnAndShared,
    /// They are those that an earlier block of its layer type has shared.
    Earlier,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FeedForwardKind {
    Dense,
    Experts,
    /// A dense MLP with experts beside it, each with norms of its own.
    DenseAndExperts,
}

/// The choices that the attention of all blocks shares.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct AttentionConfig {
    pub qk_norms: QkNorms,
    /// Whether each head of the values is normalized, without a weight.
    pub normalizes_values: bool,
    /// After the norms, q, k and v are held within ± this.
    pub clip: Option<f64>,
    /// The factor of the scores, if it is not `1/√head_size`.
    pub scale: Option<f64>,
    /// The soft cap on the scores.
    pub cap: Option<f64>,
    pub dropout: f32,
    /// Whether `q_proj` also gives each head a gate, whose sigmoid multiplies the head's result.
    pub has_output_gate: bool,
    pub has_sinks: bool,
    pub query_growth: Option<QueryGrowth>,
}

/// How the queries and keys are normalized before rope.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum QkNorms {
    #[default]
    None,
    EachHead,
    AllHeadsTogether,
}

/// Multiplies a query by `1 + beta · ln(1 + ⌊position / period⌋)`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct QueryGrowth {
    pub beta: f64,
    pub period: usize,
}

/// The factor of the token embeddings.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum EmbeddingScale {
    Factor(f64),
    /// The square root of their width, rounded to their dtype as in Gemma's training.
    RootOfWidth,
}

/// The sizes of a second embedding of each token for each block.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PerLayerInputs {
    pub vocabulary: usize,
    pub width: usize,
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
    /// On the branch's result.
    Post,
    /// On both.
    Sandwich,
}

/// Which of a block's projections have a bias.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Biases {
    pub qkv: bool,
    pub attention_output: bool,
    pub mlp: bool,
}

/// The experts of the blocks that have them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Mixture {
    pub layer: MoeConfig,
    /// The factor with which the balancing loss is added to the model's.
    pub balance_loss: f64,
    /// In training, the layer's input is multiplied by uniform noise within 1 ± this.
    pub jitter: f64,
}

/// How a family's files differ from its model in memory.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Files {
    /// Whether the model is the text model of a folder that has other towers too.
    pub is_multimodal: bool,
    /// Whether the experts' matrices are stored as `[experts, in, out]`.
    pub transposes_experts: bool,
    /// Whether blocks past the last may follow, which predict further tokens and are not used.
    pub has_spare_blocks: bool,
}

impl From<LlamaConfig> for DecoderConfig {
    fn from(sizes: LlamaConfig) -> Self {
        Self {
            sizes,
            layers: Vec::new(),
            pad_token: None,
            embedding_scale: EmbeddingScale::Factor(1.0),
            per_layer_inputs: None,
            norm_weight: NormWeight::Plain,
            norm_placement: NormPlacement::Pre,
            branch_scale: 1.0,
            branch_dropout: 0.0,
            has_layer_scalar: false,
            attention: AttentionConfig::default(),
            frequencies: PerLayerType::same(Frequencies::plain(sizes.rope_theta)),
            long_rope: None,
            activation: GatedActivation::Silu,
            biases: Biases::default(),
            joins_projections: false,
            mixture: None,
            logit_scale: 1.0,
            logit_cap: None,
            files: Files::default(),
        }
    }
}

impl DecoderConfig {
    /// The model's sizes. In some families, single layers differ from them.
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

    /// Puts this mixture of experts in the place of each block's MLP.
    #[must_use]
    pub fn with_experts(mut self, layer: MoeConfig) -> Self {
        for block in &mut self.layers {
            block.feed_forward = FeedForwardKind::Experts;
        }
        let mixture = Mixture {
            layer,
            balance_loss: 0.0,
            jitter: 0.0,
        };
        Self {
            mixture: Some(mixture),
            ..self
        }
    }

    /// The settings of its experts, if it has any.
    pub fn experts(&self) -> Option<MoeConfig> {
        self.mixture.map(|mixture| mixture.layer)
    }

    /// Sets the factor with which the experts' [balancing loss](crate::moe::balance_loss) is added
    /// to the model's. As in transformers, a `config.json` gives its `router_aux_loss_coef` if it
    /// has `output_router_logits`, and otherwise 0. A model without experts has no such loss.
    #[must_use]
    pub fn balance_loss(mut self, factor: f64) -> Self {
        if let Some(mixture) = &mut self.mixture {
            mixture.balance_loss = factor;
        }
        self
    }

    /// Whether a step can be replayed from a CUDA graph. It cannot with longrope, which reads the
    /// positions on the host.
    pub fn is_capturable(&self) -> bool {
        self.long_rope.is_none()
    }

    /// The choices of the block with this index.
    pub(crate) fn layer(&self, index: usize) -> LayerConfig {
        let plain = LayerConfig {
            delta_net: None,
            window: None,
            head_size: self.sizes.head_size,
            kv_heads: self.sizes.kv_heads,
            has_rope: true,
            keys: KeySource::Own,
            values_from_keys: false,
            feed_forward: match self.mixture {
                Some(_) => FeedForwardKind::Experts,
                None => FeedForwardKind::Dense,
            },
            mlp_width: self.sizes.mlp_width,
        };
        self.layers.get(index).copied().unwrap_or(plain)
    }

    /// The choices of each block.
    pub(super) fn all_layers(&self) -> impl Iterator<Item = LayerConfig> {
        (0..self.sizes.layers).map(|index| self.layer(index))
    }

    /// Refuses a config that describes no model.
    pub(super) fn validate(&self) -> Result<()> {
        self.sizes.validate()?;
        let rates = [
            ("attention_dropout", self.attention.dropout),
            ("resid_pdrop", self.branch_dropout),
        ];
        check::dropout_rates("DecoderConfig", &rates)?;
        let Some(mixture) = self.mixture else {
            return Ok(());
        };
        mixture.layer.check()?;
        if mixture.layer.width != self.sizes.width {
            bail!(
                "DecoderConfig: the experts have a width of {}; it must be the model's, {}",
                mixture.layer.width,
                self.sizes.width
            );
        }
        let factor = mixture.balance_loss;
        if !(factor.is_finite() && factor >= 0.0) {
            bail!("DecoderConfig: balance_loss is {factor}; it must be finite, and 0 or more");
        }
        Ok(())
    }
}
