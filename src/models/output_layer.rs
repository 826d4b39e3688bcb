//! A language model's output layer, and the losses and log-probabilities of its logits.

use super::Packed;
use crate::Linear;
use crate::autograd::recompute;
use crate::loss::{CrossEntropy, LinearLogProbs};
use crate::ops::Fused;
use candle_core::{DType, Module, Result, Tensor, bail};

/// A chunk's logits exist in several f32 copies, so a chunk has no more than this many.
const MAX_CHUNK_LOGITS: usize = 1 << 26;

/// The layer that turns hidden states `[batch, time, width]` into logits. Only
/// [`logits`](Self::logits) makes all of them at once.
///
/// ```
/// use candle_apex::models::{LogProbConfig, OutputLayer};
/// # use candle_core::{DType, Device, Tensor};
/// # let weight = Tensor::zeros((10, 4), DType::F32, &Device::Cpu)?;
/// # let hidden = Tensor::ones((1, 2, 4), DType::F32, &Device::Cpu)?;
///
/// let targets = Tensor::new(&[[7i64, -100]], &Device::Cpu)?;
/// let config = LogProbConfig::default().temperature(0.7);
/// let log_probs = OutputLayer::new(weight).log_probs(&hidden, &targets, config)?;
/// assert_eq!(log_probs.of_targets.to_vec2::<f32>()?, [[-10f32.ln(), 0.0]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct OutputLayer {
    /// Its weight is `[vocabulary, width]`, or this rank's rows of that under tensor parallelism.
    linear: Linear,
    /// The soft cap as f32 `[1]`. It is a tensor so that a pipeline's last stage can hand it to the
    /// loss.
    pub(super) cap: Option<Tensor>,
    pub(super) scale: f64,
}

/// The options of [`OutputLayer::log_probs`].
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct LogProbConfig {
    /// The logits are divided by it. The default is 1.
    pub temperature: f64,
    /// Whether to compute each token's entropy too.
    pub entropy: bool,
}

impl Default for LogProbConfig {
    fn default() -> Self {
        Self {
            temperature: 1.0,
            entropy: false,
        }
    }
}

impl LogProbConfig {
    setters! {
        /// The logits are divided by it. The default is 1.
        temperature: f64,
        /// Whether to compute each token's entropy too.
        entropy: bool,
    }
}

/// The result of [`OutputLayer::log_probs`]. Both tensors are f32 of the targets' shape, and have
/// gradients.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LogProbs {
    /// The logarithm of each target's probability. It is 0 for an ignored target.
    pub of_targets: Tensor,
    /// The entropy of each token's distribution in nats, if it was asked for.
    pub entropy: Option<Tensor>,
}

impl OutputLayer {
    /// The layer whose weight is `[vocabulary, width]`.
    pub fn new(weight: Tensor) -> Self {
        Self {
            linear: Linear::new(weight, None).fp8(false),
            cap: None,
            scale: 1.0,
        }
    }

    /// Turns each logit into `cap · tanh(logit / cap)`.
    pub fn soft_cap(self, cap: f64) -> Result<Self> {
        if !(cap.is_finite() && cap > 0.0) {
            bail!("OutputLayer: the soft cap is {cap}; it must be finite and above 0");
        }
        let cap = Tensor::new(&[cap as f32], self.weight().device())?;
        Ok(Self {
            cap: Some(cap),
            ..self
        })
    }

    setters! {
        /// Multiplies the logits, before any soft cap.
        scale: f64,
    }

    /// The weight, of shape `[vocabulary, width]`.
    pub fn weight(&self) -> &Tensor {
        self.linear.weight()
    }

    /// The number of tokens that it gives logits for, on all ranks together.
    pub fn vocabulary(&self) -> Result<usize> {
        self.linear.out_dim()
    }

    /// The f32 logits of `hidden`, which may have any leading dimensions.
    pub fn logits(&self, hidden: &Tensor) -> Result<Tensor> {
        let logits = self.product(hidden)?.fused_to_dtype(DType::F32)?;
        match &self.cap {
            Some(cap) => logits.fused_div(cap)?.fused_tanh()?.fused_mul(cap),
            None => Ok(logits),
        }
    }

    /// The same values as [`logits`](Self::logits), in half precision if that holds them.
    pub(super) fn narrow_logits(&self, hidden: &Tensor) -> Result<Tensor> {
        match self.cap {
            Some(_) => self.logits(hidden),
            None => self.product(hidden),
        }
    }

    /// The mean cross-entropy of the targets that are not [`Packed::IGNORED`].
    pub fn loss(&self, hidden: &Tensor, targets: &Tensor) -> Result<Tensor> {
        if self.cap.is_none() {
            let hidden = self.scaled(hidden)?;
            let loss = CrossEntropy::new().ignore_index(Packed::IGNORED);
            return loss.forward_linear(&hidden, self.weight(), None, targets);
        }
        let log_probs = self.log_probs(hidden, targets, LogProbConfig::default())?;
        let is_counted = targets.to_dtype(DType::I64)?.ne(Packed::IGNORED)?;
        let count = is_counted.to_dtype(DType::F32)?.fused_sum_all()?;
        let total = log_probs
            .of_targets
            .fused_sum_all()?
            .fused_affine(-1.0, 0.0)?;
        total.fused_div(&count.fused_clamp(1.0, f64::INFINITY)?)
    }

