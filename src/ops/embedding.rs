//! A table lookup whose gradient is summed in f32.

use super::matmul::{only, to_dtype};
use crate::autograd::attach;
use crate::check::Pair;
use crate::kernels::{self, Output, dense};
use candle_core::{DType, Result, Tensor, bail};

/// The rows of `table` that `ids` name. candle's own backward sums in the table's dtype, where a
/// bf16 gradient stops growing after 256 uses of one id.
pub fn embedding(table: &Tensor, ids: &Tensor) -> Result<Tensor> {
    kernels::check_supported(table, "embedding: the table")?;
    Pair { op: "embedding", given: ("the index tensor", ids), like: ("the table", table) }.same_device()?;
    let (entries, width) = table.dims2()?;
    if !ids.dtype().is_int() {
        bail!("embedding: the indices are {}; convert them to u32", ids.dtype().as_str());
    }
    let (dtype, count, out_shape) = (table.dtype(), ids.elem_count(), [ids.dims(), &[width]].concat());
    let ids = ids.detach().flatten_all()?.contiguous()?;
    let empty = count * width == 0;
    let rows = if empty {
        Tensor::zeros(out_shape, dtype, table.device())?
    } else {
        dense(table)?.index_select(&ids, 0)?.reshape(out_shape)?
    };
    let [rows] = attach(&[Some(table)], [Output::take(rows)?], |_| {
        move |grads: &[Option<Tensor>], _: &[bool]| {
            let mut sums = Tensor::zeros((entries, width), DType::F32, ids.device())?;
            if !empty {
                let dy = to_dtype(dense(only(grads)?)?, DType::F32)?;
                sums = sums.index_add(&ids, &dy.reshape((count, width))?, 0)?;
            }
            Ok(vec![Some(to_dtype(sums, dtype)?)])
        }
    })?;
    Ok(rows)
}
