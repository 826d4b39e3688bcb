//! The softmax on the CPU. Each row goes through all its steps while it is in cache.

use super::{Scores, Softmax};
use crate::kernels::runtime::cpu::bands::for_each_band;
use crate::kernels::runtime::cpu::floats::{Floats, FloatsMut};
use crate::kernels::runtime::cpu::math::{exponentiate, tanh};
use crate::kernels::runtime::cpu::rows::writing_f32;
use crate::kernels::runtime::cpu::simd::sum;
use crate::kernels::runtime::cpu::table::{reading, required, writing};
use candle_core::{CpuStorage, Result, Storage, Tensor};
use std::ops::Range;

/// What a mask adds to the scores, with the strides of the batch, head, query and key.
#[derive(Clone, Copy)]
struct Bias<'a> {
    values: &'a [f32],
    strides: &'a [usize],
}

/// One query's scores in a block of attention.
struct Row<'a> {
    scores: Scores<'a>,
    matrix: usize,
    query: usize,
    /// The columns of the block that the query may see. All others are hidden.
    seen: Range<usize>,
}

impl<'a> Row<'a> {
    /// The row `within` one of the block's matrices.
    fn new(scores: Scores<'a>, matrix: usize, within: usize, width: usize) -> Self {
        let matrix = scores.first_matrix + matrix * scores.group + within % scores.group;
        let query = scores.first_query + within / scores.group;
        let span = scores.spans.keys_of(matrix / scores.scoring.heads, query);
        let start = span.start.saturating_sub(scores.first_key).min(width);
        let end = span.end.saturating_sub(scores.first_key).min(width);
        Self {
            scores,
            matrix,
            query,
            seen: start.min(end)..end,
        }
    }

    fn first_key(&self) -> usize {
        self.scores.first_key + self.seen.start
    }

    /// Scales, caps and masks the products in the seen columns. With a cap, `slopes` gets the cap's
    /// derivative.
    #[inline(always)]
    fn score(&self, values: &mut [f32], slopes: &mut [f32], bias: Option<Bias>) {
        let Scores { scoring, spans, .. } = self.scores;
        let batch = self.matrix / scoring.heads;
        let head = self.matrix % scoring.heads;
        for score in values.iter_mut() {
            *score *= scoring.scale;
        }
        if let Some(cap) = scoring.cap {
            for (score, slope) in values.iter_mut().zip(slopes) {
                let tanh = tanh(*score / cap);
                *score = cap * tanh;
                *slope = 1.0 - tanh * tanh;
            }
        }
        if let Some(bias) = bias {
            let strides = bias.strides;
            let start = batch * strides[0] + head * strides[1] + self.query * strides[2];
            for (score, key) in values.iter_mut().zip(self.first_key()..) {
                *score += bias.values[start + key * strides[3]];
            }
        }
        if let Some(usable) = spans.usable(batch) {
            for (score, &usable) in values.iter_mut().zip(&usable[self.first_key()..]) {
                *score = if usable == 0 {
                    f32::NEG_INFINITY
                } else {
                    *score
                };
            }
        }
    }

    #[inline(always)]
    fn apply_dropout(&self, values: &mut [f32]) {
        let scoring = self.scores.scoring;
        if let Some(dropout) = &scoring.dropout {
            let lengths = [scoring.visibility.queries, scoring.visibility.keys];
            dropout.apply_to_weights(lengths, [self.matrix, self.query, self.first_key()], values);
        }
    }
}

pub fn softmax(call: &Softmax) -> Result<()> {
    let (matrices, matrix_rows, width) = call.x.dims3()?;
    let bias_tensor = call.scores.and_then(|scores| scores.bias);
    let locked_bias = bias_tensor.map(Tensor::storage_and_layout);
    let mut bias = None;
    if let Some((storage, layout)) = &locked_bias {
        let Storage::Cpu(CpuStorage::F32(data)) = &**storage else {
            candle_core::bail!("a softmax's bias must be f32 on the CPU");
        };
        bias = Some(Bias {
            values: &data[layout.start_offset()..],
            strides: layout.stride(),
        });
    }
    let dbias = call.scores.and_then(|scores| scores.dbias);
    let sinks = call.scores.and_then(|scores| scores.scoring.sinks.as_ref());
    let sink_scores = sinks.map(|sinks| sinks.scores.to_vec1()).transpose()?;
    let mut shares = Vec::new();
    reading([Some(call.x), call.dy], |[x, dy]| {
        let inputs = Inputs {
            x: required(x)?,
            dy,
            bias,
            scores: call.scores,
            sink_scores,
            matrix_rows,
            width,
        };
        writing([call.y, call.dx, dbias], |outputs| {
            shares = for_each_band(
                (matrices * matrix_rows, width),
                outputs,
                #[inline(always)]
                |band, outputs| inputs.run_band(band, outputs),
            );
            Ok(())
        })
    })?;
    match sinks {
        Some(sinks) if call.dy.is_none() => writing_f32(&sinks.shares, |all_shares| {
            for share in shares.iter().flatten() {
                all_shares[share.index] = share.value;
            }
        }),
        _ => Ok(()),
    }
}

