//! A GPU's memory pool, and the error for running out of memory.

use crate::error::{self, OutOfMemory};
use candle_core::cuda::WrapErr;
use candle_core::{CudaDevice, Error, Result};
use cudarc::driver::result;
use cudarc::driver::sys::{self, CUmemPool_attribute};

/// The pool from which the GPU's tensors are allocated.
pub fn pool(device: &CudaDevice) -> Result<sys::CUmemoryPool> {
    let handle = device.cuda_stream().context().cu_device();
    // SAFETY: the device handle comes from a live context.
    unsafe { result::device::get_mem_pool(handle) }.w()
}

fn pool_attribute(device: &CudaDevice, attribute: CUmemPool_attribute) -> Result<u64> {
    let pool = pool(device)?;
    let mut value = 0u64;
    // SAFETY: the attributes read in this file are all 64-bit integers.
    let status = unsafe { sys::cuMemPoolGetAttribute(pool, attribute, (&raw mut value).cast()) };
    status.result().w()?;
    Ok(value)
}

fn set_pool_attribute(
    device: &CudaDevice,
    attribute: CUmemPool_attribute,
    mut value: u64,
) -> Result<()> {
    let pool = pool(device)?;
    // SAFETY: the attributes set in this file are all 64-bit integers.
    let status = unsafe { sys::cuMemPoolSetAttribute(pool, attribute, (&raw mut value).cast()) };
    status.result().w()
}

/// Makes the pool keep its free memory. By default it gives that back at every synchronisation, and
/// each step must map it anew.
pub fn keep_free_memory(device: &CudaDevice) -> Result<()> {
    let threshold = CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
    set_pool_attribute(device, threshold, u64::MAX)
}

/// Gives the pool's free memory back to the driver.
pub fn release_free_memory(device: &CudaDevice) -> Result<()> {
    let pool = pool(device)?;
    // SAFETY: the pool is alive, and only memory that is not in use is released.
    unsafe { sys::cuMemPoolTrimTo(pool, 0) }.result().w()
}

/// The bytes in use now, and the most that were in use since the peak was reset.
pub fn pool_usage(device: &CudaDevice) -> Result<(u64, u64)> {
    let in_use = pool_attribute(
        device,
        CUmemPool_attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT,
    )?;
    let peak = pool_attribute(device, CUmemPool_attribute::CU_MEMPOOL_ATTR_USED_MEM_HIGH)?;
    Ok((in_use, peak.max(in_use)))
}

/// The bytes that the pool holds and no tensor uses.
pub fn idle_bytes(device: &CudaDevice) -> Result<u64> {
    let reserved = pool_attribute(
        device,
        CUmemPool_attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT,
    )?;
    let (in_use, _) = pool_usage(device)?;
    Ok(reserved.saturating_sub(in_use))
}

pub fn reset_pool_peak(device: &CudaDevice) -> Result<()> {
    set_pool_attribute(
        device,
        CUmemPool_attribute::CU_MEMPOOL_ATTR_USED_MEM_HIGH,
        0,
    )
}

/// The GPU's memory figures, if `error` is the driver's for running out of memory.
pub fn out_of_memory(
    device: &CudaDevice,
    error: &Error,
    requested_bytes: Option<usize>,
) -> Option<OutOfMemory> {
    if !error.to_string().contains("CUDA_ERROR_OUT_OF_MEMORY") {
        return None;
    }
    let stream = device.cuda_stream();
    stream.context().bind_to_thread().ok()?;
    let (free, total) = result::mem_get_info().ok()?;
    let (in_use, _) = pool_usage(device).unwrap_or_default();
    Some(OutOfMemory {
        ordinal: stream.context().ordinal(),
        requested: requested_bytes.map(|bytes| bytes as u64),
        free: free as u64,
        in_use,
        total: total as u64,
    })
}

/// The error for a failed allocation of `bytes`: [`OutOfMemory`] if the GPU is full, else `cause`.
pub fn allocation_error(device: &CudaDevice, cause: Error, bytes: usize) -> Error {
    match out_of_memory(device, &cause, Some(bytes)) {
        Some(figures) => error::wrap(figures),
        None => cause,
    }
}
