//! Launches the kernels of `cuda/index/embedding.cu`.

use super::SEGMENT;
use crate::kernels::elementwise::axpby::{Factors, combine_into};
use crate::kernels::layout::broadcast::Expression;
use crate::kernels::runtime::cuda::{Gpu, Launch, Module, WARP, dtype_code};
use crate::kernels::runtime::device::empty;
use candle_core::{DType, Result, Tensor};

const MODULE: Module = module!("index/embedding");
const THREADS: usize = 256;

/// A table of up to this many rows has a kernel of its own, for at least this many ids.
const FEW_ROWS: usize = 256;
const MANY_IDS: usize = 4096;

#[repr(C)]
struct FewRowsArgs {
    count: usize,
    width: usize,
    ids: u64,
    rows: u64,
    partials: u64,
    entries: u32,
    slice_length: u32,
    dtype: u32,
}

#[repr(C)]
struct EmbeddingArgs {
    count: usize,
    width: usize,
    ids: u64,
    table: u64,
    rows: u64,
    table_dtype: u32,
    rows_dtype: u32,
}

fn run(gpu: &Gpu, kernel: &str, [table, ids, rows]: [&Tensor; 3]) -> Result<()> {
    let args = EmbeddingArgs {
        count: ids.elem_count(),
        width: table.dims2()?.1,
        ids: gpu.address(ids)?,
        table: gpu.address(table)?,
        rows: gpu.address(rows)?,
        table_dtype: dtype_code(table.dtype()),
        rows_dtype: dtype_code(rows.dtype()),
    };
    // Both kernels have a warp for each id.
    let launch = Launch::linear(args.count.div_ceil(THREADS / WARP), THREADS);
    // SAFETY: each id is within the table or marked as out of range, and has a row of the table's
    // width.
    unsafe { gpu.launch(&MODULE, kernel, launch, &args) }
}

pub fn gather(gpu: &Gpu, table: &Tensor, ids: &Tensor, rows: &Tensor) -> Result<()> {
    run(gpu, "gather", [table, ids, rows])
}

pub fn scatter_add(gpu: &Gpu, total: &Tensor, ids: &Tensor, dy: &Tensor) -> Result<()> {
    let count = ids.elem_count();
    let entries = total.dims2()?.0;
    if (1..=FEW_ROWS).contains(&entries) && count >= MANY_IDS {
        return add_to_few_rows(gpu, total, ids, dy);
    }
    for start in (0..count).step_by(SEGMENT) {
        let len = SEGMENT.min(count - start);
        let ids = ids.narrow(0, start, len)?;
        let dy = dy.narrow(0, start, len)?;
        run(gpu, "scatter_add", [total, &ids, &dy])?;
    }
    Ok(())
}

/// The other kernel gives all uses of a row to one block, which leaves most of the GPU idle if there
/// are few rows. Here each slice of the ids is summed into a table of its own.
fn add_to_few_rows(gpu: &Gpu, total: &Tensor, ids: &Tensor, dy: &Tensor) -> Result<()> {
    let count = ids.elem_count();
    let (entries, width) = total.dims2()?;
    // A slice is long enough that its table is small beside its rows.
    let slice_length = (4 * entries).max(128);
    let slices = count.div_ceil(slice_length);
    let partials = empty((slices, entries, width), DType::F32, total.device())?;
    let args = FewRowsArgs {
        count,
        width,
        ids: gpu.address(ids)?,
        rows: gpu.address(dy)?,
        partials: gpu.address(&partials)?,
        entries: entries as u32,
        slice_length: slice_length as u32,
        dtype: dtype_code(dy.dtype()),
    };
    let launch = Launch {
        shared_bytes: entries * WARP * size_of::<f32>(),
        ..Launch::linear(slices * width.div_ceil(WARP), WARP)
    };
    // SAFETY: each id has a row, the kernel passes over ids that are not within the table, and there
    // is a table for each slice.
    unsafe { gpu.launch(&MODULE, "sum_into_few_rows", launch, &args) }?;
    let sums = Expression::of(&partials)?.sum_to(total.shape(), DType::F32)?;
    combine_into(total, &sums, Factors::new(1.0, 1.0), true)
}
