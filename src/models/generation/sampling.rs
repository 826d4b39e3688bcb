//! Chooses each row's next token from its logits, on their device.

use super::config::SamplingConfig;
use crate::Generator;
use crate::ops::{Fused, sample};
use candle_core::scalar::Scalar;
use candle_core::{DType, Result, Tensor};

/// What the choice needs of a row besides its logits.
pub struct RowHistory<'a> {
    pub tokens: &'a [u32],
    pub generator: &'a Generator,
}

/// One token for each row, on the device.
pub struct Choices {
    /// u32 `[rows]`.
    pub tokens: Tensor,
    log_probs: Tensor,
}

#[derive(Clone, Copy)]
pub struct Choice {
    pub token: u32,
    pub log_prob: f32,
}

impl Choices {
    /// Waits for the device, and gives each row's choices in the order of the `steps`.
    pub fn read(steps: &[Self]) -> Result<Vec<Vec<Choice>>> {
        let tokens = Vec::from_iter(steps.iter().map(|step| &step.tokens));
        let log_probs = Vec::from_iter(steps.iter().map(|step| &step.log_probs));
        let tokens: Vec<Vec<u32>> = Tensor::stack(&tokens, 0)?.t()?.to_vec2()?;
        let log_probs: Vec<Vec<f32>> = Tensor::stack(&log_probs, 0)?.t()?.to_vec2()?;
        let mut rows = Vec::new();
        for (tokens, log_probs) in tokens.into_iter().zip(log_probs) {
            let both = tokens.into_iter().zip(log_probs);
            rows.push(Vec::from_iter(
                both.map(|(token, log_prob)| Choice { token, log_prob }),
            ));
        }
        Ok(rows)
    }
}

/// Takes logits `[rows, vocabulary]`.
pub fn choose(logits: &Tensor, rows: &[RowHistory], config: &SamplingConfig) -> Result<Choices> {
    let is_greedy = config.temperature == 0.0;
    let has_penalty = config.repetition_penalty != 1.0;
    let has_limits = config.top_k.is_some() || config.top_p < 1.0 || config.min_p > 0.0;

    let mut scores = None;
    if has_penalty || (has_limits && !is_greedy) {
        let mut changed = logits.fused_to_dtype(DType::F32)?;
        if has_penalty {
            changed = penalize(&changed, rows, config.repetition_penalty)?;
        }
        if !is_greedy {
            let tempered = changed.fused_affine(config.temperature.recip(), 0.0)?;
            changed = keep_likeliest(&tempered, config)?;
        }
        scores = Some(changed);
    }

    let generators = Vec::from_iter(rows.iter().map(|row| row.generator));
    let (tokens, log_probs) = sample(logits, config.temperature, scores.as_ref(), &generators)?;
    Ok(Choices { tokens, log_probs })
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
    let top_p = config.top_p as f32;
    let likeliest = match config.top_k {
        Some(top_k) if top_k < vocabulary => Likeliest::of_top_k(scores, top_k)?,
        _ if top_p < 1.0 => Likeliest::covering(scores, top_p)?,
        _ => return keep_min_p(scores, config.min_p),
    };
    let kept = keep_min_p(&likeliest.keep_top_p(top_p)?, config.min_p)?;
    let all = scores.zeros_like()?;
    all.const_set(Scalar::F32(f32::NEG_INFINITY))?;
    all.scatter_set(&likeliest.tokens, &kept.fused_contiguous()?, 1)?;
    Ok(all)
}

/// Each row's likeliest tokens, in falling order. All tensors are `[rows, count]`.
struct Likeliest {
    tokens: Tensor,
    scores: Tensor,
    probabilities: Tensor,
}

impl Likeliest {
    /// The probabilities are among these tokens alone.
    fn of_top_k(scores: &Tensor, top_k: usize) -> Result<Self> {
        let (scores, tokens) = scores.fused_topk(top_k, 1)?;
        let probabilities = scores.fused_log_softmax(1)?.fused_exp()?;
        Ok(Self {
            tokens,
            scores,
            probabilities,
        })
    }

    /// Enough tokens to add up to `top_p` in every row. A few nearly always do, so it sorts only
    /// those, and more if a row needs them.
    fn covering(all_scores: &Tensor, top_p: f32) -> Result<Self> {
        const FIRST_COUNT: usize = 1024;
        let vocabulary = all_scores.dim(1)?;
        let log_totals = all_scores.fused_log_sum_exp(1)?.unsqueeze(1)?;
        let mut count = FIRST_COUNT.min(vocabulary);
        loop {
            let (scores, tokens) = all_scores.fused_topk(count, 1)?;
            let probabilities = scores.fused_sub(&log_totals)?.fused_exp()?;
            let least_total = probabilities.fused_sum(1)?.fused_min(0)?;
            if count < vocabulary && least_total.to_scalar::<f32>()? < top_p {
                count = (8 * count).min(vocabulary);
                continue;
            }
            return Ok(Self {
                tokens,
                scores,
                probabilities,
            });
        }
    }

    /// The scores, with −∞ once the likelier tokens add up to `top_p`.
    fn keep_top_p(&self, top_p: f32) -> Result<Tensor> {
        if top_p >= 1.0 {
            return Ok(self.scores.clone());
        }
        let running_sums = self.probabilities.fused_cumsum(1)?;
        let of_likelier = running_sums.fused_sub(&self.probabilities)?;
        rule_out(&self.scores, &of_likelier.ge(top_p)?)
    }
}

fn keep_min_p(scores: &Tensor, min_p: f64) -> Result<Tensor> {
    if min_p == 0.0 {
        return Ok(scores.clone());
    }
    let floor = scores.fused_max_keepdim(1)?.fused_affine(1.0, min_p.ln())?;
    rule_out(scores, &scores.broadcast_lt(&floor)?)
}

fn rule_out(scores: &Tensor, is_ruled_out: &Tensor) -> Result<Tensor> {
    let lowest = Tensor::new(f32::NEG_INFINITY, scores.device())?;
    is_ruled_out.fused_where_cond(&lowest, scores)
}
