//! Runs an element-wise update rule on the CPU, for each format in which the state may be kept.

use super::cpu_state::Param;
use super::remainder;
use super::step::{COLUMNS, Coefficients, column};
use crate::kernels::Row;
use crate::kernels::elementwise::random::Stream;
use crate::kernels::runtime::cpu::floats::{Floats, FloatsMut};
use crate::kernels::runtime::cpu::table::{Chunk, for_each_chunk, for_each_row, required};
use candle_core::Result;
use half::bf16;
use std::ops::Range;

/// The elements that are updated at a time. It is small so that all the arrays stream from memory
/// together.
const TILE: usize = 64;

/// Updates one element: `rule(coefficients, unscaled gradient, parameter, its M moments)`. Mark the
/// closure `#[inline(always)]`, so that it is vectorised.
pub trait Rule<const M: usize>: Fn(&Coefficients, f32, &mut f32, &mut [f32; M]) + Sync {}
impl<const M: usize, F: Fn(&Coefficients, f32, &mut f32, &mut [f32; M]) + Sync> Rule<M> for F {}

/// Applies `rule` to every element of each row that has a gradient.
pub fn update_elements<const M: usize>(
    rows: &[Row<COLUMNS>],
    coefficients: &[Coefficients],
    rule: impl Rule<M>,
) -> Result<()> {
    for_each_row(rows, |row, len| {
        let mut tensors = rows[row];
        // Columns beyond the rule's own moments are left alone.
        tensors[column::FIRST_MOMENT + M..].fill(None);
        let [grad, written @ ..] = tensors;
        for_each_chunk(
            len,
            [grad],
            written,
            #[inline(always)]
            |chunk| update_chunk(chunk, coefficients[row], &rule),
        )
    })?;
    Ok(())
}

/// The dtypes of the weight and the master say in which format the row keeps its state.
#[inline(always)]
fn update_chunk<const M: usize>(
    chunk: Chunk<1, 5>,
    c: Coefficients,
    rule: &impl Rule<M>,
) -> Result<()> {
    let update = ChunkUpdate {
        c,
        rule,
        grad: required(chunk.inputs[0])?,
        start: chunk.start,
        len: chunk.len,
    };
    let [weight, master, moments @ ..] = chunk.outputs;
    let moments: Vec<_> = moments.into_iter().flatten().collect();
    match (weight, master) {
        (Some(FloatsMut::Bf16(weights)), None) => update.without_master(weights, moments),
        (Some(FloatsMut::Bf16(weights)), Some(FloatsMut::Bf16(remainders))) => {
            update.with_remainders(weights, remainders, f32_slices(moments)?);
        }
        // With nothing to convert, one long loop is faster than tiles.
        (Some(FloatsMut::F32(weights)), None) if matches!(update.grad, Floats::F32(_)) => {
            update.apply(0..update.len, weights, f32_slices(moments)?);
        }
        (weight, master) => update.in_f32(Param::new(weight, master)?, f32_slices(moments)?),
    }
    Ok(())
}

#[inline(always)]
fn f32_slices<const M: usize>(moments: Vec<FloatsMut<'_>>) -> Result<[&mut [f32]; M]> {
    let slices = moments.into_iter().map(FloatsMut::into_f32);
    let slices: Vec<_> = slices.collect::<Result<_>>()?;
    required(slices.try_into().ok())
}

/// What the update of one chunk reads, whatever the format of its state.
struct ChunkUpdate<'a, R, const M: usize> {
    c: Coefficients,
    rule: &'a R,
    grad: Floats<'a>,
    /// The index of the chunk's first element within its row.
    start: usize,
    len: usize,
}

