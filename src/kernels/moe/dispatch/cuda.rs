//! Launches the kernels of `cuda/moe/dispatch.cu`.

use super::Dispatch;
use crate::kernels::runtime::cuda::{Gpu, Launch, Module, WARP};
use crate::kernels::runtime::device::empty;
use candle_core::{DType, Result, Tensor};

const MODULE: Module = module!("moe/dispatch");

// These must agree with the sources in `cuda/moe`.
pub const BAND_ROWS: usize = 128;
const MAX_SEGMENTS: usize = 256;
const PLACING_THREADS: usize = 256;

/// How the grouped products divide their work.
#[derive(Clone)]
pub struct Schedule {
    /// The experts, from the one with the most rows down.
    pub by_size: Tensor,
    /// Room for the most bands that there can be, with four words for each.
    pub bands: Tensor,
    /// The number of bands that there are.
    pub band_count: Tensor,
}

#[repr(C)]
struct DispatchArgs {
    picked: u64,
    counts: u64,
    rows: u64,
    picks: u64,
    tokens: u64,
    experts: u64,
    offsets: u64,
    by_size: u64,
    bands: u64,
    band_count: u64,
    length: u32,
    segment_length: u32,
    segments: u32,
    expert_count: u32,
    picks_per_token: u32,
}

pub fn dispatch(gpu: &Gpu, picked: &Tensor, expert_count: usize) -> Result<Dispatch> {
    let length = picked.elem_count();
    let segment_length = length
        .div_ceil(MAX_SEGMENTS)
        .next_multiple_of(WARP)
        .max(WARP);
    let segments = length.div_ceil(segment_length).max(1);
    // Only the last band of each expert can be short.
    let max_bands = length / BAND_ROWS + expert_count.min(length);

    let words = |shape: &[usize]| empty(shape, DType::U32, picked.device());
    let counts = words(&[segments + 1, expert_count])?;
    let schedule = Schedule {
        by_size: words(&[expert_count])?,
        bands: words(&[max_bands, 4])?,
        band_count: words(&[1])?,
    };
    let dispatch = Dispatch {
        rows: words(picked.dims())?,
        picks: words(&[length])?,
        tokens: words(&[length])?,
        experts: words(&[length])?,
        offsets: words(&[expert_count + 1])?,
        schedule: Some(schedule.clone()),
    };
    let args = DispatchArgs {
        picked: gpu.address(picked)?,
        counts: gpu.address(&counts)?,
        rows: gpu.address(&dispatch.rows)?,
        picks: gpu.address(&dispatch.picks)?,
        tokens: gpu.address(&dispatch.tokens)?,
        experts: gpu.address(&dispatch.experts)?,
        offsets: gpu.address(&dispatch.offsets)?,
        by_size: gpu.address(&schedule.by_size)?,
        bands: gpu.address(&schedule.bands)?,
        band_count: gpu.address(&schedule.band_count)?,
        length: length as u32,
        segment_length: segment_length as u32,
        segments: segments as u32,
        expert_count: expert_count as u32,
        picks_per_token: picked.dim(1)? as u32,
    };

    let counting = Launch {
        shared_bytes: expert_count * size_of::<u32>(),
        ..Launch::linear(segments, WARP)
    };
    let placing_blocks = length.div_ceil(PLACING_THREADS).max(1);
    for (name, launch) in [
        ("count", counting),
        ("scan", Launch::linear(expert_count, WARP)),
        ("lay_out", Launch::linear(expert_count, WARP)),
        ("place", Launch::linear(placing_blocks, PLACING_THREADS)),
    ] {
        // SAFETY: each tensor has the size that the kernels expect, and they clamp the picks.
        unsafe { gpu.launch(&MODULE, name, launch, &args) }?;
    }
    Ok(dispatch)
}
