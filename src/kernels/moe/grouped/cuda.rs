//! Launches the kernels of `cuda/moe/grouped.cu`, or those of `grouped_plain.cu` where the tensor
//! cores cannot take the operands.

use super::{Direction, GluOutputs, GroupedProduct, RowOperand, suits_tensor_cores};
use crate::kernels::IS_HOPPER;
use crate::kernels::elementwise::pointwise::Glu;
use crate::kernels::moe::dispatch::Dispatch;
use crate::kernels::moe::dispatch::cuda::{BAND_ROWS, Schedule};
use crate::kernels::runtime::cuda::tensor_map::{TILE, TILE_BYTES};
use crate::kernels::runtime::cuda::{Gpu, Launch, Module, dtype_code};
use crate::kernels::runtime::device::empty;
use candle_core::{Context, Result, Tensor};

const TENSOR_CORES: Module = module!("moe/grouped");
const PLAIN: Module = module!("moe/grouped_plain");

// These must agree with the sources in `cuda/moe`.
const THREADS: usize = 384;
const WIDE_PANELS: usize = if IS_HOPPER { 4 } else { 2 };
const PLAIN_THREADS: usize = 256;
const PLAIN_SIDE: usize = 64;

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct RowArgs {
    values: u64,
    tokens: u64,
    width: u32,
}

