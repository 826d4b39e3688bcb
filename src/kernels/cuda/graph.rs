//! Capture and replay of a stream's work as a CUDA graph.

use super::Gpu;
use super::indices::Fault;
use candle_core::cuda::WrapErr;
use candle_core::{Result, bail};
use cudarc::driver::sys::{self, CUgraphNodeType};
use cudarc::driver::{CudaContext, CudaGraph, CudaStream};
use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

thread_local! {
    /// The index checks of the capture that this thread is making.
    static FAULTS: RefCell<Option<Vec<Fault>>> = const { RefCell::new(None) };
}

pub fn is_capturing() -> bool {
    FAULTS.with_borrow(Option::is_some)
}

/// Hands the fault back unless a graph is to look after it.
pub(super) fn keep_if_capturing(fault: Fault) -> Option<Fault> {
    FAULTS.with_borrow_mut(|faults| {
        let Some(faults) = faults else { return Some(fault) };
        faults.push(fault);
        None
    })
}

pub struct Graph {
    graph: CudaGraph,
    stream: Arc<CudaStream>,
    faults: Vec<Fault>,
    /// After `graph`, so that it is dropped later.
    _memory: GraphMemory,
}

/// Gives back what dropped graphs had, which the driver would keep for other graphs alone.
struct GraphMemory(Arc<CudaContext>);

impl Drop for GraphMemory {
    fn drop(&mut self) {
        self.0.bind_to_thread().ok();
        // SAFETY: the device is alive, and only memory that no queued graph uses is released.
        unsafe { sys::cuDeviceGraphMemTrim(self.0.cu_device()) };
    }
}

impl Graph {
    pub fn capture(gpu: &Gpu, work: impl FnOnce() -> Result<()>) -> Result<Self> {
        let context = gpu.stream.context();
        if context.is_managing_stream_synchronization() || !context.has_async_alloc() || is_capturing() {
            bail!(
                "a step can be captured only on a GPU from `device::open` that has a memory pool, and not within a capture"
            );
        }
        // A graph has memory of its own, so the pool gives back what the rehearsal left in it.
        gpu.stream.synchronize().w()?;
        // SAFETY: the pool is alive, and only memory that is not in use is released.
        unsafe { sys::cuMemPoolTrimTo(super::device::pool(gpu.device)?, 0) }.result().w()?;

        // Relaxed, so that pinned memory can be allocated meanwhile, and other threads are not hindered.
        gpu.stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED).w()?;
        FAULTS.set(Some(Vec::new()));
        let outcome = catch_unwind(AssertUnwindSafe(work));
        let faults = FAULTS.take().unwrap_or_default();
        // A tensor from before the capture that was dropped in it leaves an error, which would fail the next call.
        let dropped = context.check_err().w();
        let graph = gpu
            .stream
            .end_capture(sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH);
        outcome.unwrap_or_else(|panic| resume_unwind(panic)).and(dropped)?;
        let Some(graph) = graph.w()? else { bail!("the capture recorded no work") };
        let graph = Self { graph, stream: gpu.stream.clone(), faults, _memory: GraphMemory(context.clone()) };
        if graph.kept_allocations()? != 0 {
            bail!("the step kept a tensor that it made, whose memory would belong to the graph");
        }
        Ok(graph)
    }

    fn kept_allocations(&self) -> Result<isize> {
        let (graph, mut count) = (self.graph.cu_graph(), 0);
        // SAFETY: the graph is alive; without an array the call only counts.
        unsafe { sys::cuGraphGetNodes(graph, std::ptr::null_mut(), &raw mut count) }.result().w()?;
        let mut nodes = vec![std::ptr::null_mut(); count];
        // SAFETY: the array has room for that many.
        unsafe { sys::cuGraphGetNodes(graph, nodes.as_mut_ptr(), &raw mut count) }.result().w()?;
        nodes.into_iter().try_fold(0, |kept, node| {
            let mut kind = CUgraphNodeType::CU_GRAPH_NODE_TYPE_EMPTY;
            // SAFETY: the node is one of the live graph's.
            unsafe { sys::cuGraphNodeGetType(node, &raw mut kind) }.result().w()?;
            let is = |wanted| isize::from(kind == wanted);
            Ok(kept + is(CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEM_ALLOC)
                - is(CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEM_FREE))
        })
    }

    pub fn launch(&self) -> Result<()> {
        self.graph.launch().w()
    }

    /// Reports a bad index that a finished replay met, once.
    pub fn take_fault(&mut self) -> Result<()> {
        self.faults.iter_mut().map(Fault::take).fold(Ok(()), Result::and)
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // A queued replay may yet write to the faults' memory. If that cannot be ruled out, it is leaked.
        if self.stream.synchronize().is_err() {
            std::mem::forget(std::mem::take(&mut self.faults));
        }
    }
}
