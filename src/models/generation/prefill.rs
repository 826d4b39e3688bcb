//! The pass over prompts, which gives their caches and the logits of their first new tokens.

use crate::autograd::no_grad;
use crate::models::cache::BlockCache;
use crate::models::stream::Stream;
use crate::models::whole::Decoder;
use crate::ops::Fused;
use candle_core::{Result, Tensor};

/// A pass takes further prompts only up to this many tokens, which bounds its memory.
const MAX_TOKENS: usize = 4096;

/// One pass over several different prompts. The shorter ones are padded at their ends, which no
/// earlier token sees.
pub struct Prefill {
    prompts: Vec<Vec<u32>>,
    /// An entry for each part of the model, with a row for each prompt.
    pub caches: Vec<BlockCache>,
    /// `[prompts, vocabulary]`.
    pub logits: Tensor,
}

impl Prefill {
    /// Takes the first of the `waiting` prompts, and as many of the next ones as suit it. Without
    /// `may_pad`, only prompts of its length do.
    pub fn new<'a>(
        model: &Decoder,
        waiting: impl Iterator<Item = &'a [u32]>,
        may_pad: bool,
    ) -> Result<Self> {
        let prompts = first_batch(waiting, may_pad);
        let time = prompts.iter().map(Vec::len).max().unwrap_or(0);
        let mut tokens = vec![0; prompts.len() * time];
        let mut last_tokens = Vec::new();
        for (row, prompt) in prompts.iter().enumerate() {
            tokens[row * time..][..prompt.len()].copy_from_slice(prompt);
            last_tokens.push((row * time + prompt.len() - 1) as u32);
        }

        let device = model.device();
        let mut stream = Stream::from(&Tensor::from_vec(tokens, (prompts.len(), time), device)?);
        let last_tokens = Tensor::new(last_tokens, device)?;
        let mut caches = model.empty_caches();
        let logits = no_grad(|| {
            model.chain.generate(&mut stream, &mut caches, None)?;
            let hidden = stream.hidden()?.flatten_to(1)?;
            model
                .output_layer()
                .logits(&hidden.fused_index_select(&last_tokens, 0)?)
        })?;
        Ok(Self {
            prompts,
            caches,
            logits,
        })
    }

    /// The row of the pass that has this prompt.
    pub fn row_of(&self, prompt: &[u32]) -> Option<usize> {
        self.prompts.iter().position(|own| own == prompt)
    }

    /// Whether the model has a recurrent block, whose state padding would change.
    pub fn has_state(&self) -> bool {
        self.caches.iter().any(|cache| !cache.state.is_empty())
    }
}

/// The different prompts at the start of `waiting` that go through the model together.
fn first_batch<'a>(waiting: impl Iterator<Item = &'a [u32]>, may_pad: bool) -> Vec<Vec<u32>> {
    let mut prompts: Vec<Vec<u32>> = Vec::new();
    let mut own_tokens = 0;
    let mut time = 0;
    for prompt in waiting {
        if prompts.iter().any(|taken| taken == prompt) {
            continue;
        }
        own_tokens += prompt.len();
        time = prompt.len().max(time);
        let all_tokens = (prompts.len() + 1) * time;
        let max_padding = if may_pad { own_tokens / 2 } else { 0 };
        let suits = all_tokens <= MAX_TOKENS && all_tokens - own_tokens <= max_padding;
        if !suits && !prompts.is_empty() {
            break;
        }
        prompts.push(prompt.into());
    }
    prompts
}
