//! Running sums on the CPU, in f64.

use crate::kernels::runtime::cpu::bands::for_each_band;
use crate::kernels::runtime::cpu::floats::{Floats, FloatsMut, TILE};
use crate::kernels::runtime::cpu::table::{reading, required, writing};
use candle_core::{Result, Tensor};

/// `source` is `[outer, length, inner]`, and is summed along its middle axis.
pub fn running_sums(source: &Tensor, is_reversed: bool, target: &Tensor) -> Result<()> {
    let (outer, length, inner) = source.dims3()?;
    let matrix_len = length * inner;
    reading([Some(source)], |[source]| {
        let source = required(source)?;
        writing([Some(target)], |[target]| {
            let bands = for_each_band(
                (outer, matrix_len),
                [target],
                #[inline(always)]
                |band, [target]| {
                    for (matrix, target) in band.zip(required(target)?.split(matrix_len)) {
                        let source = source.slice(matrix * matrix_len..(matrix + 1) * matrix_len);
                        scan_matrix(source, [length, inner], is_reversed, target);
                    }
                    Ok(())
                },
            );
            bands.into_iter().collect()
        })
    })
}

/// Sums down the rows of a matrix, a tile of whole rows at a time.
#[inline(always)]
fn scan_matrix(
    source: Floats,
    [rows, width]: [usize; 2],
    is_reversed: bool,
    mut target: FloatsMut,
) {
    let tile_rows = (TILE / width).clamp(1, rows);
    let tiles = rows.div_ceil(tile_rows);
    let mut sums = vec![0f64; width];
    let mut buffer = vec![0f32; tile_rows * width];
    let in_order = |index: usize, count: usize| {
        if is_reversed {
            count - 1 - index
        } else {
            index
        }
    };
    for step in 0..tiles {
        let first_row = in_order(step, tiles) * tile_rows;
        let own_rows = tile_rows.min(rows - first_row);
        let values = &mut buffer[..own_rows * width];
        source.read_into(first_row * width..(first_row + own_rows) * width, values);
        // A single sum stays in a register, which is several times as fast.
        if let [total] = sums.as_mut_slice() {
            let mut sum = *total;
            for row in 0..own_rows {
                add_to(&mut sum, &mut values[in_order(row, own_rows)]);
            }
            *total = sum;
        } else {
            for row in 0..own_rows {
                let row_values = &mut values[in_order(row, own_rows) * width..];
                for (sum, value) in sums.iter_mut().zip(row_values) {
                    add_to(sum, value);
                }
            }
        }
        target.write(first_row * width, values);
    }
}

/// Adds the value to the sum, and puts the sum in its place.
#[inline(always)]
fn add_to(sum: &mut f64, value: &mut f32) {
    *sum += f64::from(*value);
    *value = *sum as f32;
}
