//! Launches FlashAttention's kernels.

mod args;
mod key_copies;
mod plan;

use super::{Flash, FlashGrads, MAX_STORED_SCORES, Scoring};
use crate::kernels::attention::rope::cuda::Angles;
use crate::kernels::elementwise::pointwise;
use crate::kernels::layout::broadcast::{Expression, Reducer};
use crate::kernels::runtime::cuda::tensor_map::TILE;
use crate::kernels::runtime::cuda::{Gpu, Launch, Module};
use crate::kernels::runtime::device::empty;
pub use args::SinkArgs;
use args::{AttentionArgs, ChunkedMask, View};
use candle_core::{Context, DType, Result, Shape, Tensor};
use key_copies::KeyCopies;
use plan::{Kernel, Plan};

const MODULE: Module = module!("attention/flash");

const WARPGROUP_THREADS: usize = 128;

/// Whether this GPU can run the kernels. They need a build for sm_80 or newer, and enough shared
/// memory for their tiles.
pub fn fits(gpu: &Gpu, scoring: &Scoring, size: usize) -> Result<bool> {
    let max_shared_bytes = gpu.max_shared_bytes()?;
    for &kernel in Kernel::for_keys(size).iter().chain(&[Kernel::Queries]) {
        if Plan::new(kernel, scoring, size, max_shared_bytes).is_none() {
            return Ok(false);
        }
    }
    Ok(gpu.compiled_for(&MODULE, "probe")? >= 80)
}

pub fn forward(gpu: &Gpu, call: &Flash) -> Result<Tensor> {
    let [batches, heads, queries, _] = call.scoring.shape();
    let padded_rows = batches * heads * queries.next_multiple_of(TILE);
    let lse = empty((2, padded_rows), DType::F32, call.out.device())?;
    let mask = chunked_mask(call.scoring)?;
    let mut args = AttentionArgs::new(gpu, call, None, &lse, mask.as_ref())?;
    run(gpu, call, Kernel::Forward, &mut args)?;
    Ok(lse)
}

pub fn backward(gpu: &Gpu, call: &Flash, backward: &FlashGrads) -> Result<Option<Tensor>> {
    let &FlashGrads {
        lse,
        dout,
        grads,
        rope,
        mask_sides,
    } = backward;
    // The queries' kernel leaves three statistics of each row here for the keys' kernels.
    let row_stats = gpu.scratch(lse.dim(1)? * size_of::<[f32; 3]>())?;
    let mask = chunked_mask(call.scoring)?;
    let mut args = AttentionArgs::new(gpu, call, Some(dout), lse, mask.as_ref())?;
    args.row_stats = gpu.slice_address(&row_stats);
    if let Some(rope) = rope {
        args.angles = Angles::new(gpu, rope)?;
    }
    for (view, grad) in args.grads.iter_mut().zip(grads) {
        *view = View::of(gpu, grad)?;
    }
    let mut dmask = None;
    match mask_sides {
        Some(sides) => dmask = Some(run_with_mask_grad(gpu, call, sides, &mut args)?),
        None => run(gpu, call, Kernel::Queries, &mut args)?,
    }
    let copies = KeyCopies::plan(gpu, call.qkv, &mut args)?;
    for &kernel in Kernel::for_keys(dout.dim(3)?) {
        run(gpu, call, kernel, &mut args)?;
    }
    if let Some(copies) = copies {
        copies.sum(gpu)?;
    }
    Ok(dmask)
}

/// Runs the queries' backward kernel, which also stores the scores' gradient, and sums that to the
/// `sides` of the mask. It takes a few batches at a time, to bound the memory.
fn run_with_mask_grad(
    gpu: &Gpu,
    call: &Flash,
    sides: [usize; 4],
    args: &mut AttentionArgs,
) -> Result<Tensor> {
    let [batches, heads, queries, keys] = call.scoring.shape();
    let [padded_queries, padded_keys] = [queries, keys].map(|len| len.next_multiple_of(TILE));
    let at_once = (MAX_STORED_SCORES / (heads * padded_queries * padded_keys)).max(1);
    let visibility = &call.scoring.visibility;
    let skips_tiles =
        visibility.window.is_some() || visibility.key_mask.is_some() || visibility.runs.is_some();

    let mut sums: Vec<Tensor> = Vec::new();
    for first in (0..batches).step_by(at_once) {
        let count = at_once.min(batches - first);
        let dscores = empty(
            (count, heads, padded_queries, padded_keys),
            call.out.dtype(),
            call.out.device(),
        )?;
        if skips_tiles {
            dscores.zero_set()?;
        }
        args.dscores = gpu.address(&dscores)?;
        args.first_batch = first as u32;
        args.batches = count as u32;
        run(gpu, call, Kernel::Queries, args)?;

        let mut shape = sides;
        shape[0] = shape[0].min(count);
        let dscores = Expression::of(&dscores.narrow(2, 0, queries)?.narrow(3, 0, keys)?)?;
        let mut sum = dscores.reduce(Reducer::Sum, &Shape::from(&shape), 1.0, DType::F32)?;
        if sides[0] == 1
            && let Some(earlier) = sums.pop()
        {
            sum = pointwise::add(&earlier, &sum)?.into_tensor();
        }
        sums.push(sum);
    }
    args.first_batch = 0;
    args.batches = batches as u32;
    Tensor::cat(&sums, 0)
}

fn chunked_mask(scoring: &Scoring) -> Result<Option<ChunkedMask>> {
    match &scoring.mask {
        Some(mask) => Ok(Some(ChunkedMask::of(mask, scoring.visibility.keys)?)),
        None => Ok(None),
    }
}

fn run(gpu: &Gpu, call: &Flash, kernel: Kernel, args: &mut AttentionArgs) -> Result<()> {
    let [q, k, _] = call.qkv;
    let owned = if kernel.owns_keys() { k } else { q };
    let (_, own_heads, len, size) = owned.dims4()?;
    let heads = own_heads * args.kv_copies as usize;
    let mut plan = Plan::new(kernel, call.scoring, size, gpu.max_shared_bytes()?)
        .context("attention's tiles do not fit this GPU's shared memory")?;
    // With few heads of keys, smaller blocks keep more of the GPU busy.
    let tiles = args.batches as usize * heads * len.div_ceil(TILE);
    if tiles <= gpu.multiprocessors()? {
        plan.warpgroups = 1;
    }
    args.slots = plan.slots as u32;
    // A section has as many heads as L2 holds, but enough that its last blocks do not leave the GPU
    // idle.
    args.section = ((1 << 23) / (len * size)).clamp(32, 128) as u32;

    let name = plan.kernel_name(owned.dtype().as_str());
    let blocks = args.batches as usize * heads * len.div_ceil(plan.warpgroups * TILE);
    let launch = Launch {
        shared_bytes: plan.shared_bytes(),
        ..Launch::linear(blocks, plan.warpgroups * WARPGROUP_THREADS)
    };
    // SAFETY: the views have the sizes that the arguments give, and their rows are aligned to 16
    // bytes. The statistics cover whole tiles, as does any room for the scores' gradient. The
    // mask's rows are whole chunks, and any angles cover all rows.
    unsafe { gpu.launch(&MODULE, &name, launch, args) }
}
