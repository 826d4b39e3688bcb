//! Copies that change how a tensor lies in memory, and formulas that take operands in any layout.
//! [`dense`] picks the fastest copy for a view.

pub mod broadcast;
pub mod channels;
pub mod copies;
pub mod join;
#[cfg(feature = "cuda")]
pub mod strided;

use crate::kernels::runtime::storage::check_present;
use crate::kernels::{check_copyable, check_dtype};
use broadcast::Expression;
use candle_core::{Result, Tensor, bail};

/// The tensor's values, outside any graph, laid out as kernels need: contiguous, and on a GPU
/// aligned to 16 bytes. It copies them only if they are not laid out so already.
pub fn dense(tensor: &Tensor) -> Result<Tensor> {
    check_present(tensor, &tensor.storage_and_layout().0)?;
    let layout = tensor.layout();
    let on_gpu = !tensor.device().is_cpu();
    let start_bytes = layout.start_offset() * tensor.dtype().size_in_bytes();
    if layout.is_contiguous() && (start_bytes.is_multiple_of(16) || !on_gpu) {
        return Ok(tensor.detach());
    }
    if channels::are_last(tensor) {
        return channels::to_first(tensor);
    }
    check_copyable(tensor, "a view")?;
    #[cfg(feature = "cuda")]
    if let Some(copy) = strided::copy_rows(tensor)? {
        return Ok(copy);
    }
    if on_gpu && !layout.is_contiguous() {
        check_fits_32_bits(tensor)?;
        if check_dtype(tensor.dtype(), "").is_ok() {
            return Expression::of(tensor)?.contiguous(tensor.dtype());
        }
    }
    tensor.detach().force_contiguous()
}

/// candle's strided copy on a GPU counts in 32 bits, and would silently wrap around.
fn check_fits_32_bits(tensor: &Tensor) -> Result<()> {
    let mut last_offset = 0;
    for (dim, stride) in tensor.dims().iter().zip(tensor.stride()) {
        last_offset += dim.saturating_sub(1) * stride;
    }
    if last_offset.max(tensor.elem_count()) > u32::MAX as usize - 1024 {
        bail!(
            "a non-contiguous GPU tensor of shape {:?} spans 2^32 elements or more; \
             pass it in smaller parts, or contiguous",
            tensor.dims()
        );
    }
    Ok(())
}
