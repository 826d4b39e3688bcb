//! Page-locked host memory, which a GPU copies from and to without the host's help.
//!
//! Locking pages is slow, and unlocking them waits for the GPU. So a buffer is never freed, and is
//! kept for the next user.

use super::Gpu;
use candle_core::Result;
use candle_core::cuda::WrapErr;
use cudarc::driver::{CudaEvent, result, sys};
use std::sync::{Mutex, PoisonError};

struct Buffer {
    address: usize,
    capacity: usize,
    /// The end of the last queued work that uses the buffer.
    busy_until: Option<CudaEvent>,
}

impl Buffer {
    fn allocate(capacity: usize) -> Result<Self> {
        // SAFETY: the new memory is zeroed before anything reads it, and is never freed.
        let start = unsafe {
            let start = result::malloc_host(capacity, sys::CU_MEMHOSTALLOC_PORTABLE).w()?;
            start.cast::<u8>().write_bytes(0, capacity);
            start
        };
        Ok(Self {
            address: start.expose_provenance(),
            capacity,
            busy_until: None,
        })
    }

    fn is_idle(&self) -> bool {
        self.busy_until.as_ref().is_none_or(CudaEvent::is_complete)
    }
}

/// When this much memory in buffers of one size is busy, the next user waits for one of them.
const MAX_QUEUED_BYTES: usize = 256 << 20;

/// The buffers that are not on loan, in the order in which they came back. Some may still be busy.
static SPARE: Mutex<Vec<Buffer>> = Mutex::new(Vec::new());

/// A buffer on loan. Every GPU can use it.
pub struct Pinned(Buffer);

impl Pinned {
    /// Borrows at least `len` bytes that no queued work uses. It leaves `gpu` current on this
    /// thread, which a copy from or to that GPU's pool needs.
    pub fn take(gpu: &Gpu, len: usize) -> Result<Self> {
        let context = gpu.stream.context();
        context.bind_to_thread().w()?;
        let loan = Self::with_capacity(len.next_power_of_two().max(4096))?;
        // Looking at a buffer's event has made the GPU of its last user current.
        context.bind_to_thread().w()?;
        Ok(loan)
    }

    fn with_capacity(capacity: usize) -> Result<Self> {
        let mut spare = SPARE.lock().unwrap_or_else(PoisonError::into_inner);
        let fits = |buffer: &Buffer| buffer.capacity == capacity;
        if let Some(index) = spare
            .iter()
            .position(|buffer| fits(buffer) && buffer.is_idle())
        {
            let mut buffer = spare.remove(index);
            buffer.busy_until = None;
            return Ok(Self(buffer));
        }

        // A host that is far ahead of the GPU waits here, or it would lock ever more memory.
        if let Some(oldest) = spare.iter().position(fits) {
            let later_buffers = spare[oldest + 1..].iter().filter(|buffer| fits(buffer));
            if later_buffers.count() * capacity >= MAX_QUEUED_BYTES {
                let mut loan = Self(spare.remove(oldest));
                drop(spare);
                loan.wait_until_idle()?;
                return Ok(loan);
            }
        }
        drop(spare);
        Ok(Self(Buffer::allocate(capacity)?))
    }

    /// Keeps the buffer from its next user until `event` has happened.
    pub fn keep_until(&mut self, event: CudaEvent) -> &CudaEvent {
        self.0.busy_until.insert(event)
    }

    /// Waits for the queued work that uses the buffer. If that fails, it still counts as busy.
    pub fn wait_until_idle(&mut self) -> Result<()> {
        if let Some(event) = &self.0.busy_until {
            event.synchronize().w()?;
        }
        self.0.busy_until = None;
        Ok(())
    }

    pub fn pointer(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.0.address)
    }

    /// The first `len` bytes, or the whole buffer if it is shorter.
    pub fn bytes(&mut self, len: usize) -> &mut [u8] {
        // SAFETY: the memory is initialised, and this loan is its only user.
        unsafe { std::slice::from_raw_parts_mut(self.pointer(), len.min(self.0.capacity)) }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let buffer = Buffer {
            busy_until: self.0.busy_until.take(),
            ..self.0
        };
        SPARE
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .push(buffer);
    }
}
