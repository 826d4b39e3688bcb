//! Copies between a GPU and pinned memory on a side stream.

use crate::kernels::runtime::cuda::Gpu;
use crate::kernels::runtime::cuda::pinned::Pinned;
use crate::kernels::runtime::cuda::recording::is_capturing;
use crate::kernels::runtime::cuda::streams::side_stream;
use crate::kernels::runtime::device::empty;
use candle_core::cuda::WrapErr;
use candle_core::{DType, Device, Result, Shape, Tensor, bail};
use cudarc::driver::{CudaStream, DriverError, result};
use std::sync::Arc;

/// Pinned buffers come in powers of two, so a large tensor in one buffer could waste half of it.
const PIECE_BYTES: usize = 16 << 20;

pub type SideStream = Option<Arc<CudaStream>>;

pub struct HostCopy {
    pieces: Vec<Pinned>,
    shape: Shape,
    dtype: DType,
    device: Device,
    side: Arc<CudaStream>,
}

/// Makes a GPU's own stream wait for the side stream's work up to some point, when it is dropped.
pub struct WaitOnDrop {
    own: Arc<CudaStream>,
    side: Arc<CudaStream>,
    /// It is absent if the copies failed midway.
    done: Option<cudarc::driver::CudaEvent>,
}

impl Drop for WaitOnDrop {
    fn drop(&mut self) {
        let is_ordered = self
            .done
            .as_ref()
            .is_some_and(|done| self.own.wait(done).is_ok());
        if !is_ordered {
            // If this fails too, the context is broken, and the next call on it says so.
            self.side.synchronize().ok();
        }
    }
}

impl HostCopy {
    pub fn new(side: &mut SideStream, tensor: &Tensor) -> Result<(Self, WaitOnDrop)> {
        if is_capturing() {
            bail!("a step that moves activations to the host cannot be captured");
        }
        if !tensor.is_contiguous() {
            bail!("{tensor:?} cannot be moved to the host, since it is not contiguous");
        }
        let gpu = Gpu::new(tensor.device().as_cuda_device()?);
        let side = match side {
            Some(stream) if stream.context().ordinal() == gpu.ordinal() => stream.clone(),
            _ => side.insert(side_stream(&gpu)?).clone(),
        };
        let len = tensor.elem_count() * tensor.dtype().size_in_bytes();
        let mut pieces = Vec::new();
        for start in (0..len).step_by(PIECE_BYTES) {
            pieces.push(Pinned::take(&gpu, PIECE_BYTES.min(len - start))?);
        }
        let mut copy = Self {
            pieces,
            shape: tensor.shape().clone(),
            dtype: tensor.dtype(),
            device: tensor.device().clone(),
            side,
        };
        let wait = copy.for_each_piece(tensor, |address, piece, stream| {
            // SAFETY: the piece lies within the tensor, which is kept until the copy has ended.
            unsafe { result::memcpy_dtoh_async(piece, address, stream.cu_stream()) }
        })?;
        Ok((copy, wait))
    }

    pub fn fetch(&mut self) -> Result<(Tensor, WaitOnDrop)> {
        let tensor = empty(&self.shape, self.dtype, &self.device)?;
        let wait = self.for_each_piece(&tensor, |address, piece, stream| {
            // SAFETY: the piece lies within the tensor, which is kept until the copy has ended. The
            // same stream has filled the piece before.
            unsafe { result::memcpy_htod_async(address, piece, stream.cu_stream()) }
        })?;
        Ok((tensor, wait))
    }

    /// Queues `copy` on the side stream for each piece and its address in `tensor`, after the work
    /// that the GPU's own stream has so far.
    fn for_each_piece(
        &mut self,
        tensor: &Tensor,
        copy: impl Fn(u64, &mut [u8], &CudaStream) -> std::result::Result<(), DriverError>,
    ) -> Result<WaitOnDrop> {
        let gpu = Gpu::new(self.device.as_cuda_device()?);
        self.side.wait(&gpu.stream.record_event(None).w()?).w()?;
        let mut wait = WaitOnDrop {
            own: gpu.stream.clone(),
            side: self.side.clone(),
            done: None,
        };
        let address = gpu.address(tensor)?;
        let len = tensor.elem_count() * tensor.dtype().size_in_bytes();
        for (index, piece) in self.pieces.iter_mut().enumerate() {
            let start = index * PIECE_BYTES;
            let bytes = piece.bytes(PIECE_BYTES.min(len - start));
            copy(address + start as u64, bytes, &self.side).w()?;
            piece.keep_until(self.side.record_event(None).w()?);
        }
        wait.done = Some(self.side.record_event(None).w()?);
        Ok(wait)
    }
}
