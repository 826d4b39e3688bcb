//! The parts' summaries and gradients on the CPU, whose logits are f32.

use super::{FIELDS, Part};
use crate::kernels::runtime::cpu::math::{exp, tanh};
use crate::kernels::runtime::cpu::rows::{for_each_row_of, reading_f32, writing_f32};
use crate::kernels::runtime::cpu::simd::{largest, sum};
use candle_core::{Result, Tensor};

impl Part<'_> {
    fn cap_on_host(&self) -> Result<Option<f32>> {
        self.cap.map(|cap| cap.get(0)?.to_scalar()).transpose()
    }

    /// Writes the scores of a row, from all of the part's `logits`.
    #[inline(always)]
    fn write_scores(&self, logits: &[f32], row: usize, cap: Option<f32>, scores: &mut [f32]) {
        let stride = self.logits.dims()[1];
        scores.copy_from_slice(&logits[row * stride..][..self.classes]);
        if let Some(cap) = cap {
            for score in scores.iter_mut() {
                *score = cap * tanh(*score / cap);
            }
        }
        for score in scores {
            *score *= self.factor;
        }
    }

    /// The target's column, if the part has that class.
    fn column_of(&self, target: u32) -> Option<usize> {
        let column = (target as usize).checked_sub(self.first_class)?;
        (column < self.classes).then_some(column)
    }
}

pub fn summarize(part: &Part, summaries: &Tensor) -> Result<()> {
    let targets: Vec<u32> = part.targets.to_vec1()?;
    let cap = part.cap_on_host()?;
    reading_f32([Some(part.logits)], |[logits]| {
        writing_f32(summaries, |summaries| {
            for_each_row_of(
                summaries,
                FIELDS,
                part.classes / FIELDS,
                #[inline(always)]
                |row, summary| {
                    let mut scores = vec![0.0; part.classes];
                    part.write_scores(logits, row, cap, &mut scores);
                    let chosen = part
                        .column_of(targets[row])
                        .map_or(0.0, |column| scores[column]);
                    let largest = largest(&scores);
                    let mut exponentials = vec![0.0; part.classes];
                    for (exponential, score) in exponentials.iter_mut().zip(&mut scores) {
                        *score -= largest;
                        *exponential = exp(*score);
                    }
                    let total = sum([&exponentials], |[exponential]| f64::from(exponential));
                    let weighted = sum([&exponentials, &scores], |[exponential, score]| {
                        exponential * score
                    });
                    summary.copy_from_slice(&[largest, total as f32, weighted, chosen]);
                },
            );
        })
    })
}

pub fn differentiate(part: &Part, upstream: &Tensor, grads: &Tensor) -> Result<()> {
    let targets: Vec<u32> = part.targets.to_vec1()?;
    let stride = grads.dim(1)?;
    let cap = part.cap_on_host()?;
    // A score times this is the cap's tanh.
    let to_tanh = cap.map_or(0.0, |cap| 1.0 / (cap * part.factor));
    reading_f32([Some(part.logits), Some(upstream)], |[logits, upstream]| {
        let (upstream, _) = upstream.as_chunks::<FIELDS>();
        writing_f32(grads, |grads| {
            for_each_row_of(
                grads,
                stride,
                1,
                #[inline(always)]
                |row, grads| {
                    let [log_total, entropy, dlog_prob, dentropy] = upstream[row];
                    let target = part.column_of(targets[row]).unwrap_or(usize::MAX);
                    // Each score is replaced by its logit's gradient.
                    let scores = &mut grads[..part.classes];
                    part.write_scores(logits, row, cap, scores);
                    for (column, score) in scores.iter_mut().enumerate() {
                        let log_prob = *score - log_total;
                        let of_all = dlog_prob + dentropy * (log_prob + entropy);
                        let of_target = if column == target { dlog_prob } else { 0.0 };
                        let tanh = *score * to_tanh;
                        let slope = part.factor * (1.0 - tanh * tanh);
                        *score = (of_target - exp(log_prob) * of_all) * slope;
                    }
                },
            );
        })
    })
}
