//! One part of a language model, and what it may ask of the pass that runs it.

use super::cache::{BlockCache, SlotStep};
use super::dropout::DropoutMode;
use super::stream::Stream;
use crate::Generator;
use crate::ops::Attention;
use candle_core::{Result, Tensor};
use std::sync::Arc;

type Forward = dyn Fn(&mut Stream, &mut PartContext) -> Result<()> + Send + Sync;

/// The embeddings, a block or the final norm of an [`Architecture`](super::Architecture).
///
/// Its one forward pass serves training, pipelines and generation. Recomputation runs it twice, so
/// it must change nothing but the stream and the context.
#[derive(Clone)]
pub struct Part(Arc<Forward>);

impl Part {
    /// A part with this forward pass, which owns its layers.
    pub fn new(
        forward: impl Fn(&mut Stream, &mut PartContext) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self(Arc::new(forward))
    }

    pub(super) fn forward(&self, stream: &mut Stream, context: &mut PartContext) -> Result<()> {
        (self.0)(stream, context)
    }
}

impl std::fmt::Debug for Part {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Part").finish_non_exhaustive()
    }
}

/// What differs between one forward pass and another: dropout, packed documents, and the cache of
/// generation. A part that mixes tokens must go through it, or it would look across documents.
#[derive(Debug)]
pub struct PartContext<'a> {
    pub(super) dropout: DropoutMode,
    pub(super) documents: Option<Tensor>,
    pub(super) saves_memory: bool,
    pub(super) cache: Option<&'a mut BlockCache>,
    /// Set if the cache is written in place, at another length for each row.
    pub(super) slot_step: Option<&'a SlotStep>,
}

impl PartContext<'_> {
    /// The generator for dropout and other noise. It is `None` outside training.
    pub fn generator(&self) -> Option<&Generator> {
        match &self.dropout {
            DropoutMode::On(generator) => Some(generator),
            DropoutMode::Off => None,
        }
    }

    /// Dropout at this `rate` in training, and nothing otherwise.
    pub fn dropout(&self, xs: Tensor, rate: f32) -> Result<Tensor> {
        self.dropout.apply(xs, rate)
    }

    /// Each token's document, if the rows are packed.
    pub fn documents(&self) -> Option<&Tensor> {
        self.documents.as_ref()
    }

    /// Whether the rows are so long that the model offloads its activations. A wide layer should
    /// then take a row in pieces.
    pub fn saves_memory(&self) -> bool {
        self.saves_memory
    }

    /// Whether the pass continues earlier tokens, which are in a cache.
    pub fn is_generating(&self) -> bool {
        self.cache.is_some()
    }

    /// Makes `attention` see only the earlier tokens of each token's document, and of those at most
    /// the last `window`. Give it the result of [`keys_and_values`](Self::keys_and_values).
    pub fn causal(&self, mut attention: Attention, window: Option<usize>) -> Result<Attention> {
        if let Some(step) = self.slot_step {
            return Ok(attention.causal(false).key_mask(&step.key_mask(window)?));
        }
        if let Some(window) = window {
            attention = attention.window(window);
        }
        if let Some(documents) = &self.documents {
            attention = attention.documents(documents);
        }
        Ok(attention.causal(true))
    }

    /// In generation, caches this pass's keys and values, `[batch, time, heads·size]`, and returns
    /// those of all tokens so far. Otherwise it returns them as they are. A block may call it once.
    pub fn keys_and_values(&mut self, keys: Tensor, values: Tensor) -> Result<(Tensor, Tensor)> {
        match (&mut self.cache, self.slot_step) {
            (None, _) => Ok((keys, values)),
            (Some(cache), None) => cache.append(keys, values),
            (Some(cache), Some(step)) => cache.write(&keys, &values, step),
        }
    }

    /// The state that a recurrent block [kept](Self::keep_state) after the earlier tokens. It is
    /// empty at a row's start, and outside generation.
    pub fn state(&self) -> &[Tensor] {
        match &self.cache {
            Some(cache) => &cache.state,
            None => &[],
        }
    }

    /// In generation, keeps a recurrent block's state for the next tokens. Each tensor's first
    /// dimension is the batch, and its shape does not change with the number of tokens.
    pub fn keep_state(&mut self, state: Vec<Tensor>) {
        if let Some(cache) = &mut self.cache {
            cache.state = state;
        }
    }
}
