//! Launches the kernels of `cuda/reduce/columns.cu`.

use crate::kernels::elementwise::pointwise::Gelu;
use crate::kernels::elementwise::pointwise::cuda::gelu_code;
use crate::kernels::runtime::cuda::{Gpu, Launch, Module, WARP, dtype_code};
use candle_core::{Result, Tensor};

const MODULE: Module = module!("reduce/columns");

#[repr(C)]
struct SliceArgs {
    rows: usize,
    width: usize,
    dy: u64,
    before_gelu: u64,
    dx: u64,
    partials: u64,
    dtype: u32,
    packed: u32,
    gelu: u32,
}

pub fn bias_grad(
    gpu: &Gpu,
    dy: &Tensor,
    gelu: Option<(Gelu, &Tensor)>,
    dx: Option<&Tensor>,
    sums: &Tensor,
) -> Result<()> {
    const BLOCK_ROWS: usize = 8;
    const BLOCKS_PER_MULTIPROCESSOR: usize = 4;
    let (gelu, before_gelu) = gelu.unzip();
    let (rows, width) = dy.dims2()?;
    let pack = 16 / dy.dtype().size_in_bytes();
    let packed = width.is_multiple_of(pack);
    let column_blocks = width.div_ceil(if packed { WARP * pack } else { WARP });
    // The rows are cut into enough slices for one full wave of blocks.
    let wave = BLOCKS_PER_MULTIPROCESSOR * gpu.multiprocessors()?;
    let slices = (wave / column_blocks).clamp(1, rows.div_ceil(2 * BLOCK_ROWS));
    let partials = gpu.scratch(slices * width * size_of::<f32>())?;
    let args = SliceArgs {
        rows,
        width,
        dy: gpu.address(dy)?,
        before_gelu: gpu.address_or_null(before_gelu)?,
        dx: gpu.address_or_null(dx)?,
        partials: gpu.slice_address(&partials),
        dtype: dtype_code(dy.dtype()),
        packed: packed.into(),
        gelu: gelu_code(gelu),
    };
    let launch = Launch {
        grid: (column_blocks, slices),
        block: (WARP, BLOCK_ROWS),
        shared_bytes: 0,
    };
    let finish = Finish {
        width,
        slices,
        partials: args.partials,
        sums: [gpu.address(sums)?, 0],
        dtype: dtype_code(sums.dtype()),
    };
    // SAFETY: the matrices are dense and alike, and there is a partial sum for each slice and
    // column.
    unsafe {
        gpu.launch(&MODULE, "sum_slices", launch, &args)?;
        finish.run(gpu, 1)
    }
}

/// Adds up slices of partial sums into one or two vectors. It is `FinishArgs` in the CUDA file.
#[repr(C)]
pub struct Finish {
    pub width: usize,
    pub slices: usize,
    pub partials: u64,
    pub sums: [u64; 2],
    pub dtype: u32,
}

impl Finish {
    /// # Safety
    /// `partials` must be f32 `[slices][kinds][width]`, and each of the first `kinds` sums null or
    /// `width` long.
    pub unsafe fn run(&self, gpu: &Gpu, kinds: usize) -> Result<()> {
        let launch = Launch {
            grid: (self.width.div_ceil(WARP), kinds),
            block: (WARP, self.slices.div_ceil(8).min(WARP)),
            shared_bytes: 0,
        };
        // SAFETY: the caller vouches for the memory.
        unsafe { gpu.launch(&MODULE, "finish", launch, self) }
    }
}
