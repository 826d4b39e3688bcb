//! Launches the norms' kernels. It chooses between the packed and the general ones, and how many
//! threads share a row.

use super::{Backward, Forward, Grads, Normalized, rows_and_width, samples_of};
use crate::kernels::Output;
use crate::kernels::layout::broadcast::Expression;
use crate::kernels::reduce::columns::cuda::Finish;
use crate::kernels::runtime::cuda::{Gpu, Launch, Module, WARP, dtype_code};
use candle_core::{Result, Tensor};

const MODULE: Module = module!("norm/layer_norm");
const PACK_BYTES: usize = 16;
const MAX_PACKS: usize = 4;
const MAX_THREADS: usize = 1024;
const FORWARD_THREADS: usize = 128;
const BACKWARD_THREADS: usize = 512;
const MAX_STAGES: usize = 2;

#[derive(Clone, Copy)]
#[repr(C)]
struct Shape {
    rows: usize,
    width: usize,
    samples: usize,
    sample_rows: usize,
    dtype: u32,
    weight_dtype: u32,
    centered: u32,
    eps: f32,
}

#[repr(C)]
struct ForwardArgs {
    shape: Shape,
    x: u64,
    residual: u64,
    weight: u64,
    bias: u64,
    y: u64,
    sum: u64,
    stats: u64,
}

#[repr(C)]
struct BackwardArgs {
    shape: Shape,
    x: u64,
    dy: u64,
    dsum: u64,
    weight: u64,
    stats: u64,
    dx: u64,
    partials: u64,
    stages: usize,
}

impl Shape {
    fn new(x: &Tensor, weight: Option<&Tensor>, centered: bool, eps: f32) -> Self {
        let (rows, width) = rows_and_width(x);
        let dtype = dtype_code(x.dtype());
        let weight_dtype = dtype_code(weight.unwrap_or(x).dtype());
        let samples = samples_of(weight);
        Self {
            rows,
            width,
            samples,
            sample_rows: rows / samples,
            dtype,
            weight_dtype,
            centered: centered.into(),
            eps,
        }
    }

    /// A launch with `row_threads` threads for each row, and as many rows in a block as fill it.
    fn over_rows(&self, row_threads: usize) -> Launch {
        let block_rows = (FORWARD_THREADS / row_threads).max(1);
        Launch {
            grid: (self.rows.div_ceil(block_rows), 1),
            block: (row_threads, block_rows),
            shared_bytes: 0,
        }
    }

    fn general_launch(&self) -> Launch {
        self.over_rows(self.width.div_ceil(8).next_power_of_two().min(MAX_THREADS))
    }
}

/// How a packed kernel covers a row: its threads, and the 16-byte packs that each takes.
struct Packing {
    threads: usize,
    packs: usize,
    /// The elements in a pack.
    pack_len: usize,
    /// Whether a row is not a whole number of packs.
    is_ragged: bool,
}

impl Packing {
    /// Returns `None` if the row needs too many threads.
    fn new(x: &Tensor, max_threads: usize) -> Option<Self> {
        // So few rows leave most of a GPU idle, and take the time of their loads' latency.
        const FEW_ROWS: usize = 128;
        let (rows, width) = rows_and_width(x);
        let pack_len = PACK_BYTES / x.dtype().size_in_bytes();
        let is_ragged = !width.is_multiple_of(pack_len);
        // A ragged row may begin at a pack's last element.
        let longest_lead = if is_ragged { pack_len - 1 } else { 0 };
        let row_packs = (longest_lead + width).div_ceil(pack_len);
        // Few threads with many packs each have more loads in flight, and need fewer barriers.
        let threads = if row_packs <= WARP {
            row_packs.next_power_of_two()
        } else if rows <= FEW_ROWS && row_packs <= max_threads && !is_ragged {
            row_packs.next_multiple_of(WARP)
        } else {
            row_packs.div_ceil(MAX_PACKS).next_multiple_of(WARP)
        };
        let packs = if is_ragged {
            MAX_PACKS
        } else {
            row_packs.div_ceil(threads)
        };
        (threads <= max_threads).then_some(Self {
            threads,
            packs,
            pack_len,
            is_ragged,
        })
    }

    fn kernel(&self, direction: &str, x: &Tensor, weight: Option<&Tensor>) -> String {
        let dtype = x.dtype().as_str();
        let weight_dtype = weight.unwrap_or(x).dtype().as_str();
        if self.is_ragged {
            return format!("{direction}_{dtype}_{weight_dtype}_ragged");
        }
        format!("{direction}_{dtype}_{weight_dtype}_{}", self.packs)
    }
}

/// A weight or a bias as the kernel takes it. For ragged rows it is repeated for as many
/// rows as a pack has elements.
fn weight_for(
    packing: Option<&Packing>,
    shape: &Shape,
    weight: Option<&Tensor>,
) -> Result<Option<Tensor>> {
    let (Some(packing), Some(weight)) = (packing.filter(|packing| packing.is_ragged), weight)
    else {
        return Ok(weight.cloned());
    };
    let rows = weight.reshape((shape.samples, 1, shape.width))?;
    let repeated = rows.broadcast_as((shape.samples, packing.pack_len, shape.width))?;
    Ok(Some(Expression::of(&repeated)?.contiguous(weight.dtype())?))
}

