//! The norms on the CPU. A task takes a block of rows, and makes all its passes over each row while
//! the row is in cache.

use super::{Backward, Forward, Grads, Normalized, STATS, rows_and_width, samples_of};
use crate::kernels::Output;
use crate::kernels::runtime::cpu::floats::{Floats, FloatsMut};
use crate::kernels::runtime::cpu::simd::{sum, vectorized};
use crate::kernels::runtime::cpu::table::{reading, required, split_all, spread};
use candle_core::Result;

/// Each block has partial sums of the weight's gradient, so the number of blocks must not depend on
/// the number of threads.
const MAX_BLOCKS: usize = 128;
const MIN_BLOCK_ROWS: usize = 8;

/// Weight gradients are summed in f32 over this many rows at a time, and in f64 beyond.
const F32_RUN: usize = 64;

/// A sample that has a weight of its own is one block.
fn rows_per_block(rows: usize, samples: usize) -> usize {
    if samples > 1 {
        return rows / samples;
    }
    rows.div_ceil(MAX_BLOCKS).max(MIN_BLOCK_ROWS)
}

/// The row of a weight or a bias that the block at `index` uses.
fn row_for_block(values: &[f32], width: usize, index: usize) -> &[f32] {
    &values[index * width % values.len()..][..width]
}

/// A weight or a bias in f32. If there is none, every element is `absent`.
fn to_f32_or(values: Option<Floats>, len: usize, absent: f32) -> Vec<f32> {
    let mut buffer = vec![absent; len];
    if let Some(values) = values {
        values.read_into(0..len, &mut buffer);
    }
    buffer
}

#[inline(always)]
fn row_stats(x: &[f32], centered: bool, eps: f32) -> [f32; STATS] {
    let inverse = 1.0 / x.len() as f32;
    let mut mean = 0.0;
    let mut mean_error = 0.0;
    if centered {
        mean = sum([x], |[x]| x) * inverse;
        mean_error = sum([x], |[x]| x - mean) * inverse;
    }
    let squares = sum([x], |[x]| (x - mean) * (x - mean));
    let variance = (squares * inverse - mean_error * mean_error).max(0.0);
    // Squares that overflow would give rstd 0 and a plausible but wrong row.
    let rstd = if squares.is_finite() {
        1.0 / (variance + eps).sqrt()
    } else {
        f32::NAN
    };
    [mean, rstd, -mean_error * rstd, 0.0]
}

pub fn forward(args: &Forward, out: &mut Normalized) -> Result<()> {
    let (rows, width) = rows_and_width(args.x);
    let samples = samples_of(args.weight);
    let block_rows = rows_per_block(rows, samples);
    let outputs = [
        Some(FloatsMut::of_output(&mut out.y)?),
        out.sum.as_mut().map(FloatsMut::of_output).transpose()?,
    ];
    let output_blocks = split_all(outputs, block_rows * width, rows.div_ceil(block_rows));
    let (stats, _) = FloatsMut::of_output(&mut out.stats)?
        .into_f32()?
        .as_chunks_mut::<STATS>();
    let mut blocks = Vec::new();
    for ([y, sum], stats) in output_blocks.into_iter().zip(stats.chunks_mut(block_rows)) {
        blocks.push(ForwardBlock {
            y: required(y)?,
            sum,
            stats,
        });
    }

    let tensors = [Some(args.x), args.residual, args.weight, args.bias];
    reading(tensors, |[x, residual, weight, bias]| {
        let inputs = ForwardInputs {
            x: required(x)?,
            residual,
            weight: to_f32_or(weight, samples * width, 1.0),
            bias: to_f32_or(bias, samples * width, 0.0),
            width,
            centered: args.centered,
            eps: args.eps,
        };
        spread(blocks, rows * width, |index, block| {
            vectorized(
                #[inline(always)]
                || inputs.run_block(index, index * block_rows, block),
            )
        });
        Ok(())
    })
}

