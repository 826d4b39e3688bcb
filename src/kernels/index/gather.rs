//! Gathers single elements along one axis. On a GPU, candle's kernel does it.

use crate::kernels::dense;
use crate::kernels::runtime::cpu::bands::for_each_band;
use crate::kernels::runtime::cpu::floats::Floats;
use crate::kernels::runtime::cpu::table::{reading, required, writing};
use crate::kernels::runtime::device::empty;
use candle_core::{Result, Tensor};

/// The u32 `indexes` have been checked, and have the sizes of `source` in all axes but `axis`.
pub fn gather(source: &Tensor, indexes: &Tensor, axis: usize) -> Result<Tensor> {
    let source = dense(source)?;
    if !source.device().is_cpu() && indexes.elem_count() != 0 {
        return source.gather(indexes, axis);
    }
    let target = empty(indexes.shape(), source.dtype(), source.device())?;
    if target.elem_count() == 0 {
        return Ok(target);
    }
    let inner: usize = source.dims()[axis + 1..].iter().product();
    let source_len = source.dims()[axis] * inner;
    let target_len = indexes.dims()[axis] * inner;
    let indexes = indexes.flatten_all()?.to_vec1::<u32>()?;
    reading([Some(&source)], |[source]| {
        let source = required(source)?;
        writing([Some(&target)], |[target]| {
            let sides = (indexes.len() / target_len, target_len);
            let bands = for_each_band(sides, [target], |band, [target]| {
                let mut target = required(target)?;
                let mut values = vec![0.0; target_len];
                for (place, outer) in band.enumerate() {
                    let source = source.slice(outer * source_len..(outer + 1) * source_len);
                    gather_matrix(source, &indexes[outer * target_len..], inner, &mut values);
                    target.write(place * target_len, &values);
                }
                Ok(())
            });
            bands.into_iter().collect()
        })
    })?;
    Ok(target)
}

/// Each value comes from its own column of a matrix of this `width`, and from the row of its index.
fn gather_matrix(source: Floats, indexes: &[u32], width: usize, values: &mut [f32]) {
    let mut column = 0;
    for (value, &row) in values.iter_mut().zip(indexes) {
        *value = source.at(row as usize * width + column);
        column = if column + 1 == width { 0 } else { column + 1 };
    }
}
