//! Launches the kernels of `cuda/matmul/thin.cu`.

use super::{DroppedTerm, Job, Part};
use crate::kernels::elementwise::pointwise::cuda::DropoutArgs;
use crate::kernels::runtime::cuda::{Gpu, Launch, Module, compatibility};
use crate::kernels::runtime::device::empty;
use candle_core::{DType, Device, Result, Tensor, bail};
use cudarc::driver::CudaSlice;

const MODULE: Module = module!("matmul/thin");

// These must agree with the kernels.
const MAX_JOBS: usize = 12;
const RANK: usize = 16;
const THREADS: usize = 256;
const SLICE_COLUMNS: usize = 512;
const STEP_ROWS: usize = 32;
const BLOCKS_IN_A_MULTIPROCESSOR: usize = 2;

/// The longest side for which the kernels' 32-bit indices hold a thin matrix's elements.
const MAX_SIDE: usize = 1 << 24;

/// Each 16 units of the rank read the large matrix again. So without dropout, cuBLASLt is faster
/// past this rank.
const MAX_RANK_WITHOUT_DROPOUT: usize = 16;

#[derive(Default)]
#[repr(C)]
struct ThinMatrix {
    values: u64,
    row_stride: u32,
    rank_stride: u32,
}

#[derive(Default)]
#[repr(C)]
struct PartArgs {
    factor: ThinMatrix,
    out: ThinMatrix,
    partials: u64,
    scale: f32,
}

#[derive(Default)]
#[repr(C)]
struct JobArgs {
    x: u64,
    by_row: PartArgs,
    by_column: PartArgs,
    dropout: DropoutArgs,
    columns: u32,
    rank: u32,
    first_slice: u32,
    slices: u32,
}

#[derive(Default)]
#[repr(C)]
struct ThinArgs {
    jobs: [JobArgs; MAX_JOBS],
    sum: u64,
    job_count: u32,
    rows: u32,
    band_rows: u32,
    bands: u32,
}

/// The GPU, if the kernels take a matrix of this shape and of the dtype and device of `like`.
fn gpu_for(like: &Tensor, [rows, columns]: [usize; 2]) -> Option<Gpu<'_>> {
    let Device::Cuda(device) = like.device() else {
        return None;
    };
    let sides = 1..=MAX_SIDE;
    let fits = matches!(like.dtype(), DType::F16 | DType::BF16)
        && compatibility::target().sm >= 80
        && sides.contains(&rows)
        && sides.contains(&columns)
        && columns.is_multiple_of(8);
    fits.then(|| Gpu::new(device))
}

impl ThinMatrix {
    /// The columns from `start` on, of a matrix that must have this `shape`.
    fn new(gpu: &Gpu, matrix: &Tensor, shape: [usize; 2], start: usize) -> Result<Self> {
        if matrix.dims() != shape || matrix.dtype().size_in_bytes() != 2 {
            bail!("an adapter's matrix is {matrix:?}, where halves of {shape:?} are needed");
        }
        let rank_stride = matrix.stride()[1];
        Ok(Self {
            values: gpu.address(matrix)? + (2 * start * rank_stride) as u64,
            row_stride: matrix.stride()[0].try_into()?,
            rank_stride: rank_stride.try_into()?,
        })
    }
}

/// Up to 16 units of a job's rank, from `start` on.
struct Piece<'a> {
    job: &'a Job<'a>,
    start: usize,
}

fn rank_of(job: &Job) -> usize {
    let part = job.by_row.as_ref().or(job.by_column.as_ref());
    part.map_or(0, |part| part.factor.dims()[1])
}

/// The kernel for the job's parts and dropout, if there is one.
fn kernel_for(job: &Job) -> Option<&'static str> {
    match (&job.by_row, &job.by_column, job.dropout) {
        (Some(_), Some(_), None) => Some("both"),
        (Some(_), None, None) => Some("by_row"),
        (None, Some(_), None) => Some("by_column"),
        (Some(_), None, Some(_)) => Some("by_row_dropped"),
        (None, Some(_), Some(_)) => Some("by_column_dropped"),
        _ => None,
    }
}

/// Returns whether the kernels have taken the jobs.
pub fn try_run(jobs: &[Job]) -> Result<bool> {
    let Some(first) = jobs.first() else {
        return Ok(false);
    };
    let Some(kernel) = kernel_for(first) else {
        return Ok(false);
    };
    let rows = first.x.dim(0)?;
    let mut pieces = Vec::new();
    for job in jobs {
        let x = &job.x;
        let fits = gpu_for(x, [rows, x.dim(1)?]).is_some()
            && x.dim(0)? == rows
            && x.is_contiguous()
            && x.layout().start_offset().is_multiple_of(8)
            && kernel_for(job) == Some(kernel)
            && (job.dropout.is_some() || rank_of(job) <= MAX_RANK_WITHOUT_DROPOUT);
        if !fits {
            return Ok(false);
        }
        let starts = (0..rank_of(job)).step_by(RANK);
        pieces.extend(starts.map(|start| Piece { job, start }));
    }
    let gpu = Gpu::new(first.x.device().as_cuda_device()?);
    for pieces in pieces.chunks(MAX_JOBS) {
        launch(&gpu, kernel, pieces)?;
    }
    Ok(true)
}