struct ForwardInputs<'a> {
    x: Floats<'a>,
    residual: Option<Floats<'a>>,
    weight: Vec<f32>,
    bias: Vec<f32>,
    width: usize,
    centered: bool,
    eps: f32,
}

/// One task's rows of the outputs.
struct ForwardBlock<'a> {
    y: FloatsMut<'a>,
    sum: Option<FloatsMut<'a>>,
    stats: &'a mut [[f32; STATS]],
}

impl ForwardInputs<'_> {
    #[inline(always)]
    fn run_block(&self, index: usize, first_row: usize, mut block: ForwardBlock) {
        let width = self.width;
        let weight = row_for_block(&self.weight, width, index);
        let bias = row_for_block(&self.bias, width, index);
        let mut x_buffer = vec![0.0; width];
        let mut residual_buffer = vec![0.0; width];
        let mut out_buffer = vec![0.0; width];
        for (row, stats) in block.stats.iter_mut().enumerate() {
            let source = (first_row + row) * width..(first_row + row + 1) * width;
            let target = row * width..(row + 1) * width;
            let mut x = self.x.read(source.clone(), &mut x_buffer);
            if let (Some(residual), Some(sum)) = (self.residual, &mut block.sum) {
                let residual = residual.read(source, &mut residual_buffer);
                sum.fill(
                    target.clone(),
                    &mut out_buffer,
                    #[inline(always)]
                    |sum| {
                        for (sum, (x, residual)) in sum.iter_mut().zip(x.iter().zip(residual)) {
                            *sum = x + residual;
                        }
                    },
                );
                // The rounded sum is normalized, because backward will have only that.
                x = sum.as_floats().read(target.clone(), &mut residual_buffer);
            }
            *stats = row_stats(x, self.centered, self.eps);
            let [mean, rstd, shift, _] = *stats;
            let affine = weight.iter().zip(bias);
            block.y.fill(
                target,
                &mut out_buffer,
                #[inline(always)]
                |y| {
                    for ((y, x), (weight, bias)) in y.iter_mut().zip(x).zip(affine) {
                        *y = ((x - mean) * rstd + shift) * weight + bias;
                    }
                },
            );
        }
    }
}

pub fn backward(args: &Backward, grads: &mut Grads<Output>) -> Result<()> {
    let (rows, width) = rows_and_width(args.x);
    let samples = samples_of(args.weight);
    let block_rows = rows_per_block(rows, samples);
    let dx_blocks = FloatsMut::of_output(&mut grads.dx)?.split(block_rows * width);
    let tensors = [
        Some(args.x),
        Some(args.dy),
        args.dsum,
        args.weight,
        Some(args.stats),
    ];
    let partials = reading(tensors, |[x, dy, dsum, weight, stats]| {
        let inputs = BackwardInputs {
            x: required(x)?,
            dy: required(dy)?,
            dsum,
            weight: to_f32_or(weight, samples * width, 1.0),
            width,
            centered: args.centered,
        };
        // The statistics are f32, so reading them needs no buffer.
        let (stats, _) = required(stats)?
            .read(0..rows * STATS, &mut [])
            .as_chunks::<STATS>();
        Ok(spread(dx_blocks, rows * width, |index, dx| {
            let first_row = index * block_rows;
            let stats = &stats[first_row..rows.min(first_row + block_rows)];
            vectorized(
                #[inline(always)]
                || inputs.run_block(index, first_row, stats, dx),
            )
        }))
    })?;
    if let Some(dweight) = &mut grads.dweight {
        write_total(dweight, partials.iter().map(|block| &block.dweight))?;
    }
    if let Some(dbias) = &mut grads.dbias {
        write_total(dbias, partials.iter().map(|block| &block.dbias))?;
    }
    Ok(())
}

struct BackwardInputs<'a> {
    x: Floats<'a>,
    dy: Floats<'a>,
    dsum: Option<Floats<'a>>,
    weight: Vec<f32>,
    width: usize,
    centered: bool,
}

