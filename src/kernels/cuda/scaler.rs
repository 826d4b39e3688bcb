use super::{Gpu, Launch, Module};
use crate::kernels::scaler::{Policy, StallSignal};
use candle_core::cuda::WrapErr;
use candle_core::{Result, Tensor};
use cudarc::driver::{CudaContext, result, sys};
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, Ordering};

const MODULE: Module = module!("scaler");

/// A word of pinned host memory that kernels write. With unified addressing, which every 64-bit
/// CUDA platform has, they use the host's own address for it.
pub struct HostWord {
    word: AtomicPtr<u32>,
    context: Arc<CudaContext>,
}

impl HostWord {
    fn pointer(&self) -> *mut u32 {
        self.word.load(Ordering::Relaxed)
    }

    pub fn write(&self, value: u32) {
        // SAFETY: the word is allocated and aligned.
        unsafe { self.pointer().write_volatile(value) }
    }

    pub fn read(&self) -> u32 {
        // SAFETY: the word is allocated and aligned, and the device writes it whole.
        unsafe { self.pointer().read_volatile() }
    }
}

impl Drop for HostWord {
    fn drop(&mut self) {
        // A queued kernel may yet write the word. If that cannot be ruled out, it is leaked.
        if self.context.synchronize().is_ok() {
            // SAFETY: it came from `malloc_host`, and the device has finished with it.
            self.context.record_err(unsafe { result::free_host(self.pointer().cast()) });
        }
    }
}

pub fn stall_signal(gpu: &Gpu) -> Result<StallSignal> {
    let context = gpu.stream.context().clone();
    context.bind_to_thread().w()?;
    // SAFETY: the word is written before anything reads it, and `HostWord` frees it.
    let word = unsafe {
        let word = result::malloc_host(size_of::<u32>(), sys::CU_MEMHOSTALLOC_DEVICEMAP).w()?.cast::<u32>();
        word.write(0);
        word
    };
    Ok(StallSignal::Cuda(HostWord { word: AtomicPtr::new(word), context }))
}

#[repr(C)]
struct UpdateArgs {
    state: u64,
    verdict: u64,
    stalled: u64,
    policy: Policy,
}

pub fn update(
    gpu: &Gpu,
    state: &Tensor,
    verdict: &Tensor,
    policy: &Policy,
    signal: &mut StallSignal,
) -> Result<()> {
    let StallSignal::Cuda(word) = signal else {
        candle_core::bail!("a scaler on a GPU has a stall signal made for the CPU");
    };
    let args = UpdateArgs {
        state: gpu.address(state)?,
        verdict: gpu.address(verdict)?,
        stalled: word.pointer() as u64,
        policy: *policy,
    };
    // SAFETY: the tensors are a whole state and a whole verdict, and the word outlives the kernel.
    unsafe { gpu.launch(&MODULE, "update_scale", Launch::ONE_THREAD, &args) }
}