fn launch(gpu: &Gpu, kernel: &str, pieces: &[Piece]) -> Result<()> {
    let first = &pieces[0].job.x;
    let rows = first.dim(0)?;
    let slices_of = |piece: &Piece| piece.job.x.dims()[1].div_ceil(SLICE_COLUMNS);
    let all_slices: usize = pieces.iter().map(slices_of).sum();
    // All blocks run at once. More bands would only add partial sums.
    let blocks = BLOCKS_IN_A_MULTIPROCESSOR * gpu.multiprocessors()?;
    let most_bands = (blocks / all_slices).max(1);
    let band_rows = rows.div_ceil(most_bands).next_multiple_of(STEP_ROWS);
    let bands = rows.div_ceil(band_rows);

    let mut args = ThinArgs {
        job_count: pieces.len() as u32,
        rows: rows as u32,
        band_rows: band_rows as u32,
        bands: bands as u32,
        ..ThinArgs::default()
    };
    let mut scratch: Vec<CudaSlice<u8>> = Vec::new();
    let mut first_slice = 0;
    let mut longest_result = 0;
    for (piece, job_args) in pieces.iter().zip(&mut args.jobs) {
        let Piece { job, start } = *piece;
        let columns = job.x.dim(1)?;
        let rank = rank_of(job);
        let slices = slices_of(piece);
        let kept_scale = job.dropout.map_or(1.0, |dropout| dropout.scale);
        // The factor has `depth` rows and the result `len`, of which there are `count` partial sums.
        let mut part_args = |part: &Option<Part>, depth: usize, len: usize, count: usize| {
            let Some(part) = part else {
                return Ok(PartArgs::default());
            };
            let partials = gpu.scratch(count * len * RANK * size_of::<f32>())?;
            let args = PartArgs {
                factor: ThinMatrix::new(gpu, &part.factor, [depth, rank], start)?,
                out: ThinMatrix::new(gpu, &part.out, [len, rank], start)?,
                partials: gpu.slice_address(&partials),
                scale: part.scale as f32 * kept_scale,
            };
            scratch.push(partials);
            longest_result = longest_result.max(len);
            Result::Ok(args)
        };
        *job_args = JobArgs {
            x: gpu.address(&job.x)?,
            by_row: part_args(&job.by_row, columns, rows, slices)?,
            by_column: part_args(&job.by_column, rows, columns, bands)?,
            dropout: DropoutArgs::new(gpu, job.dropout)?,
            columns: columns as u32,
            rank: RANK.min(rank - start) as u32,
            first_slice: first_slice as u32,
            slices: slices as u32,
        };
        first_slice += slices;
    }

    let dtype = first.dtype().as_str();
    let products = grid_of(all_slices, bands);
    // SAFETY: each x is dense and aligned, the factors have been checked against it, and the partial
    // sums have room for every slice and band.
    unsafe { gpu.launch(&MODULE, &format!("{kernel}_{dtype}"), products, &args) }?;
    let finish = grid_of((longest_result * RANK).div_ceil(THREADS), 2 * pieces.len());
    // SAFETY: the partial sums were just written, and the results have been checked against x.
    unsafe { gpu.launch(&MODULE, &format!("finish_{dtype}"), finish, &args) }
}

/// Returns `None` if the kernel does not take the terms.
pub fn try_expand(terms: &[DroppedTerm]) -> Result<Option<Tensor>> {
    let Some(first) = terms.first() else {
        return Ok(None);
    };
    let rows = first.left.dim(0)?;
    let columns = first.right.dim(0)?;
    let Some(gpu) = gpu_for(&first.left, [rows, columns]) else {
        return Ok(None);
    };
    let mut args = ThinArgs::default();
    for term in terms {
        let rank = term.left.dim(1)?;
        for start in (0..rank).step_by(RANK) {
            let Some(job) = args.jobs.get_mut(args.job_count as usize) else {
                return Ok(None);
            };
            job.by_column.factor = ThinMatrix::new(&gpu, &term.left, [rows, rank], start)?;
            job.by_row.factor = ThinMatrix::new(&gpu, &term.right, [columns, rank], start)?;
            job.dropout = DropoutArgs::new(&gpu, Some(term.dropout))?;
            job.columns = columns as u32;
            job.rank = RANK.min(rank - start) as u32;
            args.job_count += 1;
        }
    }
    let dtype = first.left.dtype();
    let sum = empty((rows, columns), dtype, first.left.device())?;
    args.sum = gpu.address(&sum)?;
    args.rows = rows as u32;
    let launch = grid_of(rows.div_ceil(STEP_ROWS), columns.div_ceil(SLICE_COLUMNS));
    // SAFETY: the factors have been checked against the sum's shape, whose rows are whole packs.
    unsafe {
        gpu.launch(
            &MODULE,
            &format!("expand_{}", dtype.as_str()),
            launch,
            &args,
        )
    }?;
    Ok(Some(sum))
}

fn grid_of(across: usize, down: usize) -> Launch {
    Launch {
        grid: (across, down),
        block: (THREADS, 1),
        shared_bytes: 0,
    }
}
