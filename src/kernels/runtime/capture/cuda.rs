//! Capture and replay of a stream's work as a CUDA graph.

use super::allocations::{Allocations, Node};
use crate::kernels::runtime::cuda::Gpu;
use crate::kernels::runtime::cuda::recording::{self, Fault, Recording};
use candle_core::cuda::WrapErr;
use candle_core::{Result, Tensor, bail};
use cudarc::driver::sys::{self, CUgraphInstantiate_flags, CUgraphNodeType, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, CudaGraph, CudaStream};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr::null_mut;
use std::sync::Arc;

pub use recording::is_capturing;

/// Captured work, with what is needed to replay it safely.
pub struct Graph {
    graph: CudaGraph,
    stream: Arc<CudaStream>,
    faults: Vec<Box<dyn Fault>>,
    allocations: Allocations,
    /// This field comes after `graph`, so that it is dropped later.
    _memory: GraphMemory,
}

/// When dropped, it releases the memory of dropped graphs. The driver would otherwise keep that
/// memory for other graphs alone.
struct GraphMemory(Arc<CudaContext>);

impl Drop for GraphMemory {
    fn drop(&mut self) {
        self.0.bind_to_thread().ok();
        // SAFETY: the device is alive, and only memory that no queued graph uses is released.
        unsafe { sys::cuDeviceGraphMemTrim(self.0.cu_device()) };
    }
}

impl Graph {
    /// See [`capture`](super::capture).
    pub fn capture(
        gpu: &Gpu,
        unwatched: &[Tensor],
        work: impl FnOnce() -> Result<()>,
    ) -> Result<Self> {
        let context = gpu.stream.context();
        if context.is_managing_stream_synchronization()
            || !context.has_async_alloc()
            || is_capturing()
        {
            bail!(
                "a step can be captured only on a GPU from `device::open` that has a memory pool, \
                 and not within a capture"
            );
        }
        let (graph, faults) = record(gpu, work)?;
        let memory = GraphMemory(context.clone());
        let nodes = nodes_of(&graph)?;
        let count = |kind| nodes.iter().filter(|node| node.kind == kind).count();
        let allocated = count(CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEM_ALLOC);
        let freed = count(CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEM_FREE);
        if allocated != freed {
            bail!("the step kept a tensor that it made, whose memory would belong to the graph");
        }
        let allocations = Allocations::used_by(gpu, &nodes, unwatched)?;
        Ok(Self {
            graph,
            stream: gpu.stream.clone(),
            faults,
            allocations,
            _memory: memory,
        })
    }

    /// Whether a tensor that the graph uses has been freed since the capture. A stale graph must
    /// not be launched.
    pub fn is_stale(&self) -> Result<bool> {
        self.stream.context().bind_to_thread().w()?;
        Ok(!self.allocations.are_alive())
    }

    /// Queues one replay.
    pub fn launch(&self) -> Result<()> {
        self.graph.launch().w()
    }

    /// Returns the first bad input that finished replays have noted, and clears all such notes.
    pub fn take_fault(&mut self) -> Result<()> {
        let mut first_error = Ok(());
        for fault in &mut self.faults {
            let noted = fault.take();
            if first_error.is_ok() {
                first_error = noted;
            }
        }
        first_error
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // A queued replay may yet write to the faults' memory. If that cannot be ruled out, the
        // memory is leaked.
        if self.stream.synchronize().is_err() {
            std::mem::forget(std::mem::take(&mut self.faults));
        }
    }
}

/// Runs `work` with the stream capturing, and ends the capture even if `work` fails or panics.
fn record(
    gpu: &Gpu,
    work: impl FnOnce() -> Result<()>,
) -> Result<(CudaGraph, Vec<Box<dyn Fault>>)> {
    // The relaxed mode lets pinned memory be allocated meanwhile, and hinders no other thread.
    let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    gpu.stream.begin_capture(mode).w()?;
    recording::begin();
    let outcome = catch_unwind(AssertUnwindSafe(work));
    let Recording { faults, tables } = recording::end();
    drop(tables);
    // Dropping an older tensor within the capture leaves an error with cudarc, which would fail the
    // next call.
    let pending_error = gpu.stream.context().check_err().w();
    let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    let graph = gpu.stream.end_capture(flags);

    match outcome {
        Ok(result) => result?,
        Err(panic) => resume_unwind(panic),
    }
    pending_error?;
    let Some(graph) = graph.w()? else {
        bail!("the capture recorded no work")
    };
    Ok((graph, faults))
}

fn nodes_of(graph: &CudaGraph) -> Result<Vec<Node>> {
    let graph = graph.cu_graph();
    let mut count = 0;
    // SAFETY: the graph is alive, and without an array the call only counts its nodes.
    let status = unsafe { sys::cuGraphGetNodes(graph, null_mut(), &raw mut count) };
    status.result().w()?;
    let mut handles = vec![null_mut(); count];
    // SAFETY: the array has room for `count` nodes.
    let status = unsafe { sys::cuGraphGetNodes(graph, handles.as_mut_ptr(), &raw mut count) };
    status.result().w()?;

    let mut nodes = Vec::with_capacity(count);
    for handle in handles {
        let mut kind = CUgraphNodeType::CU_GRAPH_NODE_TYPE_EMPTY;
        // SAFETY: the node is one of the live graph's.
        let status = unsafe { sys::cuGraphNodeGetType(handle, &raw mut kind) };
        status.result().w()?;
        nodes.push(Node { handle, kind });
    }
    Ok(nodes)
}
