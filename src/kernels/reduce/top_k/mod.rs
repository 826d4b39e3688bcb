//! Finds the largest values of each row. A NaN counts as larger than any number, and of equal values
//! the first is the larger.

pub mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;

use crate::kernels::dense;
use crate::kernels::runtime::device::empty;
use candle_core::{DType, Result, Tensor};

/// The u32 indexes of the `k` largest values along the last dimension, the largest first. That
/// dimension has from `k` to 2^30 elements.
pub fn top_indexes(tensor: &Tensor, k: usize) -> Result<Tensor> {
    let mut dims = tensor.dims().to_vec();
    let width = std::mem::replace(&mut dims[tensor.rank() - 1], k);
    if dims.contains(&0) {
        return empty(dims, DType::U32, tensor.device());
    }
    let rows = dense(tensor)?.reshape(((), width))?;
    on_device!(rows.device(), top_indexes(&rows, k))?.reshape(dims)
}
