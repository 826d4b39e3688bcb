//! Spreads the keys' backward over more blocks, where there are few heads of keys.
//!
//! A block walks all query heads that its keys serve. With few blocks, most of the GPU would wait for
//! those with the first keys, which every causal query sees. So each head of keys is taken several
//! times, for a share of its query heads each, and `cuda/attention/sum_copies.cu` adds up the results.

use super::args::{AttentionArgs, View};
use crate::kernels::runtime::cuda::tensor_map::TILE;
use crate::kernels::runtime::cuda::{Gpu, Launch, Module, dtype_code};
use crate::kernels::runtime::device::empty;
use candle_core::{Result, Tensor};

const MODULE: Module = module!("attention/sum_copies");

const THREADS: usize = 256;
const PACK: usize = 8;

#[repr(C)]
struct SumCopiesArgs {
    partials: u64,
    grads: [View; 2],
    batches: u32,
    kv_heads: u32,
    copies: u32,
    keys: u32,
    size: u32,
    dtype: u32,
}

pub struct KeyCopies {
    /// `[2, batches, kv_heads · copies, keys, size]`, for dk and then dv.
    partials: Tensor,
    args: SumCopiesArgs,
}

impl KeyCopies {
    /// Makes the keys' kernels write partial gradients, unless they have enough blocks already.
    pub fn plan(gpu: &Gpu, qkv: &[Tensor; 3], args: &mut AttentionArgs) -> Result<Option<Self>> {
        let [q, k, _] = qkv;
        let (batches, kv_heads, keys, size) = k.dims4()?;
        let copies = copy_count(gpu, q, k)?;
        if copies == 1 {
            return Ok(None);
        }
        let shape = (2, batches, kv_heads * copies, keys, size);
        let partials = empty(shape, k.dtype(), k.device())?;
        let sum_args = SumCopiesArgs {
            partials: gpu.address(&partials)?,
            grads: [args.grads[1], args.grads[2]],
            batches: batches as u32,
            kv_heads: kv_heads as u32,
            copies: copies as u32,
            keys: keys as u32,
            size: size as u32,
            dtype: dtype_code(k.dtype()),
        };
        args.grads[1] = View::of(gpu, &partials.get(0)?)?;
        args.grads[2] = View::of(gpu, &partials.get(1)?)?;
        args.kv_heads *= copies as u32;
        args.kv_copies = copies as u32;
        Ok(Some(Self {
            partials,
            args: sum_args,
        }))
    }

    /// Writes the gradients of the keys and values, once their kernels have been queued.
    pub fn sum(self, gpu: &Gpu) -> Result<()> {
        let (_, batches, _, keys, size) = self.partials.dims5()?;
        let launch = Launch {
            grid: (
                (keys * size).div_ceil(THREADS * PACK),
                2 * batches * self.args.kv_heads as usize,
            ),
            block: (THREADS, 1),
            shared_bytes: 0,
        };
        // SAFETY: the partial gradients and the views have the sizes that the arguments give, in
        // rows of whole packs. There are few tiles, so a head's elements count in 32 bits.
        unsafe { gpu.launch(&MODULE, "sum_copies", launch, &self.args) }
    }
}

/// The fewest copies that give the GPU about two waves of blocks, or else one for each query head.
fn copy_count(gpu: &Gpu, q: &Tensor, k: &Tensor) -> Result<usize> {
    /// Below this many tiles of queries for a tile of keys, the sum costs more than it saves.
    const MIN_STEPS: usize = 32;
    let (_, heads, queries, _) = q.dims4()?;
    let (batches, kv_heads, keys, size) = k.dims4()?;
    let served = heads / kv_heads;
    if served * queries.div_ceil(TILE) < MIN_STEPS {
        return Ok(1);
    }
    let tiles = batches * kv_heads * keys.div_ceil(TILE);
    let tiles_in_a_multiprocessor = if size <= TILE { 3 } else { 2 };
    let wave = tiles_in_a_multiprocessor * gpu.multiprocessors()?;
    let is_enough = |copies: usize| (tiles * copies) as f64 >= 1.9 * wave as f64;
    let mut divisors = (1..served).filter(|&copies| served.is_multiple_of(copies));
    Ok(divisors.find(|&copies| is_enough(copies)).unwrap_or(served))
}
