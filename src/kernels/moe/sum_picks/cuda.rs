//! Launches the sum of `cuda/moe/rows.cu`.

use crate::kernels::runtime::cuda::{Gpu, Launch, Module, dtype_code, pack_width};
use candle_core::{Result, Tensor};

const MODULE: Module = module!("moe/rows");
const THREADS: usize = 256;

#[repr(C)]
struct SumArgs {
    values: u64,
    rows: u64,
    sums: u64,
    tokens: usize,
    width: u32,
    picks: u32,
    dtype: u32,
    packed: u32,
}

pub fn sum_picks(gpu: &Gpu, values: &Tensor, rows: &Tensor, sums: &Tensor) -> Result<()> {
    let (tokens, width) = sums.dims2()?;
    let pack = pack_width(width, values.dtype());
    let args = SumArgs {
        values: gpu.address(values)?,
        rows: gpu.address(rows)?,
        sums: gpu.address(sums)?,
        tokens,
        width: width as u32,
        picks: rows.dim(1)? as u32,
        dtype: dtype_code(values.dtype()),
        packed: (pack > 1).into(),
    };
    let launch = Launch::linear(sums.elem_count().div_ceil(THREADS * pack), THREADS);
    // SAFETY: the tensors are dense, and `rows` holds each row of `values` once.
    unsafe { gpu.launch(&MODULE, "sum_picks", launch, &args) }
}
