//! Launches the kernels of `cuda/loss/cross_entropy.cu`.

use super::{Grads, Rows, Share};
use crate::kernels::index::indices::cuda::parts_of;
use crate::kernels::runtime::cuda::{Gpu, Launch, Module, WARP, dtype_code};
use candle_core::{Result, Tensor};

const MODULE: Module = module!("loss/cross_entropy");

/// Up to this many classes, a thread takes a whole row.
const NARROW: usize = 32;

#[repr(C)]
struct CrossEntropyArgs {
    rows: usize,
    classes: usize,
    stride: usize,
    logits: u64,
    targets: u64,
    losses: u64,
    grads: u64,
    upstream: u64,
    counted: u64,
    factor: f32,
    smoothing: f32,
    dtype: u32,
    staged: u32,
}

#[repr(C)]
struct ShareArgs {
    own: CrossEntropyArgs,
    summaries: u64,
    first: u32,
    all_classes: u32,
    ranks: u32,
}

fn args_of(gpu: &Gpu, call: &Rows) -> Result<CrossEntropyArgs> {
    let (rows, stride) = call.logits.dims2()?;
    let mut args = CrossEntropyArgs {
        rows,
        classes: call.classes,
        stride,
        logits: gpu.address(call.logits)?,
        targets: gpu.address(call.targets)?,
        losses: gpu.address_or_null(call.losses)?,
        grads: 0,
        upstream: 0,
        counted: 0,
        factor: 0.0,
        smoothing: call.smoothing,
        dtype: dtype_code(call.logits.dtype()),
        staged: 0,
    };
    match call.grads {
        Grads::None => {}
        Grads::InPlace(factor) => {
            args.grads = args.logits;
            args.factor = factor;
        }
        Grads::Into {
            out,
            upstream,
            counted,
        } => {
            args.grads = gpu.address(out)?;
            args.upstream = gpu.address(upstream)?;
            args.counted = gpu.address_or_null(counted)?;
            args.factor = 1.0;
        }
    }
    Ok(args)
}

fn block_for_each_row(args: &CrossEntropyArgs) -> Launch {
    const CLASSES_PER_THREAD: usize = 32;
    let threads = args
        .classes
        .div_ceil(CLASSES_PER_THREAD)
        .next_power_of_two();
    Launch::linear(args.rows, threads.clamp(WARP, 1024))
}

/// The bytes of a row that its block keeps in shared memory for the second pass.
fn staged_bytes(gpu: &Gpu, args: &CrossEntropyArgs, element_bytes: usize) -> Result<usize> {
    /// Shorter rows stay in L2.
    const MIN_ROW_BYTES: usize = 64 << 10;
    const PACK_BYTES: usize = 16;
    let row_bytes = args.classes * element_bytes;
    if args.grads == 0 || row_bytes < MIN_ROW_BYTES {
        return Ok(0);
    }
    // The loads need some of that memory as L1.
    let room = gpu.max_shared_bytes()? * 85 / 100;
    Ok(room.min(row_bytes) / PACK_BYTES * PACK_BYTES)
}

pub fn rows(gpu: &Gpu, call: &Rows) -> Result<()> {
    let mut args = args_of(gpu, call)?;
    let (kernel, launch) = if call.classes <= NARROW {
        let launch = Launch::linear(args.rows.div_ceil(256), 256);
        ("cross_entropy_narrow", launch)
    } else {
        let mut launch = block_for_each_row(&args);
        let element_bytes = call.logits.dtype().size_in_bytes();
        launch.shared_bytes = staged_bytes(gpu, &args, element_bytes)?;
        args.staged = (launch.shared_bytes / element_bytes) as u32;
        ("cross_entropy", launch)
    };
    // SAFETY: the logits and gradients are dense and alike; each row has a loss, and a target that
    // is a class or marked as none. Shared memory has room for the staged logits.
    unsafe { gpu.launch(&MODULE, kernel, launch, &args) }
}

pub fn summarize(gpu: &Gpu, share: &Share, summaries: &Tensor) -> Result<()> {
    launch_on_share(gpu, "summarize_share", share, summaries)
}

pub fn shared_rows(gpu: &Gpu, share: &Share, summaries: &Tensor) -> Result<()> {
    launch_on_share(gpu, "cross_entropy_of_share", share, summaries)
}

fn launch_on_share(gpu: &Gpu, kernel: &str, share: &Share, summaries: &Tensor) -> Result<()> {
    let own = args_of(gpu, share.rows)?;
    let args = ShareArgs {
        summaries: gpu.address(summaries)?,
        first: share.first as u32,
        all_classes: share.all_classes as u32,
        ranks: (summaries.dim(0)? / own.rows) as u32,
        own,
    };
    // SAFETY: as for `rows`, and each rank has a summary of each row. The kernels check that a
    // target is this rank's.
    unsafe { gpu.launch(&MODULE, kernel, block_for_each_row(&args.own), &args) }
}

pub fn mean(gpu: &Gpu, losses: &Tensor, counted: &Tensor, mean: &Tensor) -> Result<()> {
    let mut last = Sum {
        len: losses.elem_count(),
        terms: gpu.address(losses)?,
        divisor: gpu.address(counted)?,
        results: gpu.address(mean)?,
    };
    // A list that is too long for one block is first summed in parts.
    let partials;
    if let Some(parts) = parts_of(last.len) {
        partials = gpu.scratch(parts * size_of::<f32>())?;
        let first = Sum {
            divisor: 0,
            results: gpu.slice_address(&partials),
            ..last
        };
        // SAFETY: the losses are dense f32, and there is a partial sum for each block.
        unsafe { first.run(gpu, parts) }?;
        last.len = parts;
        last.terms = first.results;
    }
    // SAFETY: the terms are the losses or their partial sums, which are still alive. The count and
    // the mean are one f32 each.
    unsafe { last.run(gpu, 1) }
}

/// A sum of f32 terms, taken in f64. It is `MeanArgs` in `cuda/loss/cross_entropy.cu`.
#[repr(C)]
pub struct Sum {
    pub len: usize,
    pub terms: u64,
    /// The address of an f32 that the sum is divided by, or 0.
    pub divisor: u64,
    /// Each block writes the sum of its share of the terms here.
    pub results: u64,
}

impl Sum {
    /// # Safety
    /// `terms` must address `len` f32 values, `results` one for each block, and `divisor` one
    /// unless it is 0.
    pub unsafe fn run(&self, gpu: &Gpu, blocks: usize) -> Result<()> {
        // SAFETY: the caller vouches for the memory.
        unsafe { gpu.launch(&MODULE, "mean_loss", Launch::linear(blocks, 1024), self) }
    }
}