/// The sink's share of one softmax, and that softmax's index among all of attention's.
struct Share {
    index: usize,
    value: f32,
}

/// A call's inputs, with their storages locked.
struct Inputs<'a> {
    x: Floats<'a>,
    dy: Option<Floats<'a>>,
    bias: Option<Bias<'a>>,
    scores: Option<Scores<'a>>,
    sink_scores: Option<Vec<f32>>,
    matrix_rows: usize,
    width: usize,
}

impl Inputs<'_> {
    /// Computes some rows. The outputs are those rows of `y`, `dx` and `dbias`. It returns the
    /// shares of any sinks.
    #[inline(always)]
    fn run_band(&self, band: Range<usize>, outputs: [Option<FloatsMut>; 3]) -> Vec<Share> {
        let [mut y, mut dx, mut dbias] = outputs;
        let width = self.width;
        let scale = self.scores.map_or(1.0, |scores| scores.scoring.scale);
        let mut weights = vec![0.0; width];
        let mut grads = vec![0.0; width];
        // Without a cap, the slopes stay 1.
        let mut slopes = vec![1.0; width];
        let mut shares = Vec::new();
        for (index, number) in band.enumerate() {
            let matrix = number / self.matrix_rows;
            let within = number % self.matrix_rows;
            let row = self
                .scores
                .map(|scores| Row::new(scores, matrix, within, width));
            let seen = row.as_ref().map_or(0..width, |row| row.seen.clone());
            let elements = number * width + seen.start..number * width + seen.end;

            let probabilities = zero_around(&mut weights, &seen);
            self.x.read_into(elements.clone(), probabilities);
            if let Some(row) = &row {
                row.score(probabilities, &mut slopes[seen.clone()], self.bias);
            }
            if let Some(row) = &row
                && let Some(sink_scores) = &self.sink_scores
            {
                let scoring = row.scores.scoring;
                shares.push(Share {
                    index: row.matrix * scoring.visibility.queries + row.query,
                    value: normalize(probabilities, sink_scores[row.matrix % scoring.heads]),
                });
            } else {
                normalize(probabilities, f32::NEG_INFINITY);
            }

            if let (Some(dy), Some(dx)) = (self.dy, &mut dx) {
                let seen_grads = zero_around(&mut grads, &seen);
                dy.read_into(elements, seen_grads);
                if let Some(row) = &row {
                    row.apply_dropout(seen_grads);
                }
                // The gradient of the scores, and so of the bias, is p · (dp − Σ p · dp).
                let mean = sum([probabilities, seen_grads], |[p, grad]| p * grad);
                for (grad, p) in seen_grads.iter_mut().zip(&*probabilities) {
                    *grad = p * (*grad - mean);
                }
                if let Some(dbias) = &mut dbias {
                    dbias.write(index * width, &grads);
                }
                for (grad, slope) in grads[seen.clone()].iter_mut().zip(&slopes[seen]) {
                    *grad *= slope * scale;
                }
                dx.write(index * width, &grads);
            }
            if let Some(y) = &mut y {
                if let Some(row) = &row {
                    row.apply_dropout(probabilities);
                }
                y.write(index * width, &weights);
            }
        }
        shares
    }
}

/// Zeroes the values outside `part`, and returns those within it.
#[inline(always)]
fn zero_around<'a>(values: &'a mut [f32], part: &Range<usize>) -> &'a mut [f32] {
    values[..part.start].fill(0.0);
    values[part.end..].fill(0.0);
    &mut values[part.clone()]
}

/// Turns scores into probabilities, or into zeros if all are hidden. Returns the share of one more
/// score, the `sink`.
#[inline(always)]
fn normalize(scores: &mut [f32], sink: f32) -> f32 {
    let (largest, total) = exponentiate(scores);
    if total == 0.0 {
        return 0.0;
    }
    let sink_weight = (sink - largest).exp();
    let inverse = 1.0 / (total + sink_weight);
    for weight in scores {
        *weight *= inverse;
    }
    // In this form the share is 1 for a weight that has overflowed.
    1.0 / (1.0 + total / sink_weight)
}
