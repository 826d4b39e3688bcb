//! Launches the kernels of `cuda/loss/log_probs.cu`.

use super::Part;
use crate::kernels::runtime::cuda::{Gpu, Launch, Module, dtype_code};
use candle_core::{Result, Tensor};

const MODULE: Module = module!("loss/log_probs");
const THREADS: usize = 256;

#[derive(Default)]
#[repr(C)]
struct PartArgs {
    logits: u64,
    grads: u64,
    targets: u64,
    summaries: u64,
    upstream: u64,
    cap: u64,
    stride: u32,
    classes: u32,
    first_class: u32,
    dtype: u32,
    factor: f32,
}

/// Launches a kernel with the part's arguments and those that are its `own`.
fn run(gpu: &Gpu, kernel: &str, part: &Part, own: PartArgs) -> Result<()> {
    let (rows, stride) = part.logits.dims2()?;
    let args = PartArgs {
        logits: gpu.address(part.logits)?,
        targets: gpu.address(part.targets)?,
        stride: stride as u32,
        classes: part.classes as u32,
        first_class: part.first_class as u32,
        dtype: dtype_code(part.logits.dtype()),
        cap: gpu.address_or_null(part.cap)?,
        factor: part.factor,
        ..own
    };
    // SAFETY: the tensors are dense and have the same rows. A row's last pack ends within its
    // stride.
    unsafe { gpu.launch(&MODULE, kernel, Launch::linear(rows, THREADS), &args) }
}

pub fn summarize(gpu: &Gpu, part: &Part, summaries: &Tensor) -> Result<()> {
    let own = PartArgs {
        summaries: gpu.address(summaries)?,
        ..PartArgs::default()
    };
    run(gpu, "summarize", part, own)
}

pub fn differentiate(gpu: &Gpu, part: &Part, upstream: &Tensor, grads: &Tensor) -> Result<()> {
    let own = PartArgs {
        upstream: gpu.address(upstream)?,
        grads: gpu.address(grads)?,
        ..PartArgs::default()
    };
    run(gpu, "differentiate", part, own)
}
