//! Generation a call at a time, for rows of equal length and a sampler of the caller's own.

use crate::autograd::no_grad;
use crate::models::cache::{BlockCache, SlotStep};
use crate::models::check;
use crate::models::stream::Stream;
use crate::models::whole::Decoder;
use crate::multi_tensor::Versions;
use crate::ops::Fused;
use candle_core::{DType, Result, Tensor, bail};

/// The tokens that [`Decoder::next_logits`] has seen, with their keys and values. It starts empty.
///
/// If the weights have changed since, as far as [`Versions`] can tell, or if another model is given
/// the cache, the next call computes the keys and values again from the tokens.
#[derive(Clone, Debug, Default)]
pub struct DecoderCache {
    /// A copy of each call's tokens, as i64 `[batch, time]`.
    chunks: Vec<Tensor>,
    /// The number of tokens in each row, over all chunks.
    len: usize,
    /// An entry for each part of the model.
    parts: Vec<BlockCache>,
    /// The versions of the weights that `parts` were computed with.
    versions: Versions,
}

impl Decoder {
    /// Appends `tokens`, `[batch, time]`, to those in the `cache`, and returns the f32 logits
    /// `[batch, vocabulary]` of the token that follows. It records no graph.
    ///
    /// [`generate`](Self::generate) is faster for many rows, and samples too.
    pub fn next_logits(&self, tokens: &Tensor, cache: &mut DecoderCache) -> Result<Tensor> {
        self.check_next_tokens(tokens, cache)?;
        let tokens = copy_of(tokens)?;
        let len = cache.len + tokens.dim(1)?;
        let versions = Versions::of(self.weights.iter().chain([&self.identity]));
        let passes_limit = self
            .cache_limit
            .is_some_and(|limit| cache.len <= limit && len > limit);

        // The blocks extend a copy of the list, so that an error leaves the cache as it was.
        let mut parts = cache.parts.clone();
        let mut unseen = tokens.clone();
        if versions != cache.versions || passes_limit {
            // The cache is empty or stale, so any earlier tokens go through the model again.
            parts = self.empty_caches();
            let chunks = Vec::from_iter(cache.chunks.iter().chain([&tokens]));
            unseen = Tensor::cat(&chunks, 1)?;
        }
        let start = len - unseen.dim(1)?;
        let positions = Tensor::arange(start as u32, len as u32, unseen.device())?;
        let mut stream = Stream::from(&unseen);
        stream.set(Stream::POSITIONS, positions.broadcast_as(unseen.shape())?);
        let logits = self.last_logits(stream, &mut parts, None)?;
        let logits = logits.fused_to_dtype(DType::F32)?;

        cache.chunks.push(tokens);
        cache.len = len;
        cache.parts = parts;
        cache.versions = versions;
        Ok(logits)
    }

    pub(super) fn empty_caches(&self) -> Vec<BlockCache> {
        vec![BlockCache::default(); self.chain.len()]
    }

    /// Continues the `caches` with the tokens of `stream`, and returns the logits that follow, in any
    /// float dtype.
    pub(super) fn last_logits(
        &self,
        mut stream: Stream,
        caches: &mut [BlockCache],
        slot_step: Option<&SlotStep>,
    ) -> Result<Tensor> {
        no_grad(|| {
            let time = stream.get(Stream::TOKENS)?.dim(1)?;
            self.chain.generate(&mut stream, caches, slot_step)?;
            let last = stream.hidden()?.narrow(1, time - 1, 1)?.squeeze(1)?;
            self.output_layer().narrow_logits(&last)
        })
    }

    fn check_next_tokens(&self, tokens: &Tensor, cache: &DecoderCache) -> Result<()> {
        let context = self.max_length();
        check::tokens(tokens, context)?;
        let (batch, time) = tokens.dims2()?;
        let cached = cache.len;
        if time == 0 || cached + time > context {
            bail!(
                "Decoder::next_logits: the cache has {cached} tokens, and {time} more were given; \
                 give at least one, and at most the context of {context} in all"
            );
        }
        if let Some(first) = cache.chunks.first() {
            let cached_batch = first.dim(0)?;
            if batch != cached_batch {
                bail!(
                    "Decoder::next_logits: the cache has a batch of {cached_batch}, and the tokens \
                     one of {batch}; give tokens for each of its rows, or start a new cache"
                );
            }
        }
        Ok(())
    }
}

/// Copies the tokens, since the caller may overwrite their tensor with the next ones. All copies have
/// one dtype, so that they can be joined.
fn copy_of(tokens: &Tensor) -> Result<Tensor> {
    let tokens = tokens.detach();
    match tokens.dtype() {
        DType::I64 => tokens.force_contiguous(),
        DType::U8 | DType::U32 => tokens.to_dtype(DType::I64),
        // On a GPU, candle has no kernels for these dtypes.
        DType::I16 | DType::I32 => {
            let on_host = tokens.to_device(&candle_core::Device::Cpu)?;
            on_host.to_dtype(DType::I64)?.to_device(tokens.device())
        }
        other => bail!(
            "Decoder::next_logits: the tokens are {}; they must be integers",
            other.as_str()
        ),
    }
}
