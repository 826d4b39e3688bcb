//! Launches the kernel of `cuda/attention/normed_rope.cu`.

use super::NormedHeads;
use crate::kernels::attention::rope::cuda::Angles;
use crate::kernels::runtime::cuda::{Gpu, Launch, Module, WARP, dtype_code};
use crate::kernels::runtime::device::empty;
use candle_core::{Result, Tensor};

const MODULE: Module = module!("attention/normed_rope");
const THREADS: usize = 128;

#[repr(C)]
struct Heads {
    x: u64,
    weight: u64,
    y: u64,
    heads: u32,
    weight_dtype: u32,
    eps: f32,
}

#[repr(C)]
struct NormedRopeArgs {
    tensors: [Heads; 2],
    angles: Angles,
    tokens: u32,
    size: u32,
    half: u32,
    dtype: u32,
}

pub fn normed_rope(gpu: &Gpu, [q, k]: &[NormedHeads; 2]) -> Result<[Tensor; 2]> {
    let output_for = |x: &Tensor| empty(x.shape(), x.dtype(), x.device());
    let outputs = [output_for(&q.x)?, output_for(&k.x)?];
    let describe = |tensor: &NormedHeads, output: &Tensor| -> Result<Heads> {
        Ok(Heads {
            x: gpu.address(&tensor.x)?,
            weight: gpu.address(&tensor.weight)?,
            y: gpu.address(output)?,
            heads: tensor.rope.rows_per_time as u32,
            weight_dtype: dtype_code(tensor.weight.dtype()),
            eps: tensor.eps,
        })
    };
    let (batch, time, _) = q.x.dims3()?;
    let args = NormedRopeArgs {
        tensors: [describe(q, &outputs[0])?, describe(k, &outputs[1])?],
        angles: Angles::new(gpu, &q.rope)?,
        tokens: (batch * time) as u32,
        size: q.rope.size as u32,
        half: q.rope.half as u32,
        dtype: dtype_code(q.x.dtype()),
    };
    let most_heads = q.x.elem_count().max(k.x.elem_count()) / q.rope.size;
    let launch = Launch {
        grid: (most_heads.div_ceil(THREADS / WARP), 2),
        block: (THREADS, 1),
        shared_bytes: 0,
    };
    // SAFETY: the tensors are dense and in whole packs, each weight is as wide as a head, and the f32
    // tables have a row for each token.
    unsafe { gpu.launch(&MODULE, "normed_rope", launch, &args) }?;
    Ok(outputs)
}
