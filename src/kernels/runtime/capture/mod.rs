//! Records a device's work once, as a CUDA graph, and replays it with one launch.

#[cfg(feature = "cuda")]
pub mod allocations;
#[cfg(feature = "cuda")]
pub mod cuda;

use candle_core::{Device, Result, Tensor};
use std::sync::{PoisonError, RwLock};

/// Each capture holds this lock for reading, and [`between_captures`] holds it for writing.
static CAPTURES: RwLock<()> = RwLock::new(());

/// Runs `work` while no thread captures.
///
/// Two things need that. A release of a tensor on a stream that is being captured would be recorded
/// and not run. A wait for the whole GPU would fail, and spoil the capture.
pub fn between_captures<R>(work: impl FnOnce() -> R) -> R {
    let _alone = CAPTURES.write().unwrap_or_else(PoisonError::into_inner);
    work()
}

#[cfg(feature = "cuda")]
pub use cuda::{Graph, is_capturing};

#[cfg(not(feature = "cuda"))]
pub fn is_capturing() -> bool {
    false
}

/// A build without CUDA has no graphs.
#[cfg(not(feature = "cuda"))]
pub enum Graph {}

#[cfg(not(feature = "cuda"))]
impl Graph {
    pub fn launch(&self) -> Result<()> {
        match *self {}
    }

    pub fn is_stale(&self) -> Result<bool> {
        match *self {}
    }

    pub fn take_fault(&mut self) -> Result<()> {
        match *self {}
    }
}

/// Whether the device can capture graphs, and track the memory that they use.
pub fn is_supported(device: &Device) -> bool {
    match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(_) => allocations::can_be_tracked(),
        _ => false,
    }
}

/// Runs `work` for real, ahead of a capture. Meanwhile candle keeps its small uploads on the GPU,
/// where the capture will find them.
#[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
pub fn rehearse<R>(device: &Device, work: impl FnOnce() -> R) -> R {
    #[cfg(feature = "cuda")]
    if let Device::Cuda(gpu) = device {
        let _cache = gpu.enable_cuda_graph_htod_cache();
        return work();
    }
    work()
}

/// Makes the pool give back what a rehearsal left in it, since a graph has memory of its own.
#[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
pub fn make_room(device: &Device) -> Result<()> {
    #[cfg(feature = "cuda")]
    if let Device::Cuda(gpu) = device
        && !is_capturing()
        && gpu.cuda_stream().context().has_async_alloc()
    {
        device.synchronize()?;
        super::cuda::memory::release_free_memory(gpu)?;
    }
    Ok(())
}

/// Records what `work` queues on a GPU, without running it. `work` must have been
/// [rehearsed](rehearse) on this thread.
///
/// The graph watches the tensors that it uses, to notice when one is freed. `unwatched` lists
/// tensors that need no watching: those that it does not use, and those that outlive it.
#[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
pub fn capture(
    device: &Device,
    unwatched: &[Tensor],
    work: impl FnOnce() -> Result<()>,
) -> Result<Graph> {
    let _shared = CAPTURES.read().unwrap_or_else(PoisonError::into_inner);
    match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(gpu) => rehearse(device, || {
            Graph::capture(&super::cuda::Gpu::new(gpu), unwatched, work)
        }),
        other => Err(crate::kernels::unsupported(other)),
    }
}
