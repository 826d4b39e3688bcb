//! Chooses each row's next token from its logits, on their device.
//!
//! A draw adds Gumbel noise to the logits and takes the largest. Unlike a search in the running sums
//! of the probabilities, that picks the same token when rounding moves the logits a little, as it
//! does in another batch.

use super::config::SamplingConfig;
use crate::Generator;
use crate::ops::{Fused, softmax_last_dim};
use candle_core::{DType, Result, Tensor, bail};

/// What the choice needs of a row besides its logits.
pub struct RowHistory<'a> {
    pub tokens: &'a [u32],
    pub generator: &'a Generator,
}

pub struct Choice {
    pub token: u32,
    pub log_prob: f32,
}

/// Takes f32 logits `[rows, vocabulary]`. It waits for the device.
pub fn choose(
    logits: &Tensor,
    rows: &[RowHistory],
    config: &SamplingConfig,
) -> Result<Vec<Choice>> {
    let is_greedy = config.temperature == 0.0;
    let factor = if is_greedy {
        1.0
    } else {
        config.temperature.recip()
    };
    let tempered = logits.fused_affine(factor, 0.0)?;

    let mut scores = tempered.clone();
    if config.repetition_penalty != 1.0 {
        scores = penalize(&scores, rows, config.repetition_penalty)?;
    }
    if !is_greedy {
        scores = keep_likeliest(&scores, config)?.fused_sub(&log_exponentials(logits, rows)?)?;
    }
    let (_, tokens) = scores.fused_topk(1, 1)?;
    let chosen = tempered.fused_gather(&tokens, 1)?.squeeze(1)?;
    let log_probs = chosen.fused_sub(&tempered.fused_log_sum_exp(1)?)?;

    let mut choices = Vec::new();
    let tokens: Vec<u32> = tokens.squeeze(1)?.to_vec1()?;
    for (token, log_prob) in tokens.into_iter().zip(log_probs.to_vec1::<f32>()?) {
        if !log_prob.is_finite() {
            bail!(
                "the model's logits are not finite. If it runs in f16, its activations have \
                 overflowed, so use bf16 or f32; otherwise its weights have diverged"
            );
        }
        choices.push(Choice { token, log_prob });
    }
    Ok(choices)
}

fn penalize(scores: &Tensor, rows: &[RowHistory], penalty: f64) -> Result<Tensor> {
    let longest = rows.iter().map(|row| row.tokens.len()).max().unwrap_or(0);
    let mut seen = Vec::new();
    for row in rows {
        // A shorter row repeats its tokens, which changes nothing.
        seen.extend(row.tokens.iter().cycle().take(longest).copied());
    }
    let seen = Tensor::from_vec(seen, (rows.len(), longest), scores.device())?;
    let of_seen = scores.fused_gather(&seen, 1)?;
    let lowered = of_seen.lt(0f32)?.fused_where_cond(
        &of_seen.fused_affine(penalty, 0.0)?,
        &of_seen.fused_affine(penalty.recip(), 0.0)?,
    )?;
    scores.fused_scatter(&seen, &lowered, 1)
}

/// The scores, with −∞ for the tokens that `top_k`, `top_p` and `min_p` rule out.
fn keep_likeliest(scores: &Tensor, config: &SamplingConfig) -> Result<Tensor> {
    let vocabulary = scores.dim(1)?;
    let top_k = config.top_k.unwrap_or(vocabulary).min(vocabulary);
    let mut kept = scores.clone();
    if top_k < vocabulary || config.top_p < 1.0 {
        let (sorted, _) = scores.fused_topk(top_k, 1)?;
        kept = at_least(&kept, &nucleus_floor(&sorted, config.top_p)?)?;
    }
    if config.min_p > 0.0 {
        let largest = scores.fused_max_keepdim(1)?;
        kept = at_least(&kept, &largest.fused_affine(1.0, config.min_p.ln())?)?;
    }
    Ok(kept)
}

/// The lowest of each row's `sorted` scores that `top_p` keeps, as `[rows, 1]`.
fn nucleus_floor(sorted: &Tensor, top_p: f64) -> Result<Tensor> {
    if top_p == 1.0 {
        return sorted.fused_min_keepdim(1);
    }
    let probabilities = softmax_last_dim(sorted)?;
    let of_likelier = probabilities.fused_cumsum(1)?.fused_sub(&probabilities)?;
    let infinity = Tensor::new(f32::INFINITY, sorted.device())?;
    let kept = of_likelier
        .lt(top_p as f32)?
        .fused_where_cond(sorted, &infinity)?;
    kept.fused_min_keepdim(1)
}

fn at_least(scores: &Tensor, floor: &Tensor) -> Result<Tensor> {
    let ruled_out = Tensor::new(f32::NEG_INFINITY, scores.device())?;
    scores
        .broadcast_lt(floor)?
        .fused_where_cond(&ruled_out, scores)
}

/// The negative of Gumbel noise for each logit, from each row's own generator.
fn log_exponentials(logits: &Tensor, rows: &[RowHistory]) -> Result<Tensor> {
    let shape = (1, logits.dim(1)?);
    let mut uniform = Vec::new();
    for row in rows {
        uniform.push(
            row.generator
                .uniform_as(shape, DType::F32, logits.device())?,
        );
    }
    let logarithms = Tensor::fused_cat(&uniform, 0)?.fused_log()?;
    logarithms.fused_affine(-1.0, 0.0)?.fused_log()
}
