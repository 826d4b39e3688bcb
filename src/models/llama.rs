//! Llama: the plainest [`Decoder`], with a config that is written in code.

use super::{Architecture, Decoder, DecoderConfig, LanguageModel, LlamaConfig, OutputLayer, Part};
use crate::distributed::TensorParallel;
use candle_core::{Result, Tensor};
use candle_nn::VarBuilder;

/// Llama, with grouped queries and plain rotary embeddings. [`Decoder`] has more options.
#[derive(Debug)]
pub struct Llama(Decoder);

impl Llama {
    /// Builds the model with the weights of `vb`.
    pub fn new(config: LlamaConfig, vb: VarBuilder) -> Result<Self> {
        let decoder = Decoder::new(&config.into(), vb)?;
        Ok(Self(decoder))
    }
}

impl LanguageModel for Llama {
    fn logits(&self, tokens: &Tensor) -> Result<Tensor> {
        self.0.logits(tokens)
    }

    fn loss(&self, tokens: &Tensor, targets: &Tensor) -> Result<Tensor> {
        self.0.loss(tokens, targets)
    }
}

impl Architecture for LlamaConfig {
    fn block_count(&self) -> usize {
        self.layers
    }

    fn max_length(&self) -> usize {
        self.context
    }

    fn embeddings(&self, vb: &VarBuilder) -> Result<Part> {
        DecoderConfig::from(*self).embeddings(vb)
    }

    fn block(&self, index: usize, vb: &VarBuilder) -> Result<Part> {
        DecoderConfig::from(*self).block(index, vb)
    }

    fn final_norm(&self, vb: &VarBuilder) -> Result<Part> {
        DecoderConfig::from(*self).final_norm(vb)
    }

    fn output_layer(&self, vb: &VarBuilder) -> Result<OutputLayer> {
        DecoderConfig::from(*self).output_layer(vb)
    }

    fn check(&self) -> Result<()> {
        DecoderConfig::from(*self).check()
    }

    fn tied_weight(&self) -> Option<String> {
        DecoderConfig::from(*self).tied_weight()
    }

    fn stream_names(&self) -> Vec<&'static str> {
        DecoderConfig::from(*self).stream_names()
    }

    fn block_cost(&self, index: usize) -> f64 {
        DecoderConfig::from(*self).block_cost(index)
    }

    fn output_cost(&self) -> f64 {
        DecoderConfig::from(*self).output_cost()
    }

    fn tensor_parallel(&self) -> TensorParallel {
        DecoderConfig::from(*self).tensor_parallel()
    }
}
