//! An embedding's lookup and its gradient. The `ids` have been checked, and none is ignored.

pub mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;

use crate::kernels::elementwise::axpby::cast;
use crate::kernels::runtime::device::empty;
use candle_core::{DType, Result, Shape, Tensor};

/// The most ids that one launch adds up. `cuda/index/embedding.cu` has the same constant.
const SEGMENT: usize = 16384;

/// The rows of `table` that `ids` name, as a tensor of `shape`.
pub fn gather(table: &Tensor, ids: &Tensor, shape: Shape) -> Result<Tensor> {
    let rows = empty(shape, table.dtype(), table.device())?;
    if rows.elem_count() != 0 {
        on_device!(table.device(), gather(table, ids, &rows))?;
    }
    Ok(rows)
}

/// Adds each row of `dy` to the row of `total` that its id names. `total` is f32, or has the dtype
/// of `dy`.
pub fn scatter_add(total: &Tensor, ids: &Tensor, dy: &Tensor) -> Result<()> {
    let count = ids.elem_count();
    let width = total.dims2()?.1;
    let dy = dy.reshape((count, width))?;
    if width == 0 {
        return Ok(());
    }
    on_device!(total.device(), scatter_add(total, ids, &dy))
}

/// The gradient of a table of `shape`, summed in f32 and rounded once.
pub fn table_grad(shape: &Shape, ids: &Tensor, dy: &Tensor) -> Result<Tensor> {
    // Each segment rounds its sums to the total's dtype, so several segments need a total in f32.
    let dtype = if ids.elem_count() <= SEGMENT {
        dy.dtype()
    } else {
        DType::F32
    };
    let total = Tensor::zeros(shape, dtype, dy.device())?;
    scatter_add(&total, ids, dy)?;
    if dtype == dy.dtype() {
        Ok(total)
    } else {
        cast(&total, dy.dtype())
    }
}
