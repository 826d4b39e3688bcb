use super::floats::{TILE, tiles};
use super::simd;
use super::table::{for_each_chunk, for_each_row, required};
use crate::kernels::{Row, Workspace};
use candle_core::{Device, Result, Tensor};

pub fn sum_squares(_: &mut Workspace, rows: &[Row<1>]) -> Result<Tensor> {
    let mut sums = for_each_row(rows, |row, len| {
        let partials = for_each_chunk(
            len,
            rows[row],
            [],
            #[inline(always)]
            |chunk| {
                let x = required(chunk.inputs[0])?;
                let (mut buffer, mut sum) = ([0.0; TILE], 0.0);
                for tile in tiles(chunk.len) {
                    sum += simd::sum_squares(x.read(tile, &mut buffer));
                }
                Ok(sum)
            },
        )?;
        Ok(partials.iter().sum::<f64>())
    })?;
    sums.push(sums.iter().fold(0.0, |total, sum| total + sum));
    Tensor::new(sums, &Device::Cpu)
}
