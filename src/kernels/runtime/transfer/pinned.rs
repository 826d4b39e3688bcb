//! Copies between the host and a GPU that do not make the host wait for the GPU's earlier work.
//!
//! candle copies from and to pageable memory, for which the driver first drains the stream.

use crate::kernels::runtime::bytes;
use crate::kernels::runtime::cuda::Gpu;
use crate::kernels::runtime::cuda::pinned::Pinned;
use candle_core::cuda::WrapErr;
use candle_core::{DType, Result, Tensor, bail};
use cudarc::driver::result;

/// Queues a copy of a contiguous CPU tensor into `target`, which has its dtype and its length.
pub fn upload(gpu: &Gpu, source: &Tensor, target: &Tensor) -> Result<()> {
    /// Pinned memory is never freed, so a large tensor goes through several buffers of this size.
    const MAX_BUFFER_BYTES: usize = 32 << 20;
    if source.dtype() != target.dtype() || source.elem_count() != target.elem_count() {
        bail!("{source:?} cannot be uploaded into {target:?}");
    }
    let elements = source.flatten_all()?;
    let element_bytes = source.dtype().size_in_bytes().max(1);
    let max_elements = MAX_BUFFER_BYTES / element_bytes;
    for start in (0..source.elem_count()).step_by(max_elements) {
        let count = max_elements.min(source.elem_count() - start);
        let len = count * element_bytes;
        let mut buffer = Pinned::take(gpu, len)?;
        let mut filled = 0;
        bytes::read(&elements.narrow(0, start, count)?, &mut |piece| {
            buffer.bytes(len)[filled..][..piece.len()].copy_from_slice(piece);
            filled += piece.len();
            Ok(())
        })?;
        let address = gpu.address(target)? + (start * element_bytes) as u64;
        let stream = gpu.stream.cu_stream();
        // SAFETY: the bytes lie within the target, and the buffer is kept until they are copied.
        unsafe { result::memcpy_htod_async(address, buffer.bytes(len), stream) }.w()?;
        buffer.keep_until(gpu.stream.record_event(None).w()?);
    }
    Ok(())
}

/// The values of an f64 tensor, on their way to the host.
pub struct Download {
    buffer: Pinned,
    len_bytes: usize,
}

impl Download {
    /// Queues the copy of a contiguous f64 tensor.
    pub fn start(gpu: &Gpu, tensor: &Tensor) -> Result<Self> {
        if tensor.dtype() != DType::F64 || !tensor.is_contiguous() {
            bail!("{tensor:?} cannot be read back, since it is not contiguous f64");
        }
        let len_bytes = tensor.elem_count() * size_of::<f64>();
        let mut buffer = Pinned::take(gpu, len_bytes)?;
        let address = gpu.address(tensor)?;
        let stream = gpu.stream.cu_stream();
        // SAFETY: the tensor has that many bytes, and the buffer is neither read nor lent again
        // before the copy has ended.
        unsafe { result::memcpy_dtoh_async(buffer.bytes(len_bytes), address, stream) }.w()?;
        buffer.keep_until(gpu.stream.record_event(None).w()?);
        Ok(Self { buffer, len_bytes })
    }

    /// Waits for the copy, and not for any work that was queued after it.
    pub fn wait(mut self) -> Result<Vec<f64>> {
        self.buffer.wait_until_idle()?;
        let (values, _) = self.buffer.bytes(self.len_bytes).as_chunks();
        Ok(values.iter().copied().map(f64::from_ne_bytes).collect())
    }
}
