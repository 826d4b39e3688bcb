//! Opens and identifies devices, and allocates and copies contiguous tensors on them.

pub mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;

#[cfg(feature = "cuda")]
pub use super::cuda::memory::{pool_usage, reset_pool_peak};
pub use cpu::open_cpu;
#[cfg(feature = "cuda")]
pub use cuda::open_gpu;

#[cfg(feature = "cuda")]
use super::cuda::{compatibility, memory, streams};
use super::storage::Output;
#[cfg(feature = "cuda")]
use candle_core::cuda::WrapErr;
use candle_core::{DType, Device, Result, Shape, Storage, Tensor};

/// Storage whose contents are undefined until a kernel has written all of it.
pub(in crate::kernels) fn allocate(device: &Device, dtype: DType, len: usize) -> Result<Storage> {
    on_device!(device, allocate(dtype, len))
}

/// Empty storage of a dtype that no op takes, for a tensor whose values are absent.
pub(in crate::kernels) fn absent(device: &Device) -> Result<Storage> {
    on_device!(device, absent())
}

/// A contiguous result with the shape and device of `like`, which a kernel is about to fill.
pub(in crate::kernels) fn output_like(like: &Tensor, dtype: DType) -> Result<Output> {
    let storage = allocate(like.device(), dtype, like.elem_count())?;
    Ok(Output {
        storage,
        shape: like.shape().clone(),
    })
}

/// A contiguous tensor outside any graph, which a kernel is about to fill.
pub fn empty(shape: impl Into<Shape>, dtype: DType, device: &Device) -> Result<Tensor> {
    let shape = shape.into();
    let storage = allocate(device, dtype, shape.elem_count())?;
    Ok(Output { storage, shape }.into_tensor())
}

/// f32 zeros with the shape and device of `like`. On the CPU they lie in huge pages, which suits
/// state that every step reads in full.
pub fn zeros_like(like: &Tensor) -> Result<Tensor> {
    if !like.device().is_cpu() {
        return Tensor::zeros(like.shape(), DType::F32, like.device());
    }
    let storage = cpu::zeros(like.elem_count());
    let shape = like.shape().clone();
    Ok(Output { storage, shape }.into_tensor())
}

/// Whether work on the two devices runs in one order: both are the CPU, or one stream of one GPU.
pub fn same_queue(a: &Device, b: &Device) -> bool {
    if a.same_device(b) {
        return true;
    }
    #[cfg(feature = "cuda")]
    if let (Device::Cuda(gpu_a), Device::Cuda(gpu_b)) = (a, b) {
        return a.location() == b.location()
            && gpu_a.cuda_stream().cu_stream() == gpu_b.cuda_stream().cu_stream();
    }
    false
}

/// Refuses work that spans several GPUs if one of them is from `Device::new_cuda`.
///
/// cudarc frees a tensor on its stream's handle. For such a device, the handle means a stream of
/// whichever GPU was used last, and that stream does not wait for the work on the tensor.
#[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
pub fn check_streams<'a>(call: &str, devices: impl Iterator<Item = &'a Device>) -> Result<()> {
    #[cfg(feature = "cuda")]
    streams::check_streams(call, devices)?;
    Ok(())
}

/// Refuses a GPU in a build for which candle has no bf16 kernels, whatever the GPU itself could do.
#[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
pub fn check_bf16(device: &Device, what: &str, fix: &str) -> Result<()> {
    #[cfg(feature = "cuda")]
    if device.is_cuda() {
        let sm = compatibility::target().sm;
        if sm < 80 {
            candle_core::bail!(
                "{what} bf16, which needs a GPU of sm_80 or newer and a build for it, and this \
                 build is for sm_{sm}; {fix}, or on such a GPU rebuild with its CUDA_COMPUTE_CAP"
            );
        }
    }
    Ok(())
}

/// Copies a contiguous tensor into new storage. `target` is the tensor's own device or the CPU.
pub fn copy_of(tensor: &Tensor, target: &Device) -> Result<Tensor> {
    if !same_queue(tensor.device(), target) {
        return tensor.to_device(target);
    }
    let copy = empty(tensor.shape(), tensor.dtype(), target)?;
    overwrite(&copy, tensor)?;
    Ok(copy)
}

/// Copies between contiguous tensors of one dtype, length and device, and of different storages.
pub fn overwrite(target: &Tensor, source: &Tensor) -> Result<()> {
    if target.dtype() != source.dtype() || target.elem_count() != source.elem_count() {
        candle_core::bail!("{source:?} cannot overwrite {target:?}");
    }
    if target.elem_count() == 0 {
        return Ok(());
    }
    on_device!(target.device(), overwrite(target, source))
}

/// The bytes of a GPU that neither tensors nor the memory pool have taken. The CPU has no known
/// limit.
pub fn spare_bytes(device: &Device) -> Result<usize> {
    on_device!(device, spare_bytes())
}

/// The bytes that a GPU's pool holds and no tensor uses. After a step, that is its working memory.
pub fn idle_bytes(device: &Device) -> Result<usize> {
    match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(gpu) => Ok(memory::idle_bytes(gpu)? as usize),
        _ => Ok(0),
    }
}

/// Overwrites a contiguous f64 tensor with `values`, in the order of the device's other work.
pub fn write_values(target: &Tensor, values: &[f64]) -> Result<()> {
    on_device!(target.device(), write_values(target, values))
}

/// The device's memory figures, if `error` is candle's for running out of memory on it.
#[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
pub fn out_of_memory(
    error: &candle_core::Error,
    device: &Device,
) -> Option<crate::error::OutOfMemory> {
    match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(gpu) => memory::out_of_memory(gpu, error, None),
        _ => None,
    }
}

/// The number of GPUs, which is 0 where CUDA is not usable.
pub fn gpu_count() -> usize {
    #[cfg(feature = "cuda")]
    if let Ok(count) = compatibility::count_gpus() {
        return count;
    }
    0
}

/// The name of a GPU's model, or "the CPU".
pub fn kind(device: &Device) -> Result<String> {
    match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(gpu) => gpu.cuda_stream().context().name().w(),
        _ => Ok("the CPU".into()),
    }
}

/// The GPU's UUID, which no other GPU on any machine has. `None` for the CPU.
pub fn gpu_id(device: &Device) -> Result<Option<String>> {
    match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(gpu) => {
            let uuid = gpu.cuda_stream().context().uuid().w()?;
            Ok(Some(format!("{:?}", uuid.bytes)))
        }
        _ => Ok(None),
    }
}
