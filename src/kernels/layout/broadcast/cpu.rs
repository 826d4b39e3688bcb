//! Broadcasting formulas on the CPU. A task takes some of the results, and goes through their terms
//! a tile of the run at a time.

use super::walk::Axis;
use super::{Job, MAX_OPERANDS, Reducer};
use crate::kernels::runtime::cpu::floats::{Floats, FloatsMut, TILE};
use crate::kernels::runtime::cpu::simd::{larger, largest, sum, vectorized};
use crate::kernels::runtime::cpu::table::{required, spread, with_storages, writing};
use candle_core::{Result, Tensor};
use std::ops::Range;

/// The terms in one task. Neither this nor the number of slices depends on the thread count, so the
/// bits do not either.
const TASK_TERMS: usize = 1 << 16;
const ENOUGH_TASKS: usize = 64;

type Offsets = [usize; MAX_OPERANDS];

/// The fewest results that a task takes. Those along the run share their cache lines.
fn results_together(job: &Job) -> usize {
    let run = job.walk.run();
    if run.is_reduced() {
        1
    } else {
        run.size.min(TILE)
    }
}

pub(super) fn slices(job: &Job) -> Result<usize> {
    let (results, terms) = job.walk.results_and_terms();
    let together = results_together(job);
    let wanted = ENOUGH_TASKS / results.div_ceil(together);
    Ok(wanted.min(terms * together / TASK_TERMS).max(1))
}

pub(super) fn run(job: &Job, slices: usize, target: &Tensor) -> Result<()> {
    let operands = &job.expression.operands;
    let (kept, reduced) = job.walk.kept_and_reduced();
    let (results, terms) = job.walk.results_and_terms();
    let together = results_together(job);
    let task_results = (TASK_TERMS * slices / terms)
        .max(1)
        .next_multiple_of(together);
    let tensors: [_; MAX_OPERANDS] = std::array::from_fn(|index| operands.get(index));
    with_storages(tensors, |storages| {
        let mut sources = Vec::new();
        for (operand, storage) in operands.iter().zip(storages) {
            sources.push(Floats::new(required(storage)?, span_of(operand))?);
        }
        writing([Some(target)], |[target]| {
            let tasks = required(target)?.split(task_results);
            spread(tasks, results * terms, |index, target| {
                let first = index * task_results;
                let mut task = Task {
                    job,
                    sources: &sources,
                    kept: &kept,
                    reduced: &reduced,
                    buffers: [[0.0; TILE]; MAX_OPERANDS],
                };
                let indexes = first..(first + task_results).min(slices * results);
                vectorized(
                    #[inline(always)]
                    || task.fill(indexes, [slices, results, terms], target),
                );
            });
            Ok(())
        })
    })
}

/// The range of its storage that a view reaches.
fn span_of(view: &Tensor) -> Range<usize> {
    let start = view.layout().start_offset();
    let sides = view.dims().iter().zip(view.stride());
    let last: usize = sides.map(|(size, stride)| (size - 1) * stride).sum();
    start..start + last + 1
}

/// Moves `offsets` on by `index`, which counts through the axes with the first one fastest.
#[inline(always)]
fn moved(mut offsets: Offsets, axes: &[Axis], mut index: usize) -> Offsets {
    for (place, axis) in axes.iter().enumerate() {
        let mut along = index;
        if place + 1 < axes.len() {
            along = index % axis.size;
            index /= axis.size;
        }
        for (offset, stride) in offsets.iter_mut().zip(axis.strides) {
            *offset += along * stride;
        }
    }
    offsets
}

struct Task<'a> {
    job: &'a Job<'a>,
    sources: &'a [Floats<'a>],
    kept: &'a [Axis],
    reduced: &'a [Axis],
    buffers: [[f32; TILE]; MAX_OPERANDS],
}

impl Task<'_> {
    /// Writes the results at `indexes`, which count through all results of each slice in turn.
    #[inline(always)]
    fn fill(&mut self, indexes: Range<usize>, sizes: [usize; 3], mut target: FloatsMut) {
        let [slices, results, terms] = sizes;
        let run = self.job.walk.run();
        let is_map = terms == 1 && self.job.factor == 1.0;
        let mut values = [0.0; TILE];
        let mut totals = [0.0; TILE];
        let mut index = indexes.start;
        while index < indexes.end {
            let slice = index / results;
            let result = index % results;
            let start = moved([0; MAX_OPERANDS], self.kept, result);
            let mut len = 1;
            if !run.is_reduced() {
                len = TILE
                    .min(run.size - result % run.size)
                    .min(indexes.end - index);
            }
            let at = index - indexes.start;
            index += len;
            if is_map {
                target.fill(
                    at..at + len,
                    &mut values,
                    #[inline(always)]
                    |values| self.evaluate(start, values),
                );
                continue;
            }
            let own_terms = slice * terms / slices..(slice + 1) * terms / slices;
            self.reduce(start, own_terms, &mut values, &mut totals[..len]);
            for (value, total) in values.iter_mut().zip(&totals[..len]) {
                *value = (total * f64::from(self.job.factor)) as f32;
            }
            target.write(at, &values[..len]);
        }
    }

    /// Reduces `terms` into one total if the run is reduced, and else into a tile of totals.
    #[inline(always)]
    fn reduce(
        &mut self,
        start: Offsets,
        terms: Range<usize>,
        values: &mut [f32],
        totals: &mut [f64],
    ) {
        let run = self.job.walk.run();
        let is_sum = self.job.reducer == Reducer::Sum;
        totals.fill(if is_sum { 0.0 } else { f64::NEG_INFINITY });
        let mut term = terms.start;
        while term < terms.end {
            let mut len = totals.len();
            if run.is_reduced() {
                len = TILE.min(run.size - term % run.size).min(terms.end - term);
            }
            self.evaluate(moved(start, self.reduced, term), &mut values[..len]);
            if run.is_reduced() {
                values[0] = if is_sum {
                    sum([&values[..len]], |[value]| value)
                } else {
                    largest(&values[..len])
                };
                term += len;
            } else {
                term += 1;
            }
            for (total, &value) in totals.iter_mut().zip(&*values) {
                let value = f64::from(value);
                *total = if is_sum {
                    *total + value
                } else {
                    larger(*total, value)
                };
            }
        }
    }

    /// Fills `out` with the formula's values along the run, from `offsets` on.
    #[inline(always)]
    fn evaluate(&mut self, offsets: Offsets, out: &mut [f32]) {
        let len = out.len();
        let strides = self.job.walk.run().strides;
        let mut tiles: [&[f32]; MAX_OPERANDS] = [&[]; MAX_OPERANDS];
        for (index, (source, buffer)) in self.sources.iter().zip(&mut self.buffers).enumerate() {
            tiles[index] = source.read_strided(offsets[index], strides[index], &mut buffer[..len]);
        }
        let expression = self.job.expression;
        expression.formula.evaluate(expression.numbers, tiles, out);
    }
}
