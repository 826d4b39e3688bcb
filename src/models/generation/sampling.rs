//! Chooses each row's next token from its logits, on their device.

use super::config::SamplingConfig;
use crate::Generator;
use crate::ops::{Fused, sample};
use candle_core::{Result, Tensor};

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

/// Takes f32 logits `[rows, vocabulary]`.
pub fn choose(logits: &Tensor, rows: &[RowHistory], config: &SamplingConfig) -> Result<Choices> {
    let is_greedy = config.temperature == 0.0;
    let has_penalty = config.repetition_penalty != 1.0;
    let has_limits = config.top_k.is_some() || config.top_p < 1.0 || config.min_p > 0.0;

    let mut scores = None;
    if has_penalty {
        scores = Some(penalize(logits, rows, config.repetition_penalty)?);
    }
    if !is_greedy && (has_penalty || has_limits) {
        let penalized = scores.as_ref().unwrap_or(logits);
        let tempered = penalized.fused_affine(config.temperature.recip(), 0.0)?;
        scores = Some(keep_likeliest(&tempered, config)?);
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
    let top_k = config.top_k.unwrap_or(vocabulary).min(vocabulary);
    let mut kept = scores.clone();
    if top_k < vocabulary {
        let (sorted, _) = scores.fused_topk(top_k, 1)?;
        kept = at_least(&kept, &sorted.narrow(1, top_k - 1, 1)?)?;
    }
    if config.top_p < 1.0 {
        kept = at_least(&kept, &nucleus_floor(&kept, config.top_p as f32, top_k)?)?;
    }
    if config.min_p > 0.0 {
        let largest = scores.fused_max_keepdim(1)?;
        kept = at_least(&kept, &largest.fused_affine(1.0, config.min_p.ln())?)?;
    }
    Ok(kept)
}

/// The lowest of each row's scores that `top_p` keeps, as `[rows, 1]`. At most `top_k` are kept.
///
/// A few likely tokens nearly always add up to `top_p`. So it sorts only those, and more if a row
/// needs them.
fn nucleus_floor(scores: &Tensor, top_p: f32, top_k: usize) -> Result<Tensor> {
    const FIRST_COUNT: usize = 1024;
    let log_totals = scores.fused_log_sum_exp(1)?.unsqueeze(1)?;
    let mut count = FIRST_COUNT.min(top_k);
    loop {
        let (sorted, _) = scores.fused_topk(count, 1)?;
        let probabilities = sorted.fused_sub(&log_totals)?.fused_exp()?;
        let running_sums = probabilities.fused_cumsum(1)?;
        let least_total = || {
            running_sums
                .narrow(1, count - 1, 1)?
                .fused_min(0)?
                .get(0)?
                .to_scalar::<f32>()
        };
        if count < top_k && least_total()? < top_p {
            count = (8 * count).min(top_k);
            continue;
        }
        let is_kept = running_sums.fused_sub(&probabilities)?.lt(top_p)?;
        let infinity = Tensor::new(f32::INFINITY, sorted.device())?;
        return is_kept
            .fused_where_cond(&sorted, &infinity)?
            .fused_min_keepdim(1);
    }
}

fn at_least(scores: &Tensor, floor: &Tensor) -> Result<Tensor> {
    let ruled_out = Tensor::new(f32::NEG_INFINITY, scores.device())?;
    scores
        .broadcast_lt(floor)?
        .fused_where_cond(&ruled_out, scores)
}
