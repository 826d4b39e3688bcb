//! Launches the kernels of `cuda/attention/normed_rope.cu`.

use super::{Grads, NormedHeads, PACK};
use crate::kernels::Output;
use crate::kernels::attention::rope::cuda::Angles;
use crate::kernels::reduce::columns::cuda::Finish;
use crate::kernels::runtime::cuda::{Gpu, Launch, Module, dtype_code};
use crate::kernels::runtime::device::{empty, output_like};
use candle_core::{Result, Tensor};

const MODULE: Module = module!("attention/normed_rope");
const THREADS: usize = 256;

#[repr(C)]
struct Heads {
    x: u64,
    weight: u64,
    dy: u64,
    result: u64,
    heads: u32,
    eps: f32,
}

#[repr(C)]
struct NormedRopeArgs {
    tensors: [Heads; 2],
    angles: Angles,
    partials: u64,
    tokens: u32,
    size: u32,
    half: u32,
    dtype: u32,
    weight_dtype: u32,
}

impl NormedRopeArgs {
    fn new(gpu: &Gpu, [q, k]: &[NormedHeads; 2], results: &[Output; 2]) -> Result<Self> {
        let describe = |tensor: &NormedHeads, result: &Output| -> Result<Heads> {
            Ok(Heads {
                x: gpu.address(&tensor.x)?,
                weight: gpu.address(&tensor.weight)?,
                dy: 0,
                result: gpu.output_or_null(Some(result))?,
                heads: tensor.rope.rows_per_time as u32,
                eps: tensor.eps,
            })
        };
        let (batch, time, _) = q.x.dims3()?;
        Ok(Self {
            tensors: [describe(q, &results[0])?, describe(k, &results[1])?],
            angles: Angles::new(gpu, &q.rope)?,
            partials: 0,
            tokens: (batch * time) as u32,
            size: q.rope.size as u32,
            half: q.rope.half as u32,
            dtype: dtype_code(q.x.dtype()),
            weight_dtype: dtype_code(q.weight.dtype()),
        })
    }
}

fn new_results([q, k]: &[NormedHeads; 2]) -> Result<[Output; 2]> {
    let dtype = q.x.dtype();
    Ok([output_like(&q.x, dtype)?, output_like(&k.x, dtype)?])
}

/// A launch with threads for every head.
fn over_heads([q, k]: &[NormedHeads; 2]) -> Launch {
    let size = q.rope.size;
    let head_threads = (size / (2 * PACK)).next_power_of_two();
    let block_heads = THREADS / head_threads;
    let most_heads = q.x.elem_count().max(k.x.elem_count()) / size;
    Launch {
        grid: (most_heads.div_ceil(block_heads), 2),
        block: (head_threads, block_heads),
        shared_bytes: 0,
    }
}

pub fn forward(gpu: &Gpu, qk: &[NormedHeads; 2]) -> Result<[Output; 2]> {
    let results = new_results(qk)?;
    let args = NormedRopeArgs::new(gpu, qk, &results)?;
    // SAFETY: the tensors are dense and in whole packs, each weight is as wide as a head, and the f32
    // tables have a row for each token.
    unsafe { gpu.launch(&MODULE, "normed_rope", over_heads(qk), &args) }?;
    Ok(results)
}

pub fn backward(
    gpu: &Gpu,
    qk: &[NormedHeads; 2],
    dys: &[Tensor; 2],
    wants_dweight: bool,
) -> Result<Grads> {
    const BLOCKS_PER_MULTIPROCESSOR: usize = 4;
    let results = new_results(qk)?;
    let mut args = NormedRopeArgs::new(gpu, qk, &results)?;
    args.tensors[0].dy = gpu.address(&dys[0])?;
    args.tensors[1].dy = gpu.address(&dys[1])?;
    // Each block takes many heads in turn, so that there are few partial sums.
    let mut launch = over_heads(qk);
    let most_slices = BLOCKS_PER_MULTIPROCESSOR * gpu.multiprocessors()?;
    let slices = launch.grid.0.min(most_slices);
    launch.grid.0 = slices;

    let weight = &qk[0].weight;
    let size = weight.elem_count();
    let mut partials = None;
    if wants_dweight {
        partials = Some(gpu.scratch(slices * 2 * size * size_of::<f32>())?);
    }
    args.partials = partials.as_ref().map_or(0, |all| gpu.slice_address(all));
    // SAFETY: as in `forward`. Each gradient is dense and like its tensor, and any partial sums have
    // room for each block.
    unsafe { gpu.launch(&MODULE, "normed_rope_backward", launch, &args) }?;
    let dx = results.map(Output::into_tensor);
    if !wants_dweight {
        return Ok(Grads { dx, dweight: None });
    }

    let new_sums = || empty(size, weight.dtype(), weight.device());
    let dweight = [new_sums()?, new_sums()?];
    let finish = Finish {
        width: size,
        slices,
        partials: args.partials,
        sums: [gpu.address(&dweight[0])?, gpu.address(&dweight[1])?],
        dtype: args.weight_dtype,
    };
    // SAFETY: the partial sums were just written, and each gradient is as wide as a head.
    unsafe { finish.run(gpu, 2) }?;
    Ok(Grads {
        dx,
        dweight: Some(dweight),
    })
}
