//! Running sums along one axis, taken in f32 or wider and rounded once.

pub mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;

use crate::kernels::dense;
use crate::kernels::runtime::device::empty;
use candle_core::{Result, Tensor};

/// The running sums along `axis`, from its end if `is_reversed`.
pub fn running_sums(tensor: &Tensor, axis: usize, is_reversed: bool) -> Result<Tensor> {
    let target = empty(tensor.shape(), tensor.dtype(), tensor.device())?;
    if target.elem_count() == 0 {
        return Ok(target);
    }
    let dims = tensor.dims();
    let inner: usize = dims[axis + 1..].iter().product();
    let source = dense(tensor)?.reshape(((), dims[axis], inner))?;
    on_device!(target.device(), running_sums(&source, is_reversed, &target))?;
    Ok(target)
}
