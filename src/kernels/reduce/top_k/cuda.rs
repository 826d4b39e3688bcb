//! Launches the kernel of `cuda/reduce/top_k.cu`.

use crate::kernels::runtime::cuda::{Gpu, Launch, Module, WARP, dtype_code};
use crate::kernels::runtime::device::empty;
use candle_core::{DType, Result, Tensor};

const MODULE: Module = module!("reduce/top_k");
const COLUMNS_PER_THREAD: usize = 16;

#[repr(C)]
struct TopArgs {
    rows: u64,
    keys: u64,
    columns: u64,
    width: u32,
    k: u32,
    room: u32,
    dtype: u32,
}

pub fn top_indexes(gpu: &Gpu, rows: &Tensor, k: usize) -> Result<Tensor> {
    let (count, width) = rows.dims2()?;
    let room = k.next_power_of_two();
    let keys = gpu.scratch(count * room * size_of::<u64>())?;
    let columns = empty((count, k), DType::U32, rows.device())?;
    let args = TopArgs {
        rows: gpu.address(rows)?,
        keys: gpu.slice_address(&keys),
        columns: gpu.address(&columns)?,
        width: width as u32,
        k: k as u32,
        room: room as u32,
        dtype: dtype_code(rows.dtype()),
    };
    let threads = width
        .div_ceil(COLUMNS_PER_THREAD)
        .next_power_of_two()
        .clamp(WARP, 1024);
    // SAFETY: the rows are dense, and each has room for its keys and its k columns. No two keys of a
    // row are equal, so exactly k reach the kernel's bound.
    unsafe { gpu.launch(&MODULE, "top_k", Launch::linear(count, threads), &args) }?;
    Ok(columns)
}
