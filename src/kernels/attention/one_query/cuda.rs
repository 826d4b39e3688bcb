//! Launches the kernels of `cuda/attention/one_query.cu`.

use super::OneQuery;
use crate::kernels::runtime::cuda::{Gpu, Launch, Module};
use crate::kernels::runtime::device::empty;
use candle_core::{Result, Tensor};

const MODULE: Module = module!("attention/one_query");

// These must agree with the kernels.
const THREADS: usize = 128;
const BLOCK_HEADS: usize = 8;
const TILE_KEYS: usize = 16;

#[repr(C)]
struct OneQueryArgs {
    q: u64,
    out: u64,
    tensors: [u64; 2],
    strides: [[usize; 3]; 2],
    key_mask: u64,
    sinks: u64,
    partials: u64,
    heads: u32,
    kv_heads: u32,
    size: u32,
    keys: u32,
    split_keys: u32,
    splits: u32,
    scale: f32,
    cap: f32,
}

/// The keys that one block takes. With few rows, they are split so that all of the GPU reads.
fn keys_in_split(keys: usize, blocks: usize, multiprocessors: usize) -> usize {
    // Fewer keys than this take less time than the launch that merges the splits.
    const MIN_KEYS: usize = 256;
    const MAX_SPLITS: usize = 64;
    let splits = (4 * multiprocessors / blocks).clamp(1, MAX_SPLITS);
    keys.div_ceil(splits)
        .max(MIN_KEYS)
        .next_multiple_of(TILE_KEYS)
}

pub fn attend(gpu: &Gpu, call: &OneQuery) -> Result<Tensor> {
    let [k, v] = &call.keys_and_values;
    let (batches, kv_heads, keys, size) = k.dims4()?;
    let heads = call.q.dim(1)?;
    let padded_size = size.next_power_of_two().max(64);
    let blocks = batches * kv_heads * (heads / kv_heads).div_ceil(BLOCK_HEADS);
    let split_keys = keys_in_split(keys, blocks, gpu.multiprocessors()?);
    let splits = keys.div_ceil(split_keys);

    let out = empty(call.q.shape(), call.q.dtype(), call.q.device())?;
    let partial_bytes = BLOCK_HEADS * (2 + padded_size) * size_of::<f32>();
    let partials = (splits > 1)
        .then(|| gpu.scratch(blocks * splits * partial_bytes))
        .transpose()?;
    let args = OneQueryArgs {
        q: gpu.address(&call.q)?,
        out: gpu.address(&out)?,
        tensors: [gpu.address(k)?, gpu.address(v)?],
        strides: [k, v].map(|view| std::array::from_fn(|axis| view.stride()[axis])),
        key_mask: gpu.address_or_null(call.key_mask.as_ref())?,
        sinks: gpu.address_or_null(call.sinks.as_ref())?,
        partials: partials
            .as_ref()
            .map_or(0, |partials| gpu.slice_address(partials)),
        heads: heads as u32,
        kv_heads: kv_heads as u32,
        size: size as u32,
        keys: keys as u32,
        split_keys: split_keys as u32,
        splits: splits as u32,
        scale: call.scale,
        cap: call.cap.unwrap_or(0.0),
    };
    let run = |kernel: &str, launch: Launch| {
        let name = format!("{kernel}_{}_{padded_size}", out.dtype().as_str());
        // SAFETY: the tensors have the sizes and strides that the arguments give, with rows that
        // start on 16 bytes. Each block has its partial result, if there are splits.
        unsafe { gpu.launch(&MODULE, &name, launch, &args) }
    };
    run(
        "attend",
        Launch {
            grid: (blocks, splits),
            ..Launch::linear(1, THREADS)
        },
    )?;
    if splits > 1 {
        run(
            "merge",
            Launch::linear(blocks, (BLOCK_HEADS * padded_size).min(1024)),
        )?;
    }
    Ok(out)
}
