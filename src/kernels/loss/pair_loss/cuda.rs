//! Launches the kernels of `cuda/loss/pair_loss.cu`.

use super::{Kind, PairLoss};
use crate::kernels::loss::cross_entropy::cuda::Sum;
use crate::kernels::runtime::cuda::{Gpu, Launch, Module, dtype_code};
use candle_core::{Result, Tensor};

const MODULE: Module = module!("loss/pair_loss");
const THREADS: usize = 256;

#[repr(C)]
struct PairLossArgs {
    length: usize,
    classes: usize,
    input: u64,
    target: u64,
    partials: u64,
    terms: u64,
    upstream: u64,
    grads: [u64; 2],
    factor: f32,
    delta: f32,
    kind: u32,
    input_dtype: u32,
    target_dtype: u32,
    is_mean: u32,
}

/// The values of `Kind` in `cuda/loss/pair_loss.cu`, with Huber's threshold.
fn kind_code(kind: Kind) -> (u32, f32) {
    match kind {
        Kind::Mse => (0, 0.0),
        Kind::Huber(delta) => (1, delta),
        Kind::Logistic => (2, 0.0),
        Kind::Nll => (3, 0.0),
        Kind::L1 => (4, 0.0),
        Kind::Kl => (5, 0.0),
    }
}

/// The arguments that both passes have in common.
fn args_of(gpu: &Gpu, loss: &PairLoss) -> Result<PairLossArgs> {
    let (kind, delta) = kind_code(loss.kind);
    Ok(PairLossArgs {
        length: loss.input.elem_count(),
        classes: loss.classes(),
        input: gpu.address(&loss.input)?,
        target: gpu.address(&loss.target)?,
        partials: 0,
        terms: 0,
        upstream: 0,
        grads: [0; 2],
        factor: loss.factor() as f32,
        delta,
        kind,
        input_dtype: dtype_code(loss.input.dtype()),
        target_dtype: dtype_code(loss.target.dtype()),
        is_mean: loss.is_mean.into(),
    })
}

/// Enough blocks to fill the GPU. Their threads loop over any further elements.
fn blocks_for(gpu: &Gpu, length: usize) -> Result<usize> {
    let max_blocks = 8 * gpu.multiprocessors()?;
    Ok(length.div_ceil(THREADS).clamp(1, max_blocks))
}

pub fn forward(gpu: &Gpu, loss: &PairLoss, result: &Tensor) -> Result<()> {
    let mut args = args_of(gpu, loss)?;
    let blocks = blocks_for(gpu, args.length)?;
    if !loss.is_mean {
        args.terms = gpu.address(result)?;
        // SAFETY: the tensors are as `PairLoss` says, and each element has an f32 term.
        return unsafe { gpu.launch(&MODULE, "terms", Launch::linear(blocks, THREADS), &args) };
    }
    let partials = gpu.scratch(blocks * size_of::<f32>())?;
    args.partials = gpu.slice_address(&partials);
    let total = Sum {
        len: blocks,
        terms: args.partials,
        divisor: 0,
        results: gpu.address(result)?,
    };
    // SAFETY: the tensors are as `PairLoss` says, each block has a partial sum, and the mean is one
    // f32.
    unsafe {
        gpu.launch(&MODULE, "forward", Launch::linear(blocks, THREADS), &args)?;
        total.run(gpu, 1)
    }
}

pub fn backward(
    gpu: &Gpu,
    loss: &PairLoss,
    upstream: &Tensor,
    grads: [Option<&Tensor>; 2],
) -> Result<()> {
    let mut args = args_of(gpu, loss)?;
    let blocks = blocks_for(gpu, args.length)?;
    args.upstream = gpu.address(upstream)?;
    args.grads = [
        gpu.address_or_null(grads[0])?,
        gpu.address_or_null(grads[1])?,
    ];
    // SAFETY: each gradient has its tensor's shape and dtype, and `upstream` has the result's.
    unsafe { gpu.launch(&MODULE, "backward", Launch::linear(blocks, THREADS), &args) }
}
