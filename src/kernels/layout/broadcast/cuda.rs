//! Launches the kernels of `cuda/layout/broadcast.cu`, which explains how threads share a run.

use super::walk::{Axis, TARGET};
use super::{Job, Reducer};
use crate::kernels::runtime::cuda::{Gpu, Launch, Module, WARP, dtype_code};
use candle_core::{Result, Tensor, bail};

const MODULE: Module = module!("layout/broadcast");
const THREADS: usize = 256;
/// The elements that a thread takes at a time.
const PACK: usize = 8;
const MAX_AXES: usize = 8;
/// The place of the stride of the position within the run, after that of the target.
const POSITION: usize = TARGET + 1;
/// A thread of a reduction takes at least this many terms, if there are so many.
const MIN_TERMS: usize = 4;

#[derive(Default)]
#[repr(C)]
struct Axes {
    strides: [[usize; POSITION + 1]; MAX_AXES],
    sizes: [u32; MAX_AXES],
    rank: u32,
    length: u32,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Access {
    base: u64,
    step: usize,
    dtype: u32,
    is_packed: u32,
}

#[repr(C)]
struct BroadcastArgs {
    kept: Axes,
    reduced: Axes,
    tensors: [Access; POSITION],
    run_length: usize,
    run_step: usize,
    slice_stride: usize,
    formula: u32,
    numbers: [f32; 2],
    factor: f32,
    is_max: u32,
}

impl Axes {
    /// `position_stride` is 0 except for the run.
    fn push(&mut self, axis: &Axis, position_stride: usize) -> Result<()> {
        let rank = self.rank as usize;
        let length = (self.length as usize).saturating_mul(axis.size);
        if rank == MAX_AXES || length >= 1 << 31 {
            bail!(
                "a GPU takes a broadcast or a strided view of at most {MAX_AXES} dimensions and \
                 2^31 rows; make the tensors contiguous, or work in parts"
            );
        }
        self.strides[rank][..POSITION].copy_from_slice(&axis.strides);
        self.strides[rank][POSITION] = position_stride;
        self.sizes[rank] = axis.size as u32;
        self.rank += 1;
        self.length = length as u32;
        Ok(())
    }
}

/// The axes as the threads see them, with the run cut into packs.
struct Plan {
    kept: Axes,
    reduced: Axes,
    /// The distance in the run between two of a thread's elements.
    run_step: usize,
    kernel: &'static str,
    /// The threads of a block that take different results, and those that share one's terms.
    result_threads: usize,
    term_threads: usize,
}

impl Plan {
    fn new(job: &Job) -> Result<Self> {
        let run = job.walk.run();
        let packs = run.size.div_ceil(PACK);
        let has_whole_packs = run.size.is_multiple_of(PACK);
        let pack_distance = if has_whole_packs { PACK } else { 1 };
        let run_in_packs = Axis {
            size: packs,
            strides: run.strides.map(|stride| stride * pack_distance),
        };
        let mut axes = vec![(run_in_packs, pack_distance)];
        axes.extend(job.walk.axes[1..].iter().map(|&axis| (axis, 0)));
        let (_, terms) = job.walk.results_and_terms();
        let is_map = terms == 1 && job.factor == 1.0;
        if is_map && has_whole_packs {
            // Threads go along the axis in which a transposed operand is contiguous, or each would
            // load from another line.
            let is_transposed = |axis: &Axis| {
                (0..TARGET).any(|operand| run.strides[operand] > 1 && axis.strides[operand] == 1)
            };
            if let Some(place) = axes.iter().position(|(axis, _)| is_transposed(axis)) {
                axes[..=place].rotate_right(1);
            }
        }

        let no_axes = || Axes {
            length: 1,
            ..Axes::default()
        };
        let mut kept = no_axes();
        let mut reduced = no_axes();
        for (axis, position_stride) in axes {
            let list = if axis.is_reduced() {
                &mut reduced
            } else {
                &mut kept
            };
            list.push(&axis, position_stride)?;
        }

        let busy_threads = (reduced.length as usize)
            .div_ceil(MIN_TERMS)
            .next_power_of_two();
        let (kernel, most_term_threads) = if is_map {
            ("map", 1)
        } else if run.is_reduced() {
            ("reduce_rows", THREADS)
        } else {
            // A warp's results are neighbours, so that its loads are too.
            let neighbours = (kept.length as usize).next_power_of_two().min(WARP);
            ("reduce_columns", THREADS / neighbours)
        };
        let term_threads = busy_threads.min(most_term_threads);
        Ok(Self {
            kept,
            reduced,
            run_step: if has_whole_packs { 1 } else { packs },
            kernel,
            result_threads: THREADS / term_threads,
            term_threads,
        })
    }

    fn blocks(&self) -> usize {
        (self.kept.length as usize).div_ceil(self.result_threads)
    }
}

pub(super) fn slices(gpu: &Gpu, job: &Job) -> Result<usize> {
    const BLOCKS_PER_MULTIPROCESSOR: usize = 8;
    // A second launch costs about as much as this many terms of a thread.
    const TERMS_OF_A_LAUNCH: usize = 8;
    let plan = Plan::new(job)?;
    let thread_terms = plan.reduced.length as usize / plan.term_threads;
    if thread_terms <= TERMS_OF_A_LAUNCH {
        return Ok(1);
    }
    let wanted = BLOCKS_PER_MULTIPROCESSOR * gpu.multiprocessors()? / plan.blocks();
    Ok(wanted.clamp(1, thread_terms / MIN_TERMS))
}

pub(super) fn run(gpu: &Gpu, job: &Job, slices: usize, target: &Tensor) -> Result<()> {
    let plan = Plan::new(job)?;
    let run = job.walk.run();
    let expression = job.expression;
    let access = |slot: usize, tensor: &Tensor| -> Result<Access> {
        let base = gpu.address(tensor)?;
        let mut outer_strides = job.walk.axes[1..].iter().map(|axis| axis.strides[slot]);
        let is_packed = run.size.is_multiple_of(PACK)
            && run.strides[slot] == 1
            && base.is_multiple_of(16)
            && outer_strides.all(|stride| stride.is_multiple_of(PACK));
        Ok(Access {
            base,
            step: run.strides[slot] * plan.run_step,
            dtype: dtype_code(tensor.dtype()),
            is_packed: is_packed.into(),
        })
    };
    let mut tensors = [Access::default(); POSITION];
    for (slot, operand) in expression.operands.iter().enumerate() {
        tensors[slot] = access(slot, operand)?;
    }
    tensors[TARGET] = access(TARGET, target)?;

    // The threads along x go along the run.
    let block = if run.is_reduced() {
        (plan.term_threads, plan.result_threads)
    } else {
        (plan.result_threads, plan.term_threads)
    };
    let launch = Launch {
        grid: (plan.blocks(), slices),
        block,
        shared_bytes: 0,
    };
    let kernel = format!("{}_{}", plan.kernel, expression.operands.len());
    let args = BroadcastArgs {
        kept: plan.kept,
        reduced: plan.reduced,
        tensors,
        run_length: run.size,
        run_step: plan.run_step,
        slice_stride: target.elem_count() / slices,
        formula: expression.formula as u32,
        numbers: expression.numbers,
        factor: job.factor,
        is_max: (job.reducer == Reducer::Max).into(),
    };
    // SAFETY: the sizes and strides are the views' own, a tensor is packed only if all its packs are
    // aligned, and the target has room for the results of each slice.
    unsafe { gpu.launch(&MODULE, &kernel, launch, &args) }
}