impl RowArgs {
    fn new(gpu: &Gpu, operand: &RowOperand, dispatch: &Dispatch) -> Result<Self> {
        Ok(Self {
            values: gpu.address(&operand.values)?,
            tokens: gpu.address_or_null(operand.is_by_token.then_some(&dispatch.tokens))?,
            width: operand.width() as u32,
        })
    }
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct TermArgs {
    left: RowArgs,
    right: u64,
}

#[derive(Default)]
#[repr(C)]
struct ProductArgs {
    terms: [TermArgs; 2],
    bands: u64,
    band_count: u64,
    out: u64,
    hidden: u64,
    row_weights: u64,
    term_count: u32,
    columns: u32,
    scale: f32,
    is_backward: u32,
    dtype: u32,
    slots: u32,
}

impl ProductArgs {
    fn new(gpu: &Gpu, call: &GroupedProduct, out: Option<&Tensor>) -> Result<Self> {
        let schedule = schedule_of(call.dispatch)?;
        let mut args = Self {
            bands: gpu.address(&schedule.bands)?,
            band_count: gpu.address(&schedule.band_count)?,
            out: gpu.address_or_null(out)?,
            term_count: call.terms.len() as u32,
            columns: call.columns() as u32,
            scale: call.scale as f32,
            is_backward: (call.direction == Direction::Backward).into(),
            dtype: dtype_code(call.terms[0].stack.dtype()),
            ..Self::default()
        };
        for (index, term) in call.terms.iter().enumerate() {
            args.terms[index] = TermArgs {
                left: RowArgs::new(gpu, &term.left, call.dispatch)?,
                right: gpu.address(&term.stack)?,
            };
        }
        Ok(args)
    }
}

#[repr(C)]
struct OuterArgs {
    left: RowArgs,
    right: RowArgs,
    offsets: u64,
    by_size: u64,
    out: u64,
    groups: u32,
    dtype: u32,
    slots: u32,
}

fn schedule_of(dispatch: &Dispatch) -> Result<&Schedule> {
    let schedule = dispatch.schedule.as_ref();
    schedule.context("the picks were not sorted on a GPU")
}

/// How one of the tensor cores' kernels is launched.
struct Plan {
    name: String,
    slots: u32,
    launch: Launch,
}

impl Plan {
    /// `columns` is the width of the kernel's result.
    fn new(gpu: &Gpu, kernel: &str, columns: usize, like: &Tensor) -> Result<Self> {
        const MAX_SLOTS: usize = 8;
        const LEFT_TILES: usize = BAND_ROWS / TILE;
        // A kilobyte for alignment, and a tile through which each multiplying warpgroup stores.
        const OTHER_BYTES: usize = 1024 + LEFT_TILES * TILE_BYTES;

        let is_narrow = columns <= TILE;
        let suffix = if is_narrow { "narrow" } else { "wide" };
        let panels = if is_narrow { 1 } else { WIDE_PANELS };
        let slot_bytes = (LEFT_TILES + panels) * TILE_BYTES;
        let slots = ((gpu.max_shared_bytes()? - OTHER_BYTES) / slot_bytes).min(MAX_SLOTS);
        Ok(Self {
            name: format!("{kernel}_{suffix}_{}", like.dtype().as_str()),
            slots: slots as u32,
            launch: Launch {
                shared_bytes: OTHER_BYTES + slots * slot_bytes,
                ..Launch::linear(gpu.multiprocessors()?, THREADS)
            },
        })
    }
}

/// A launch with a block for each square of a result.
fn plain_launch(squares_down: usize, columns: usize) -> Launch {
    Launch {
        grid: (squares_down, columns.div_ceil(PLAIN_SIDE)),
        ..Launch::linear(1, PLAIN_THREADS)
    }
}

pub fn multiply(gpu: &Gpu, call: &GroupedProduct) -> Result<Tensor> {
    let stack = &call.terms[0].stack;
    let columns = call.columns();
    let shape = (call.dispatch.row_count(), columns);
    let out = empty(shape, stack.dtype(), stack.device())?;
    if out.elem_count() == 0 {
        return Ok(out);
    }
    let mut args = ProductArgs::new(gpu, call, Some(&out))?;
    let mut widths = vec![columns];
    widths.extend(call.terms.iter().map(|term| term.left.width()));
    if suits_tensor_cores(stack, &widths) {
        let kernel = match call.direction {
            Direction::Forward => "forward",
            Direction::Backward => "backward",
        };
        let plan = Plan::new(gpu, kernel, columns, stack)?;
        args.slots = plan.slots;
        // SAFETY: the tensors are dense, with rows of whole 16-byte chunks. The bands lie within
        // the rows, and name experts and tokens that exist.
        unsafe { gpu.launch(&TENSOR_CORES, &plan.name, plan.launch, &args) }?;
    } else {
        let max_bands = schedule_of(call.dispatch)?.bands.dim(0)?;
        let launch = plain_launch(max_bands * BAND_ROWS / PLAIN_SIDE, columns);
        // SAFETY: the tensors are dense. The bands lie within the rows, and name experts and tokens
        // that exist.
        unsafe { gpu.launch(&PLAIN, "product", launch, &args) }?;
    }
    Ok(out)
}

pub fn glu(
    gpu: &Gpu,
    call: &GroupedProduct,
    kind: Glu,
    row_weights: &Tensor,
    keeps_gate_up: bool,
) -> Result<GluOutputs> {
    let stack = &call.terms[0].stack;
    let result = |width| {
        empty(
            (call.dispatch.row_count(), width),
            stack.dtype(),
            stack.device(),
        )
    };
    let hidden = result(call.columns() / 2)?;
    let gate_up = keeps_gate_up.then(|| result(call.columns())).transpose()?;

    let kernel = if kind == Glu::Swiglu {
        "swiglu"
    } else {
        "geglu"
    };
    // A piece needs a panel of gate and one of up, so there is no narrow kernel.
    let plan = Plan::new(gpu, kernel, call.columns().max(2 * TILE), stack)?;
    let args = ProductArgs {
        hidden: gpu.address(&hidden)?,
        row_weights: gpu.address(row_weights)?,
        slots: plan.slots,
        ..ProductArgs::new(gpu, call, gate_up.as_ref())?
    };
    // SAFETY: as for `multiply`, and each row has a weight.
    unsafe { gpu.launch(&TENSOR_CORES, &plan.name, plan.launch, &args) }?;
    Ok(GluOutputs { hidden, gate_up })
}

pub fn outer_products(
    gpu: &Gpu,
    dispatch: &Dispatch,
    left: &RowOperand,
    right: &RowOperand,
) -> Result<Tensor> {
    let like = &left.values;
    let groups = dispatch.expert_count();
    let shape = (groups, left.width(), right.width());
    let out = empty(shape, like.dtype(), like.device())?;
    let mut args = OuterArgs {
        left: RowArgs::new(gpu, left, dispatch)?,
        right: RowArgs::new(gpu, right, dispatch)?,
        offsets: gpu.address(&dispatch.offsets)?,
        by_size: gpu.address(&schedule_of(dispatch)?.by_size)?,
        out: gpu.address(&out)?,
        groups: groups as u32,
        dtype: dtype_code(like.dtype()),
        slots: 0,
    };
    if suits_tensor_cores(like, &[left.width(), right.width()]) {
        let plan = Plan::new(gpu, "outer", right.width(), like)?;
        args.slots = plan.slots;
        // SAFETY: the tensors are dense, with rows of whole 16-byte chunks. The offsets lie within
        // the rows, whose tokens exist.
        unsafe { gpu.launch(&TENSOR_CORES, &plan.name, plan.launch, &args) }?;
    } else {
        let launch = plain_launch(groups * left.width().div_ceil(PLAIN_SIDE), right.width());
        // SAFETY: the tensors are dense. The offsets lie within the rows, whose tokens exist.
        unsafe { gpu.launch(&PLAIN, "outer", launch, &args) }?;
    }
    Ok(out)
}
