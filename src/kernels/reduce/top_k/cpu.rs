//! The largest values of each row on the CPU, by a heap of the best so far.

use crate::kernels::runtime::cpu::bands::for_each_band;
use crate::kernels::runtime::cpu::table::{reading, required};
use candle_core::{Device, Result, Tensor};
use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// A key that orders the elements of a row. Its upper half orders the values, with the two zeros
/// alike and NaN highest. Its lower half is the column, inverted so that the first one wins a tie.
#[inline(always)]
fn key_of(value: f32, column: usize) -> u64 {
    let bits = (value + 0.0).to_bits();
    let ordered = if bits >> 31 == 1 {
        !bits
    } else {
        bits | 1 << 31
    };
    let rank = if value.is_nan() { u32::MAX } else { ordered };
    u64::from(rank) << 32 | u64::from(!(column as u32))
}

pub fn top_indexes(rows: &Tensor, k: usize) -> Result<Tensor> {
    let (count, width) = rows.dims2()?;
    let bands = reading([Some(rows)], |[rows]| {
        let rows = required(rows)?;
        Ok(for_each_band(
            (count, width),
            [],
            #[inline(always)]
            |band, []| {
                let mut buffer = vec![0.0; width];
                let mut columns = Vec::with_capacity(band.len() * k);
                for row in band {
                    let values = rows.read(row * width..(row + 1) * width, &mut buffer);
                    columns.extend(top_of_row(values, k));
                }
                columns
            },
        ))
    })?;
    Tensor::from_vec(bands.concat(), (count, k), &Device::Cpu)
}

#[inline(always)]
fn top_of_row(values: &[f32], k: usize) -> impl Iterator<Item = u32> {
    let mut keys = values
        .iter()
        .enumerate()
        .map(|(column, &value)| key_of(value, column));
    let mut best: BinaryHeap<_> = keys.by_ref().take(k).map(Reverse).collect();
    let mut lowest = best.peek().map_or(0, |key| key.0);
    for key in keys {
        if key > lowest {
            if let Some(mut place) = best.peek_mut() {
                *place = Reverse(key);
            }
            lowest = best.peek().map_or(0, |key| key.0);
        }
    }
    best.into_sorted_vec()
        .into_iter()
        .map(|key| !(key.0 as u32))
}
