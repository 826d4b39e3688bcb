//! A decoder's output layer, with any soft cap on its logits.

use super::config::DecoderConfig;
use super::embedding::EMBEDDINGS;
use crate::Linear;
use crate::autograd::recompute;
use crate::loss::CrossEntropy;
use crate::models::Packed;
use crate::models::init::{INIT_STDEV, normal};
use crate::ops::Fused;
use candle_core::{DType, Module, Result, Tensor};
use candle_nn::VarBuilder;

/// Capped logits exist in several f32 copies, so no more than this many are made at a time.
const MAX_CAPPED_LOGITS: usize = 1 << 26;

#[derive(Clone)]
pub struct Head {
    /// `[vocabulary, width]`, or this rank's rows of that under tensor parallelism.
    pub weight: Tensor,
    vocabulary: usize,
    cap: Option<f64>,
}

impl Head {
    pub fn new(config: &DecoderConfig, vb: &VarBuilder) -> Result<Self> {
        let sizes = config.sizes;
        let name = if sizes.tied { EMBEDDINGS } else { "lm_head" };
        Ok(Self {
            weight: normal((sizes.vocabulary, sizes.width), INIT_STDEV, &vb.pp(name))?,
            vocabulary: sizes.vocabulary,
            cap: config.logit_cap,
        })
    }

    /// The f32 logits. A cap turns each into `cap · tanh(logit / cap)`.
    pub fn logits(&self, hidden: &Tensor) -> Result<Tensor> {
        let layer = Linear::new(self.weight.clone(), None).fp8(false);
        let logits = layer.forward(hidden)?.fused_to_dtype(DType::F32)?;
        let Some(cap) = self.cap else {
            return Ok(logits);
        };
        let squashed = logits.fused_affine(cap.recip(), 0.0)?.fused_tanh()?;
        squashed.fused_affine(cap, 0.0)
    }

    /// The mean cross-entropy of the targets that are not ignored.
    pub fn loss(&self, hidden: &Tensor, targets: &Tensor) -> Result<Tensor> {
        if self.cap.is_none() {
            return cross_entropy().forward_linear(hidden, &self.weight, None, targets);
        }

        // Under sequence parallelism each rank has a share of every row's hidden states, but the
        // targets and the logits are those of all ranks' tokens. Otherwise `ranks` is 1.
        let (batch, time, _) = hidden.dims3()?;
        let ranks = targets.elem_count() / (batch * time).max(1);
        let max_tokens = (MAX_CAPPED_LOGITS / self.vocabulary).max(1);
        // Targets of another shape are left to the loss, which has the error for them.
        let shapes_agree = targets.dims() == [batch, ranks * time];
        if targets.elem_count() <= max_tokens || !shapes_agree {
            return cross_entropy().forward(&self.logits(hidden)?, targets);
        }

        let hidden = hidden.flatten_to(1)?;
        let targets_by_rank = targets
            .reshape((batch, ranks, time))?
            .transpose(0, 1)?
            .reshape((ranks, batch * time))?;
        self.chunked_loss(&hidden, &targets_by_rank, max_tokens.div_ceil(ranks))
    }

    /// The loss of `hidden`, `[tokens, width]`, and `targets`, `[ranks, tokens]`, in chunks of
    /// tokens. Each chunk's logits are dropped at once, and recomputed in backward.
    fn chunked_loss(&self, hidden: &Tensor, targets: &Tensor, chunk_len: usize) -> Result<Tensor> {
        let tokens = hidden.dim(0)?;
        // It is 1 for a target that counts, and 0 for an ignored one.
        let mask = targets
            .to_dtype(DType::I64)?
            .ne(Packed::IGNORED)?
            .to_dtype(DType::F32)?;

        let mut sums = Vec::new();
        for start in (0..tokens).step_by(chunk_len) {
            let len = chunk_len.min(tokens - start);
            let chunk_hidden = hidden.narrow(0, start, len)?;
            let chunk_targets = targets.narrow(1, start, len)?.flatten_all()?;
            let chunk_mask = mask.narrow(1, start, len)?.flatten_all()?;

            let head = self.clone();
            let outputs = recompute(&[chunk_hidden], move |inputs| {
                let logits = head.logits(&inputs[0])?;
                Ok(vec![cross_entropy().forward(&logits, &chunk_targets)?])
            })?;
            let mean = &outputs[0];
            sums.push(mean.fused_mul(&chunk_mask.sum_keepdim(0)?)?);
        }

        let total = Tensor::fused_cat(&sums, 0)?.fused_sum_all()?;
        let count = mask.sum_all()?.maximum(1f32)?;
        total.fused_div(&count)
    }
}

fn cross_entropy() -> CrossEntropy {
    CrossEntropy::new().ignore_index(Packed::IGNORED)
}