    /// The log-probability of each of the `targets`, which are integers `[batch, time]`.
    pub fn log_probs(
        &self,
        hidden: &Tensor,
        targets: &Tensor,
        config: LogProbConfig,
    ) -> Result<LogProbs> {
        self.sequence_ranks(&[hidden], targets)?;
        let mut op = LinearLogProbs::new()
            .temperature(config.temperature)
            .ignore_index(Packed::IGNORED);
        if let Some(cap) = &self.cap {
            op = op.soft_cap(cap);
        }
        let (of_targets, entropy) = op.forward(&self.scaled(hidden)?, self.weight(), targets)?;
        Ok(LogProbs {
            of_targets,
            entropy: config.entropy.then_some(entropy),
        })
    }

    /// Calls `per_token` on a chunk of tokens at a time, and again in backward, so that the logits
    /// which it makes never all exist.
    ///
    /// Each of `hidden` is `[batch, time, width]`. `per_token` gets the chunk's rows of each and the
    /// chunk's targets, and returns vectors with a number for each target. They come back joined, in
    /// the shape of `targets`.
    pub fn in_chunks(
        &self,
        hidden: &[&Tensor],
        targets: &Tensor,
        per_token: impl Fn(&[Tensor], &Tensor) -> Result<Vec<Tensor>> + Clone + Send + Sync + 'static,
    ) -> Result<Vec<Tensor>> {
        let ranks = self.sequence_ranks(hidden, targets)?;
        let (batch, time, _) = hidden[0].dims3()?;
        let tokens = batch * time;
        let targets_by_rank = targets
            .reshape((batch, ranks, time))?
            .transpose(0, 1)?
            .reshape((ranks, tokens))?;
        let vocabulary = self.vocabulary()?;
        let chunk_len = (MAX_CHUNK_LOGITS / vocabulary.max(1) / ranks).max(1);

        let mut chunks_of_results: Vec<Vec<Tensor>> = Vec::new();
        for start in (0..tokens.max(1)).step_by(chunk_len) {
            let len = chunk_len.min(tokens - start);
            let mut inputs = Vec::new();
            for hidden in hidden {
                inputs.push(hidden.flatten_to(1)?.narrow(0, start, len)?);
            }
            let chunk_targets = targets_by_rank.narrow(1, start, len)?.flatten_all()?;
            let per_token = per_token.clone();
            let run = move |inputs: &[Tensor]| per_token(inputs, &chunk_targets);
            // A lone chunk's logits may as well be kept for backward.
            let results = if len == tokens {
                run(&inputs)?
            } else {
                recompute(&inputs, run)?
            };
            chunks_of_results.resize(results.len(), Vec::new());
            for (chunks, result) in chunks_of_results.iter_mut().zip(results) {
                chunks.push(result.reshape((ranks, len))?);
            }
        }

        let mut results = Vec::new();
        for chunks in chunks_of_results {
            let by_rank = Tensor::fused_cat(&chunks, 1)?.reshape((ranks, batch, time))?;
            results.push(by_rank.transpose(0, 1)?.fused_reshape(targets.shape())?);
        }
        Ok(results)
    }

    /// Under sequence parallelism each rank has a share of every row's hidden states, but the targets
    /// and the logits are those of all ranks' tokens. This returns the number of shares, or else 1.
    fn sequence_ranks(&self, hidden: &[&Tensor], targets: &Tensor) -> Result<usize> {
        if let Some(first) = hidden.first()
            && let [batch, time, _] = *first.dims()
            && hidden
                .iter()
                .all(|other| other.dims().starts_with(&[batch, time]))
            && let [target_batch, target_time] = *targets.dims()
        {
            let ranks = (target_time / time.max(1)).max(1);
            if target_batch == batch && target_time == ranks * time {
                return Ok(ranks);
            }
        }
        bail!(
            "the hidden states have shapes {:?} and the targets {:?}; they must be [batch, time, \
             width] and [batch, time]",
            Vec::from_iter(hidden.iter().map(|hidden| hidden.dims())),
            targets.dims()
        )
    }

    /// Refuses an adapter, which the fused loss would not apply.
    pub(super) fn checked(self) -> Result<Self> {
        if let Some(name) = self.linear.adapted_name() {
            bail!(
                "{name:?} is the output layer, which can have no adapter; name other layers, or train \
                 it in full with `modules_to_save`"
            );
        }
        Ok(self)
    }

    fn product(&self, hidden: &Tensor) -> Result<Tensor> {
        self.linear.forward(&self.scaled(hidden)?)
    }

    /// Scaling the hidden states scales the logits, and they are far fewer.
    pub(super) fn scaled(&self, hidden: &Tensor) -> Result<Tensor> {
        if self.scale == 1.0 {
            return Ok(hidden.clone());
        }
        hidden.fused_affine(self.scale, 0.0)
    }
}
