use super::{Gpu, Launch, Module, WARP, dtype_code};
use crate::kernels::cross_entropy::{Grads, Rows};
use candle_core::{Result, Tensor};

const MODULE: Module = module!("cross_entropy");

#[repr(C)]
struct CrossEntropyArgs {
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
}

pub fn rows(gpu: &Gpu, call: &Rows) -> Result<()> {
    let (rows, stride) = call.logits.dims2()?;
    let (grads, upstream, counted, factor) = match call.grads {
        Grads::None => (None, None, None, 0.0),
        Grads::InPlace(factor) => (Some(call.logits), None, None, factor),
        Grads::Into { out, upstream, counted } => (Some(out), Some(upstream), Some(counted), 1.0),
    };
    let args = CrossEntropyArgs {
        classes: call.classes,
        stride,
        logits: gpu.address(call.logits)?,
        targets: gpu.address(call.targets)?,
        losses: gpu.address_or_null(call.losses)?,
        grads: gpu.address_or_null(grads)?,
        upstream: gpu.address_or_null(upstream)?,
        counted: gpu.address_or_null(counted)?,
        factor,
        smoothing: call.smoothing,
        dtype: dtype_code(call.logits.dtype()),
    };
    let threads = call.classes.div_ceil(32).next_power_of_two().clamp(WARP, 1024);
    // SAFETY: the logits and gradients are dense and alike; each row has a loss, and a target that is a class or marked as none.
    unsafe { gpu.launch(&MODULE, "cross_entropy", Launch::linear(rows, threads), &args) }
}

pub fn mean(gpu: &Gpu, losses: &Tensor, counted: &Tensor, mean: &Tensor) -> Result<()> {
    let args = [losses.elem_count() as u64, gpu.address(losses)?, gpu.address(counted)?, gpu.address(mean)?];
    // SAFETY: these four words are a `MeanArgs`, and the last two point at one f32 each.
    unsafe { gpu.launch(&MODULE, "mean_loss", Launch::linear(1, 1024), &args) }
}
