//! Writes or adds single elements along one axis, in the order of their indexes. On a GPU, candle's
//! kernels do it. They pass over the mark that the check leaves for an index out of range.

use crate::kernels::dense;
use crate::kernels::elementwise::axpby::cast;
use crate::kernels::matmul::product::narrowed;
use crate::kernels::runtime::cpu::bands::for_each_band;
use crate::kernels::runtime::cpu::table::{reading, required, writing};
use crate::kernels::runtime::device::{copy_of, empty};
use candle_core::{DType, Result, Tensor};

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    /// Where an index repeats, the last value stays.
    Write,
    /// The sums are taken in f32, and rounded once.
    Add,
}

/// A copy of `base` with the elements of `source` put in. The u32 `indexes` have been checked. They
/// have the shape of `source`, which is that of `base` in all axes but `axis`.
pub fn scatter(
    mode: Mode,
    base: &Tensor,
    indexes: &Tensor,
    source: &Tensor,
    axis: usize,
) -> Result<Tensor> {
    let base = dense(base)?;
    let source = dense(source)?;
    if indexes.elem_count() == 0 {
        return copy_of(&base, base.device());
    }
    if base.device().is_cpu() {
        return on_cpu(mode, &base, indexes, &source, axis);
    }
    if mode == Mode::Write {
        return base.scatter(indexes, &source, axis);
    }
    let total = cast(&base, DType::F32)?;
    total.scatter_add_set(indexes, &narrowed(source, DType::F32)?, axis)?;
    narrowed(total, base.dtype())
}

/// Takes the tensors as matrices, whose rows go along `axis`. An element keeps its column.
fn on_cpu(
    mode: Mode,
    base: &Tensor,
    indexes: &Tensor,
    source: &Tensor,
    axis: usize,
) -> Result<Tensor> {
    let target = empty(base.shape(), base.dtype(), base.device())?;
    let width: usize = base.dims()[axis + 1..].iter().product();
    let base_len = base.dims()[axis] * width;
    let source_len = source.dims()[axis] * width;
    let indexes = indexes.flatten_all()?.to_vec1::<u32>()?;
    reading([Some(base), Some(source)], |[base, source]| {
        let base = required(base)?;
        let source = required(source)?;
        let fill_matrix = |matrix: usize, values: &mut [f32]| {
            base.read_into(matrix * base_len..(matrix + 1) * base_len, values);
            let mut column = 0;
            for (at, &row) in indexes
                .iter()
                .enumerate()
                .skip(matrix * source_len)
                .take(source_len)
            {
                let value = &mut values[row as usize * width + column];
                *value = match mode {
                    Mode::Write => source.at(at),
                    Mode::Add => *value + source.at(at),
                };
                column = if column + 1 == width { 0 } else { column + 1 };
            }
        };
        writing([Some(&target)], |[target]| {
            let bands = for_each_band(
                (indexes.len() / source_len, base_len),
                [target],
                #[inline(always)]
                |band, [target]| {
                    let mut target = required(target)?;
                    let mut buffer = vec![0.0; base_len];
                    for (place, matrix) in band.enumerate() {
                        let range = place * base_len..(place + 1) * base_len;
                        target.fill(range, &mut buffer, |values| fill_matrix(matrix, values));
                    }
                    Ok(())
                },
            );
            bands.into_iter().collect()
        })
    })?;
    Ok(target)
}