pub fn forward(gpu: &Gpu, call: &Forward, out: &mut Normalized) -> Result<()> {
    let shape = Shape::new(call.x, call.weight, call.centered, call.eps);
    let packing = Packing::new(call.x, MAX_THREADS);
    let weight = weight_for(packing.as_ref(), &shape, call.weight)?;
    let bias = weight_for(packing.as_ref(), &shape, call.bias)?;
    let args = ForwardArgs {
        shape,
        x: gpu.address(call.x)?,
        residual: gpu.address_or_null(call.residual)?,
        weight: gpu.address_or_null(weight.as_ref())?,
        bias: gpu.address_or_null(bias.as_ref())?,
        y: gpu.output_or_null(Some(&out.y))?,
        sum: gpu.output_or_null(out.sum.as_ref())?,
        stats: gpu.output_or_null(Some(&out.stats))?,
    };
    let (kernel, launch) = match packing {
        Some(packing) => (
            packing.kernel("forward", call.x, call.weight),
            shape.over_rows(packing.threads),
        ),
        None => ("forward_general".into(), shape.general_launch()),
    };
    // SAFETY: the tensors are dense and of the sizes in `shape`, and a packed kernel's threads
    // cover a row.
    unsafe { gpu.launch(&MODULE, &kernel, launch, &args) }
}

/// The launch of a packed backward kernel.
struct PackedBackward {
    packing: Packing,
    launch: Launch,
    /// The blocks of each sample.
    slices: usize,
    /// How many rows each thread keeps in shared memory.
    stages: usize,
}

impl PackedBackward {
    /// Returns `None` if the rows are too wide, or not even one stage fits in shared memory.
    fn new(gpu: &Gpu, call: &Backward, shape: &Shape) -> Result<Option<Self>> {
        let Some(packing) = Packing::new(call.x, BACKWARD_THREADS) else {
            return Ok(None);
        };
        // A stage holds rows of x, dy and any dsum.
        let tensors = if call.dsum.is_some() { 3 } else { 2 };
        let row_bytes = tensors * packing.packs * packing.threads * PACK_BYTES;
        let max_bytes = gpu.max_shared_bytes()?;
        // With little shared memory, fewer rows in a block are better than losing the second stage.
        let fitting_rows = (max_bytes / (2 * row_bytes)).max(1);
        let mut block_rows = (BACKWARD_THREADS / packing.threads).min(fitting_rows);
        // A block must be whole warps.
        block_rows -= block_rows % WARP.div_ceil(packing.threads);
        let stages = (max_bytes / (block_rows * row_bytes)).min(MAX_STAGES);
        if stages == 0 {
            return Ok(None);
        }
        let mut slices = (gpu.multiprocessors()? / shape.samples).max(1);
        // A thread's ragged rows must all begin at the same place in a pack.
        while packing.is_ragged && !(slices * block_rows).is_multiple_of(packing.pack_len) {
            slices = if slices > packing.pack_len {
                slices - 1
            } else {
                packing.pack_len
            };
        }
        // Fewer slices than that give each thread only one row.
        slices = slices.min(shape.sample_rows.div_ceil(block_rows));
        Ok(Some(Self {
            launch: Launch {
                grid: (slices * shape.samples, 1),
                block: (packing.threads, block_rows),
                shared_bytes: stages * block_rows * row_bytes,
            },
            packing,
            slices,
            stages,
        }))
    }
}

/// The weight's and the bias's gradients are summed in two steps, so that no atomics are needed:
/// first over each slice of the rows, and then over the slices.
pub fn backward(gpu: &Gpu, call: &Backward, grads: &mut Grads<Output>) -> Result<()> {
    const COLUMN_THREADS: usize = 128;
    const GENERAL_BLOCKS: usize = 2048;
    let shape = Shape::new(call.x, call.weight, call.centered, 0.0);
    let packed = PackedBackward::new(gpu, call, &shape)?;
    let weight = weight_for(
        packed.as_ref().map(|packed| &packed.packing),
        &shape,
        call.weight,
    )?;
    let weights = shape.samples * shape.width;
    let column_blocks = weights.div_ceil(COLUMN_THREADS);
    let slices = match &packed {
        Some(packed) => packed.slices,
        None => GENERAL_BLOCKS
            .div_ceil(column_blocks)
            .min(shape.sample_rows.div_ceil(8)),
    };
    let mut partials = None;
    if grads.dweight.is_some() || grads.dbias.is_some() {
        partials = Some(gpu.scratch(slices * 2 * weights * size_of::<f32>())?);
    }
    let args = BackwardArgs {
        shape,
        x: gpu.address(call.x)?,
        dy: gpu.address(call.dy)?,
        dsum: gpu.address_or_null(call.dsum)?,
        weight: gpu.address_or_null(weight.as_ref())?,
        stats: gpu.address(call.stats)?,
        dx: gpu.output_or_null(Some(&grads.dx))?,
        partials: partials.as_ref().map_or(0, |all| gpu.slice_address(all)),
        stages: packed.as_ref().map_or(0, |packed| packed.stages),
    };
    let run = |kernel: &str, launch| {
        // SAFETY: the tensors are dense and of the sizes in `shape`. The partials have room for
        // each slice, and the shared memory for each stage.
        unsafe { gpu.launch(&MODULE, kernel, launch, &args) }
    };
    if let Some(packed) = packed {
        run(
            &packed.packing.kernel("backward", call.x, call.weight),
            packed.launch,
        )?;
    } else {
        run("backward_general", shape.general_launch())?;
        if partials.is_some() {
            let launch = Launch {
                grid: (column_blocks, slices),
                block: (COLUMN_THREADS, 1),
                shared_bytes: 0,
            };
            run("partials_general", launch)?;
        }
    }
    if partials.is_none() {
        return Ok(());
    }
    let finish = Finish {
        width: weights,
        slices,
        partials: args.partials,
        sums: [
            gpu.output_or_null(grads.dweight.as_ref())?,
            gpu.output_or_null(grads.dbias.as_ref())?,
        ],
        dtype: shape.weight_dtype,
    };
    // SAFETY: the partials were just written, and each gradient has `width` elements.
    unsafe { finish.run(gpu, 2) }
}
