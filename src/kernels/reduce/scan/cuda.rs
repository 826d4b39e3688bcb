//! Launches the kernels of `cuda/reduce/scan.cu`.

use crate::kernels::runtime::cuda::{Gpu, Launch, Module, WARP, dtype_code};
use crate::kernels::runtime::device::empty;
use candle_core::{DType, Result, Tensor};

const MODULE: Module = module!("reduce/scan");
const THREADS: usize = 256;
/// The axis is cut into parts until each multiprocessor has this many threads.
const THREADS_PER_MULTIPROCESSOR: usize = 1024;
/// The fewest elements that a thread takes of a part.
const MIN_STEPS: usize = 32;

#[derive(Clone, Copy)]
#[repr(C)]
struct ScanArgs {
    outer: usize,
    length: usize,
    inner: usize,
    parts: usize,
    part_length: usize,
    source: u64,
    target: u64,
    totals: u64,
    carries: u64,
    dtype: u32,
    is_reversed: u32,
}

/// `source` is `[outer, length, inner]`, and is summed along its middle axis.
pub fn running_sums(gpu: &Gpu, source: &Tensor, is_reversed: bool, target: &Tensor) -> Result<()> {
    let (outer, length, inner) = source.dims3()?;
    // Either way, neighbouring threads read neighbouring elements.
    let (kernel, lanes) = if inner == 1 {
        ("scan_by_warps", WARP)
    } else {
        ("scan_by_threads", 1)
    };
    let part_threads = outer * inner * lanes;
    let wanted_parts = THREADS_PER_MULTIPROCESSOR * gpu.multiprocessors()? / part_threads;
    let part_length = length.div_ceil(wanted_parts.max(1)).max(MIN_STEPS * lanes);
    let parts = length.div_ceil(part_length);
    let mut args = ScanArgs {
        outer,
        length,
        inner,
        parts,
        part_length,
        source: gpu.address(source)?,
        target: 0,
        totals: 0,
        carries: 0,
        dtype: dtype_code(source.dtype()),
        is_reversed: is_reversed.into(),
    };
    let run = |args: ScanArgs| {
        let launch = Launch::linear((part_threads * parts).div_ceil(THREADS), THREADS);
        // SAFETY: the source and the target are dense and alike, and any totals and carries have an
        // f32 for each part.
        unsafe { gpu.launch(&MODULE, kernel, launch, &args) }
    };
    let mut carries = None;
    if parts > 1 {
        let totals = empty((outer, parts, inner), DType::F32, source.device())?;
        run(ScanArgs {
            totals: gpu.address(&totals)?,
            ..args
        })?;
        carries = Some(super::running_sums(&totals, 1, false)?);
    }
    args.carries = gpu.address_or_null(carries.as_ref())?;
    args.target = gpu.address(target)?;
    run(args)
}
