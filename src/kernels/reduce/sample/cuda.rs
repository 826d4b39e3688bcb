//! Launches the kernels of `cuda/reduce/sample.cu`.

use super::Draws;
use crate::kernels::runtime::cuda::{Gpu, Launch, Module, WARP, dtype_code};
use crate::kernels::runtime::device::empty;
use candle_core::{DType, Result, Tensor};

const MODULE: Module = module!("reduce/sample");

// These must agree with the kernel.
const THREADS: usize = 256;
const PART_CLASSES: usize = 16 * THREADS;
const SUMMARY_WORDS: usize = 5;

#[repr(C)]
struct SampleArgs {
    logits: u64,
    scores: u64,
    keys: u64,
    summaries: u64,
    drawn: u64,
    log_probs: u64,
    classes: u32,
    parts: u32,
    factor: f32,
    dtype: u32,
}

pub fn sample(gpu: &Gpu, call: &Draws) -> Result<(Tensor, Tensor)> {
    let (rows, classes) = call.logits.dims2()?;
    let parts = classes.div_ceil(PART_CLASSES);
    let summaries = empty(
        rows * parts * SUMMARY_WORDS,
        DType::U32,
        call.logits.device(),
    )?;
    let drawn = empty(rows, DType::U32, call.logits.device())?;
    let log_probs = empty(rows, DType::F32, call.logits.device())?;
    let room_for_keys = gpu.scratch(rows * size_of::<u64>())?;
    let mut keys = 0;
    if let Some(noise) = &call.noise {
        keys = gpu.slice_address(&room_for_keys);
        // SAFETY: the allocation is this stream's, with a word for each row.
        unsafe {
            gpu.upload(
                keys,
                &Vec::from_iter(noise[..rows].iter().map(|stream| stream.0)),
            )
        }?;
    }
    let args = SampleArgs {
        logits: gpu.address(call.logits)?,
        scores: gpu.address_or_null(call.scores)?,
        keys,
        summaries: gpu.address(&summaries)?,
        drawn: gpu.address(&drawn)?,
        log_probs: gpu.address(&log_probs)?,
        classes: classes.try_into()?,
        parts: parts as u32,
        factor: call.factor,
        dtype: dtype_code(call.logits.dtype()),
    };
    for (name, launch) in [
        ("summarize", Launch::linear(rows * parts, THREADS)),
        ("join", Launch::linear(rows, WARP)),
    ] {
        // SAFETY: the inputs are dense and of one shape. Each part has its summary, and each row
        // its results.
        unsafe { gpu.launch(&MODULE, name, launch, &args) }?;
    }
    Ok((drawn, log_probs))
}
