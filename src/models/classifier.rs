//! A decoder with a head for rewards or classes in the place of its output layer.

use super::architecture::Architecture;
use super::chain::{Activations, Chain};
use super::check;
use super::init::linear_b;
use super::stream::Stream;
use crate::ops::Fused;
use crate::{Generator, Linear};
use candle_core::{DType, Device, Module, Result, Tensor, bail};
use candle_nn::VarBuilder;

/// A causal language model that scores whole sequences, as transformers'
/// `AutoModelForSequenceClassification` does. Its head is `score.weight`, and it reads the hidden
/// state of a sequence's last token. With one label, it is a reward model.
#[derive(Clone, Debug)]
pub struct DecoderClassifier {
    chain: Chain,
    score: Linear,
}

impl DecoderClassifier {
    /// Builds the model with the weights of `vb`. `width` is that of its hidden states.
    pub fn new(
        config: &impl Architecture,
        width: usize,
        labels: usize,
        vb: VarBuilder,
    ) -> Result<Self> {
        check::sizes("DecoderClassifier", &[("width", width), ("labels", labels)])?;
        Ok(Self {
            chain: Chain::whole(config, &vb)?,
            score: linear_b(width, labels, false, vb.pp("score"))?.fp8(false),
        })
    }

    /// A model on the same weights that applies the config's dropout, for training.
    #[must_use]
    pub fn with_dropout(&self, generator: &Generator) -> Self {
        self.with_chain(self.chain.with_dropout(generator))
    }

    /// As [`Decoder::with_recomputation`](super::Decoder::with_recomputation).
    #[must_use]
    pub fn with_recomputation(&self) -> Self {
        self.with_chain(self.chain.with_activations(Activations::Input))
    }

    /// As [`Decoder::with_offloading`](super::Decoder::with_offloading).
    #[must_use]
    pub fn with_offloading(&self) -> Self {
        self.with_chain(self.chain.with_activations(Activations::InputOnHost))
    }

    fn with_chain(&self, chain: Chain) -> Self {
        Self {
            chain,
            score: self.score.clone(),
        }
    }

    /// The device that it computes on.
    pub fn device(&self) -> &Device {
        self.score.weight().device()
    }

    /// The f32 logits `[sequences, labels]` of a `&Tensor` of tokens `[batch, time]`, or of `&Packed`
    /// rows. `ends` has the index of each sequence's last token, which is `row · time + column`.
    pub fn logits(&self, input: impl Into<Stream>, ends: &[u32]) -> Result<Tensor> {
        let mut stream = input.into();
        let token_count = stream.get(Stream::TOKENS)?.elem_count();
        self.chain.forward(&mut stream)?;
        let hidden = stream.hidden()?.flatten_to(1)?;
        if hidden.dim(0)? != token_count {
            bail!("a DecoderClassifier cannot run under sequence parallelism; turn `sequence` off");
        }
        let ends = Tensor::new(ends, hidden.device())?;
        let last_hidden = hidden.fused_index_select(&ends, 0)?;
        self.score.forward(&last_hidden)?.fused_to_dtype(DType::F32)
    }
}