/// One block's share of the weight's and the bias's gradients.
struct Partials {
    dweight: Vec<f64>,
    dbias: Vec<f64>,
}

impl BackwardInputs<'_> {
    /// Writes a block's rows of `dx = rstd · (q − mean(q) − h · mean(q · h))`, where `h` is the
    /// normalized input and `q = dy · weight`. RMSNorm has no `mean(q)`.
    #[inline(always)]
    fn run_block(
        &self,
        index: usize,
        first_row: usize,
        stats: &[[f32; STATS]],
        mut dx: FloatsMut,
    ) -> Partials {
        let width = self.width;
        let weight = row_for_block(&self.weight, width, index);
        let inverse_width = 1.0 / width as f32;
        let mut partials = Partials {
            dweight: vec![0.0; width],
            dbias: vec![0.0; width],
        };
        let mut dweight = vec![0.0; width];
        let mut dbias = vec![0.0; width];
        let mut h = vec![0.0; width];
        let mut dy_buffer = vec![0.0; width];
        let mut in_buffer = vec![0.0; width];
        let mut out_buffer = vec![0.0; width];
        for (row, &[mean, rstd, shift, _]) in stats.iter().enumerate() {
            let source = (first_row + row) * width..(first_row + row + 1) * width;
            let x = self.x.read(source.clone(), &mut in_buffer);
            let dy = self.dy.read(source.clone(), &mut dy_buffer);
            let inputs = x.iter().zip(dy);
            let sums = dweight.iter_mut().zip(&mut dbias);
            for ((h, (x, dy)), (dweight, dbias)) in h.iter_mut().zip(inputs).zip(sums) {
                *h = (x - mean) * rstd + shift;
                *dweight += dy * *h;
                *dbias += dy;
            }
            if (row + 1).is_multiple_of(F32_RUN) {
                drain_into(&mut dweight, &mut partials.dweight);
                drain_into(&mut dbias, &mut partials.dbias);
            }

            let mut mean_q = 0.0;
            if self.centered {
                mean_q = sum([dy, weight], |[dy, w]| dy * w) * inverse_width;
            }
            let mean_qh = sum([dy, weight, &h], |[dy, w, h]| dy * w * h) * inverse_width;
            dx.fill(
                row * width..(row + 1) * width,
                &mut out_buffer,
                #[inline(always)]
                |dx| {
                    for ((dx, h), (dy, w)) in dx.iter_mut().zip(&h).zip(dy.iter().zip(weight)) {
                        *dx = rstd * (dy * w - mean_q - h * mean_qh);
                    }
                    if let Some(dsum) = self.dsum {
                        for (dx, dsum) in dx.iter_mut().zip(dsum.read(source, &mut in_buffer)) {
                            *dx += dsum;
                        }
                    }
                },
            );
        }
        drain_into(&mut dweight, &mut partials.dweight);
        drain_into(&mut dbias, &mut partials.dbias);
        partials
    }
}

/// Adds the running sums to their totals, and resets them to zero.
#[inline(always)]
fn drain_into(sums: &mut [f32], totals: &mut [f64]) {
    for (sum, total) in sums.iter_mut().zip(totals) {
        *total += f64::from(std::mem::take(sum));
    }
}

/// Adds up the blocks' partial sums in their order, and writes the total.
fn write_total<'a>(grad: &mut Output, partials: impl Iterator<Item = &'a Vec<f64>>) -> Result<()> {
    let mut totals = vec![0f64; grad.shape.elem_count()];
    for (index, partial) in partials.enumerate() {
        // With several samples, each block has a row of its own.
        let start = index * partial.len() % totals.len();
        for (total, part) in totals[start..].iter_mut().zip(partial) {
            *total += part;
        }
    }
    let totals = Vec::from_iter(totals.into_iter().map(|total| total as f32));
    FloatsMut::of_output(grad)?.write(0, &totals);
    Ok(())
}
