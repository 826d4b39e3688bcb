//! Allocation, and moving control values between devices in the right order.

use super::Output;
use candle_core::{DType, Device, Result, Storage, Tensor};

/// Storage whose contents are undefined until a kernel has written all of it.
pub(super) fn allocate(device: &Device, dtype: DType, len: usize) -> Result<Storage> {
    on_device!(device, device::allocate(dtype, len))
}

/// A contiguous result with the shape and device of `like`, which a kernel is about to fill.
pub(super) fn output_like(like: &Tensor, dtype: DType) -> Result<Output> {
    let storage = allocate(like.device(), dtype, like.elem_count())?;
    Ok(Output { storage, shape: like.shape().clone() })
}

/// f32 zeros with the shape and device of `like`, for state that every step runs through.
pub fn zeros_like(like: &Tensor) -> Result<Tensor> {
    match like.device() {
        Device::Cpu => {
            let storage = super::cpu::device::zeros(like.elem_count());
            Ok(Output { storage, shape: like.shape().clone() }.into_tensor())
        }
        device => Tensor::zeros(like.shape(), DType::F32, device),
    }
}

/// Whether work on the two devices runs in one order: the CPU, or one stream of one GPU.
pub fn same_queue(a: &Device, b: &Device) -> bool {
    match (a, b) {
        _ if a.same_device(b) => true,
        #[cfg(feature = "cuda")]
        (Device::Cuda(x), Device::Cuda(y)) => {
            a.location() == b.location() && x.cuda_stream().cu_stream() == y.cuda_stream().cu_stream()
        }
        _ => false,
    }
}

/// `to_device` without its race, for a tensor outside any graph. Between GPUs the host does not wait.
pub fn copy_to(tensor: &Tensor, target: &Device) -> Result<Tensor> {
    if same_queue(tensor.device(), target) {
        return Ok(tensor.clone());
    }
    match (tensor.device(), target) {
        #[cfg(feature = "cuda")]
        (Device::Cuda(from), Device::Cuda(to)) => {
            use super::cuda::{Gpu, device::copy_between};
            copy_between(&Gpu::new(from), &super::dense(tensor)?, &Gpu::new(to))
        }
        _ => tensor.to_device(target),
    }
}

/// A contiguous tensor's values in new storage, on its own device or on the host.
pub fn copy_of(tensor: &Tensor, target: &Device) -> Result<Tensor> {
    match (tensor.device(), target) {
        #[cfg(feature = "cuda")]
        (Device::Cuda(gpu), Device::Cuda(_)) => {
            super::cuda::device::duplicate(&super::cuda::Gpu::new(gpu), tensor)
        }
        (Device::Cpu, _) => tensor.force_contiguous(),
        _ => tensor.to_device(target),
    }
}

/// The bytes of a GPU that neither tensors nor the memory pool have taken. The CPU has no known limit.
pub fn spare_bytes(device: &Device) -> Result<usize> {
    on_device!(device, device::spare_bytes())
}

/// Overwrites a contiguous f64 tensor with `values`, in the order of the device's other work.
pub fn write_values(target: &Tensor, values: &[f64]) -> Result<()> {
    on_device!(target.device(), device::write_values(target, values))
}

#[cfg(feature = "cuda")]
pub use super::cuda::device::{open_gpu, pool_usage, reset_pool_peak};
