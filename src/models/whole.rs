//! A whole language model on one device.

use super::architecture::Architecture;
use super::chain::{Activations, Chain};
use super::decoder::DecoderConfig;
use super::output_layer::{LogProbConfig, LogProbs, OutputLayer};
use super::recorder::recording_weights;
use super::stream::Stream;
use super::{LanguageModel, Packed};
use crate::Generator;
use candle_core::{DType, Device, Result, Tensor};
use candle_nn::VarBuilder;
use std::sync::Arc;

/// A causal language model: of any family that [`DecoderConfig`] reads, with transformers' names for
/// its weights, or of an [`Architecture`] of your own.
///
/// Its losses leave out a target of [`Packed::IGNORED`], and include any side loss. Clones share the
/// weights.
///
/// ```no_run
/// use candle_apex::amp::{MixedVarMap, Precision};
/// use candle_apex::models::{Decoder, DecoderConfig};
///
/// let config = DecoderConfig::from_json(&std::fs::read_to_string("Qwen3-0.6B/config.json")?)?;
/// let vars = MixedVarMap::new(Precision::Bf16);
/// let vb = vars.var_builder(&candle_core::Device::Cpu);
/// let (model, _) = config.import().build("Qwen3-0.6B", &vars, || Decoder::new(&config, vb))?;
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone)]
pub struct Decoder {
    pub(super) chain: Chain,
    output_layer: OutputLayer,
    /// The tensors that the parts were built from.
    pub(super) weights: Arc<[Tensor]>,
    /// Its version tells this model's caches from those of another config on the same weights.
    pub(super) identity: Tensor,
    pub(super) cache_limit: Option<usize>,
}

impl Decoder {
    /// Builds the model with the weights of `vb`. Dropout is off.
    pub fn new(config: &DecoderConfig, vb: VarBuilder) -> Result<Self> {
        Self::from_architecture(config, vb)
    }

    /// [`new`](Self::new) for any architecture.
    pub fn from_architecture(config: &impl Architecture, vb: VarBuilder) -> Result<Self> {
        let (chain, weights) = recording_weights(&vb, |vb| Chain::whole(config, vb))?;
        Ok(Self {
            chain,
            output_layer: config.output_layer(&vb)?.checked()?,
            weights: weights.into(),
            identity: Tensor::zeros(1, DType::F32, &Device::Cpu)?,
            cache_limit: config.cache_limit(),
        })
    }

    /// A model on the same weights that applies the config's dropout, for training.
    #[must_use]
    pub fn with_dropout(&self, generator: &Generator) -> Self {
        self.with_chain(self.chain.with_dropout(generator))
    }

    /// A model on the same weights that keeps only each block's input, and
    /// [runs the block again](crate::autograd::recompute) in backward.
    #[must_use]
    pub fn with_recomputation(&self) -> Self {
        self.with_chain(self.chain.with_activations(Activations::Input))
    }

    /// [`with_recomputation`](Self::with_recomputation) for very long rows. Each block's input
    /// [waits in host memory](crate::autograd::Offload), and the MLP takes a long row in parts.
    #[must_use]
    pub fn with_offloading(&self) -> Self {
        self.with_chain(self.chain.with_activations(Activations::InputOnHost))
    }

    fn with_chain(&self, chain: Chain) -> Self {
        Self {
            chain,
            ..self.clone()
        }
    }

    /// Runs all but the output layer on a `&Tensor` of tokens `[batch, time]`, or on `&Packed` rows.
    /// The stream that it returns has the final [`hidden`](Stream::hidden) states and any side loss.
    pub fn forward(&self, input: impl Into<Stream>) -> Result<Stream> {
        let mut stream = input.into();
        self.chain.forward(&mut stream)?;
        Ok(stream)
    }

    /// The layer that turns the final hidden states into logits.
    pub fn output_layer(&self) -> &OutputLayer {
        &self.output_layer
    }

    /// The most tokens that a document may have.
    pub fn max_length(&self) -> usize {
        self.chain.max_length()
    }

    /// The device that it computes on.
    pub fn device(&self) -> &Device {
        self.output_layer.weight().device()
    }

    /// Whether its weights are sharded, so that all replicas must make each pass together.
    pub fn has_sharded_weights(&self) -> bool {
        self.chain.has_sharded_weights()
    }

    /// The tensors that it was built from.
    pub(crate) fn weights(&self) -> impl Iterator<Item = &Tensor> {
        self.weights.iter().chain([self.output_layer.weight()])
    }

    /// The mean cross-entropy of packed rows. A token attends only to its own document.
    pub fn packed_loss(&self, packed: &Packed) -> Result<Tensor> {
        self.loss_of(&mut self.forward(packed)?, &packed.targets)
    }

    /// The log-probability of each target of packed rows, without all the logits at once.
    pub fn log_probs(&self, packed: &Packed, config: LogProbConfig) -> Result<LogProbs> {
        let hidden = self.forward(packed)?.hidden()?;
        self.output_layer
            .log_probs(&hidden, &packed.targets, config)
    }

    /// The mean cross-entropy of `targets` with any side loss, from the stream that
    /// [`forward`](Self::forward) has returned.
    pub fn loss_of(&self, stream: &mut Stream, targets: &Tensor) -> Result<Tensor> {
        let loss = self.output_layer.loss(&stream.hidden()?, targets)?;
        stream.with_side_loss(loss)
    }
}

impl LanguageModel for Decoder {
    fn logits(&self, tokens: &Tensor) -> Result<Tensor> {
        self.output_layer.logits(&self.forward(tokens)?.hidden()?)
    }

    fn loss(&self, tokens: &Tensor, targets: &Tensor) -> Result<Tensor> {
        self.loss_of(&mut self.forward(tokens)?, targets)
    }
}

impl std::fmt::Debug for Decoder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Decoder").field(&self.chain).finish()
    }
}
