//! Moves contiguous tensors between devices, in order with the work on both.
//!
//! Sending and receiving are separate calls, so that each can run on the thread that feeds its
//! device.

#[cfg(feature = "cuda")]
pub mod cuda;
#[cfg(feature = "cuda")]
pub mod link;
pub mod offload;
#[cfg(feature = "cuda")]
mod pinned;

#[cfg(feature = "cuda")]
use super::cuda::{Gpu, streams};
use super::device::copy_of;
use super::storage::Output;
use candle_core::{Device, Result, Tensor};

/// The way that data takes between two GPU streams. It has no effect where one side is the CPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Route {
    /// One copy within a GPU. Between two, [`Peer`](Self::Peer) if the hardware has peer access,
    /// and [`Staged`](Self::Staged) if not.
    #[default]
    Auto,
    /// Straight from GPU to GPU, on a stream of its own. A known pattern is copied first. If that
    /// does not arrive, a note is printed, and the pair uses [`Staged`](Self::Staged) from then on.
    Peer,
    /// Through pinned host memory.
    Staged,
}

/// The values that a tensor had when it was sent. The tensor itself may be changed or dropped.
pub enum Sent {
    Host(Tensor),
    #[cfg(feature = "cuda")]
    Gpu(cuda::InFlight),
}

/// Starts to move a dense GPU tensor to `target`. Call [`join_threads`] on its device first.
#[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
pub fn send_from_gpu(tensor: &Tensor, target: &Device, route: Route) -> Result<Sent> {
    #[cfg(feature = "cuda")]
    if let (Device::Cuda(from), Device::Cuda(to)) = (tensor.device(), target) {
        let in_flight = cuda::send(&Gpu::new(from), tensor, &Gpu::new(to), route)?;
        return Ok(Sent::Gpu(in_flight));
    }
    // The tensor may be a view, and candle would move its whole storage to the host.
    let copy = copy_of(tensor, tensor.device())?;
    Ok(Sent::Host(copy.to_device(&Device::Cpu)?))
}

impl Sent {
    /// Completes the move. `target` is the device that the values were sent to.
    pub fn receive(self, target: &Device) -> Result<Output> {
        let output = match self {
            Self::Host(tensor) => Output::take(tensor.to_device(target)?)?,
            #[cfg(feature = "cuda")]
            Self::Gpu(sent) => sent.receive(&Gpu::new(target.as_cuda_device()?))?,
        };
        join_threads(target)?;
        Ok(output)
    }
}

/// Moves a contiguous CPU tensor to a device, without waiting for the work that is queued there.
pub fn upload(tensor: &Tensor, device: &Device) -> Result<Tensor> {
    #[cfg(feature = "cuda")]
    if let Device::Cuda(gpu) = device {
        let target = super::device::empty(tensor.shape(), tensor.dtype(), device)?;
        pinned::upload(&Gpu::new(gpu), tensor, &target)?;
        join_threads(device)?;
        return Ok(target);
    }
    tensor.to_device(device)
}

/// The values that an f64 vector has once the work queued so far is done.
pub enum Readback {
    Ready(Vec<f64>),
    #[cfg(feature = "cuda")]
    Queued(pinned::Download),
}

impl Readback {
    /// It does not wait for the device.
    pub fn start(vector: &Tensor) -> Result<Self> {
        #[cfg(feature = "cuda")]
        if let Device::Cuda(gpu) = vector.device() {
            let download = pinned::Download::start(&Gpu::new(gpu), vector)?;
            return Ok(Self::Queued(download));
        }
        Ok(Self::Ready(vector.to_vec1()?))
    }

    /// Waits for these values, and not for any work that was queued after them.
    pub fn wait(self) -> Result<Vec<f64>> {
        match self {
            Self::Ready(values) => Ok(values),
            #[cfg(feature = "cuda")]
            Self::Queued(download) => download.wait(),
        }
    }
}

/// Whether a known pattern that is copied from one GPU straight to another is there afterwards.
#[cfg(feature = "cuda")]
pub fn direct_copies_arrive(from: &Device, to: &Device) -> Result<bool> {
    let from = Gpu::new(from.as_cuda_device()?);
    let to = Gpu::new(to.as_cuda_device()?);
    link::Link::between(&from, &to)?.carries_a_pattern(&from)
}

/// Orders all that any thread has queued on the device before all that any thread queues later.
///
/// Only a GPU from `Device::new_cuda` needs this, since it has a different stream on each thread.
#[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
pub fn join_threads(device: &Device) -> Result<()> {
    #[cfg(feature = "cuda")]
    if let Device::Cuda(gpu) = device {
        let stream = gpu.cuda_stream();
        if streams::is_per_thread(&stream) {
            streams::after_all_threads(&stream)?;
        }
    }
    Ok(())
}

/// Waits for what this thread has queued on a GPU from `Device::new_cuda`, and does nothing on
/// other devices. A thread calls it before it ends, or the driver may hang.
pub fn finish_thread(device: &Device) -> Result<()> {
    match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(gpu) if streams::is_per_thread(&gpu.cuda_stream()) => device.synchronize(),
        _ => Ok(()),
    }
}
