//! Launches the kernel of `cuda/index/write_tokens.cu`.

use super::Write;
use crate::kernels::runtime::cuda::{Gpu, Launch, Module, dtype_code};
use candle_core::{Result, Tensor};

const MODULE: Module = module!("index/write_tokens");
const THREADS: usize = 128;
const PACK_BYTES: usize = 16;

#[repr(C)]
struct WriteArg {
    cache: u64,
    tokens: u64,
    capacity: usize,
    width: usize,
    dtype: u32,
    packed: u32,
}

#[repr(C)]
struct WriteArgs {
    writes: [WriteArg; 2],
    positions: u64,
}

pub fn write_tokens(gpu: &Gpu, writes: &[Write; 2], positions: &Tensor) -> Result<()> {
    let describe = |write: &Write| -> Result<WriteArg> {
        let (_, capacity, width) = write.cache.dims3()?;
        let dtype = write.cache.dtype();
        let cache = gpu.address(write.cache)?;
        let packed = (width * dtype.size_in_bytes()).is_multiple_of(PACK_BYTES)
            && cache.is_multiple_of(PACK_BYTES as u64);
        Ok(WriteArg {
            cache,
            tokens: gpu.address(&write.tokens)?,
            capacity,
            width,
            dtype: dtype_code(dtype),
            packed: packed.into(),
        })
    };
    let args = WriteArgs {
        writes: [describe(&writes[0])?, describe(&writes[1])?],
        positions: gpu.address(positions)?,
    };
    let launch = Launch {
        grid: (positions.elem_count(), 2),
        block: (THREADS, 1),
        shared_bytes: 0,
    };
    // SAFETY: each cache and its tokens are contiguous with a row for each position, and the kernel
    // passes over a position that is beyond the capacity.
    unsafe { gpu.launch(&MODULE, "write_tokens", launch, &args) }
}