impl<R: Rule<M>, const M: usize> ChunkUpdate<'_, R, M> {
    #[inline(always)]
    fn tiles(&self) -> impl Iterator<Item = Range<usize>> {
        let len = self.len;
        (0..len)
            .step_by(TILE)
            .map(move |start| start..len.min(start + TILE))
    }

    /// Updates an f32 weight, or a half weight through its f32 master.
    #[inline(always)]
    fn in_f32(&self, mut param: Param, mut moments: [&mut [f32]; M]) {
        for tile in self.tiles() {
            param.adopt_outside_changes::<TILE>(tile.clone());
            let tile_moments = moments.each_mut().map(|moment| &mut moment[tile.clone()]);
            self.apply(tile.clone(), &mut param.exact[tile.clone()], tile_moments);
            param.round_to_weight(tile);
        }
    }

    /// Updates a bf16 weight that its remainders complete to f32.
    #[inline(always)]
    fn with_remainders(
        &self,
        weights: &mut [bf16],
        remainders: &mut [bf16],
        mut moments: [&mut [f32]; M],
    ) {
        let mut exact = [0.0; TILE];
        for tile in self.tiles() {
            let weights = &mut weights[tile.clone()];
            let remainders = &mut remainders[tile.clone()];
            for ((exact, &high), &low) in exact.iter_mut().zip(&*weights).zip(&*remainders) {
                *exact = remainder::join(high, low);
            }
            let tile_moments = moments.each_mut().map(|moment| &mut moment[tile.clone()]);
            self.apply(tile, &mut exact, tile_moments);
            for ((&exact, high), low) in exact.iter().zip(weights).zip(remainders) {
                (*high, *low) = remainder::split(exact);
            }
        }
    }

    /// Updates a bf16 weight and its bf16 moments, and rounds them all stochastically. Each takes
    /// 16 bits of the element's random word, the weight first.
    #[inline(always)]
    fn without_master(&self, weights: &mut [bf16], mut moments: Vec<FloatsMut>) {
        let random = Stream(self.c.random_key);
        let mut wide_weights = [0.0; TILE];
        let mut wide_moments = [[0.0; TILE]; M];
        for tile in self.tiles() {
            Floats::Bf16(weights).read_into(tile.clone(), &mut wide_weights);
            for (moment, wide) in moments.iter().zip(&mut wide_moments) {
                moment.as_floats().read_into(tile.clone(), wide);
            }
            let tile_moments = wide_moments.each_mut().map(|wide| wide.as_mut_slice());
            self.apply(tile.clone(), &mut wide_weights, tile_moments);

            let first = (self.start + tile.start) as u64;
            let words: [u64; TILE] = std::array::from_fn(|i| random.word(first + i as u64));
            round_stochastically(&mut weights[tile.clone()], &wide_weights, &words, 0);
            for (index, (moment, wide)) in moments.iter_mut().zip(&wide_moments).enumerate() {
                if let FloatsMut::Bf16(moment) = moment {
                    round_stochastically(&mut moment[tile.clone()], wide, &words, index + 1);
                }
            }
        }
    }

    /// Runs the rule on one tile, whose values are at the start of `params` and of each moment. If
    /// the gradient is f32, the tile may have any length.
    #[inline(always)]
    fn apply(&self, tile: Range<usize>, params: &mut [f32], moments: [&mut [f32]; M]) {
        let c = &self.c;
        // Slices of one known length spare the loop its bounds checks.
        let len = tile.len();
        let mut buffer = [0.0; TILE];
        let grad = &self.grad.read(tile, &mut buffer)[..len];
        let params = &mut params[..len];
        let moments = moments.map(|moment| &mut moment[..len]);
        for i in 0..len {
            let mut own_moments = std::array::from_fn(|k| moments[k][i]);
            (self.rule)(c, grad[i] * c.grad_factor, &mut params[i], &mut own_moments);
            for k in 0..M {
                moments[k][i] = own_moments[k];
            }
        }
    }
}

/// Rounds each value away from zero with a probability equal to the fraction that is cut off.
/// `quarter` picks 16 bits of each random word.
#[inline(always)]
fn round_stochastically(
    target: &mut [bf16],
    values: &[f32; TILE],
    words: &[u64; TILE],
    quarter: usize,
) {
    for ((narrow, &value), word) in target.iter_mut().zip(values).zip(words) {
        let random = (word >> (16 * quarter)) as u16;
        let bits = remainder::bits_to_round(value) + u32::from(random);
        *narrow = bf16::from_bits((bits >> 16) as u16);
    }
}
