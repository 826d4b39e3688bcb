use super::{Gpu, Launch, Module};
use crate::kernels::attention::Flash;
use crate::kernels::device::empty;
use crate::kernels::softmax::Scoring;
use candle_core::{DType, Result, Tensor};

const MODULE: Module = module!("attention");
const TILE: usize = 64;

#[repr(C)]
struct AttentionArgs {
    /// The address and three strides of q, k, v, out, dout, dq, dk and dv.
    views: [[u64; 4]; 8],
    lse: u64,
    offsets: u64,
    row_stats: u64,
    key_mask: u64,
    batches: u32,
    heads: u32,
    kv_heads: u32,
    size: u32,
    queries: i32,
    keys: i32,
    lead: i32,
    scale: f32,
}

/// They need the tensor cores of sm_80, and a build for that or later.
pub fn exists(gpu: &Gpu) -> Result<bool> {
    Ok(gpu.compiled_for(&MODULE, "probe")? >= 80)
}

impl AttentionArgs {
    fn new(gpu: &Gpu, scoring: &Scoring, tensors: &[&Tensor], lse: &Tensor) -> Result<Self> {
        let mut views = [[0; 4]; 8];
        for (view, tensor) in views.iter_mut().zip(tensors) {
            let stride = |dim: usize| tensor.stride()[dim] as u64;
            *view = [gpu.address(tensor)?, stride(0), stride(1), stride(2)];
        }
        // `supports` has seen to it that these fit.
        let ([batches, heads, queries, keys], (_, kv_heads, _, size)) =
            (scoring.shape.map(|n| n as i32), tensors[1].dims4()?);
        Ok(Self {
            views,
            lse: gpu.address(lse)?,
            offsets: gpu.address(&lse.get(1)?)?,
            row_stats: 0,
            key_mask: gpu.address_or_null(scoring.key_mask.as_ref())?,
            batches: batches as u32,
            heads: heads as u32,
            kv_heads: kv_heads as u32,
            size: size as u32,
            queries,
            keys,
            lead: if scoring.causal { keys - queries } else { keys },
            scale: scoring.scale,
        })
    }

    /// A block for each tile of `owned`, with shared memory for `tiles` tiles of the head's size.
    fn run(&self, gpu: &Gpu, pass: &str, owned: &Tensor, tiles: usize) -> Result<()> {
        // For aligning the tiles, and for two tiles' statistics.
        const EXTRA_BYTES: usize = 1024 + 2 * TILE * size_of::<[f32; 3]>();
        let (batches, heads, len, size) = owned.dims4()?;
        let panels = size.div_ceil(TILE);
        let shared_bytes = tiles * panels * TILE * TILE * 2 + EXTRA_BYTES;
        let launch = Launch { shared_bytes, ..Launch::linear(batches * heads * len.div_ceil(TILE), 128) };
        // SAFETY: the views have the sizes that the arguments give and are aligned to 16 bytes, being
        // of dense tensors with a head size that is a multiple of 8; the statistics cover whole tiles.
        unsafe { gpu.launch(&MODULE, &format!("{pass}_{}_{panels}", owned.dtype().as_str()), launch, self) }
    }
}

pub fn forward(gpu: &Gpu, scoring: &Scoring, [q, k, v]: &[Tensor; 3], out: &Tensor) -> Result<Tensor> {
    let [batches, heads, queries, _] = scoring.shape;
    // Each row's `lse`, and then each row's offset.
    let lse = empty((2, batches * heads * queries.next_multiple_of(TILE)), DType::F32, q.device())?;
    AttentionArgs::new(gpu, scoring, &[q, k, v, out], &lse)?.run(gpu, "forward", q, 5)?;
    Ok(lse)
}

pub fn backward(
    gpu: &Gpu,
    call: &Flash,
    lse: &Tensor,
    dout: &Tensor,
    [dq, dk, dv]: &[Tensor; 3],
) -> Result<()> {
    let ([q, k, v], row_stats) = (call.qkv, gpu.scratch(lse.dim(1)? * size_of::<[f32; 3]>())?);
    let args = AttentionArgs::new(gpu, call.scoring, &[q, k, v, call.out, dout, dq, dk, dv], lse)?;
    let args = AttentionArgs { row_stats: gpu.slice_address(&row_stats), ..args };
    args.run(gpu, "backward_queries", q, 6)?;
    args.run(gpu, "backward_keys", k, 6)
}
