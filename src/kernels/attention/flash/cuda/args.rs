//! The mirror of `cuda/attention/flash/args.cuh`.

use crate::kernels::IS_HOPPER;
use crate::kernels::attention::flash::{Flash, Sinks};
use crate::kernels::attention::rope::cuda::Angles;
use crate::kernels::attention::spans::cuda::VisibilityArgs;
use crate::kernels::dense;
use crate::kernels::elementwise::pointwise::cuda::DropoutArgs;
use crate::kernels::runtime::cuda::Gpu;
use crate::kernels::runtime::cuda::tensor_map::{TILE, TensorMap};
use candle_core::cuda::WrapErr;
use candle_core::{Result, Tensor};

const CHUNK_BYTES: usize = 16;

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct View {
    base: u64,
    /// The strides of the batch, the head and the time.
    strides: [u64; 3],
}

impl View {
    /// The strides are in elements. A side of 1 gets a stride of 0, so that it broadcasts.
    pub fn of(gpu: &Gpu, tensor: &Tensor) -> Result<Self> {
        let stride = |axis: usize| {
            if tensor.dims()[axis] == 1 {
                0
            } else {
                tensor.stride()[axis] as u64
            }
        };
        Ok(Self {
            base: gpu.address(tensor)?,
            strides: std::array::from_fn(stride),
        })
    }

    /// Describes a view of 2-byte elements to TMA, which lists the axes from the contiguous one
    /// outwards and takes no stride of 0.
    fn map(self, shape: &[usize]) -> Result<TensorMap> {
        let sides: [u64; 4] = std::array::from_fn(|axis| shape[3 - axis] as u64);
        let strides: [u64; 3] =
            std::array::from_fn(|axis| (2 * self.strides[2 - axis]).max(CHUNK_BYTES as u64));
        TensorMap::new(self.base, &sides, &strides, TILE)
    }
}

/// A mask whose rows are whole 16-byte chunks, which is what the kernels copy.
pub struct ChunkedMask {
    rows: Tensor,
    has_keys: bool,
}

impl ChunkedMask {
    /// Copies the mask only if its rows are not whole chunks already.
    pub fn of(mask: &Tensor, keys: usize) -> Result<Self> {
        let (batches, heads, queries, own_keys) = mask.dims4()?;
        let has_keys = own_keys == keys;
        let chunk_len = CHUNK_BYTES / mask.dtype().size_in_bytes();
        let padding = keys.next_multiple_of(chunk_len) - keys;
        let rows = if !has_keys {
            // The mask is the same for all keys, so rows of one tile serve every tile.
            mask.broadcast_as((batches, heads, queries, TILE))?
        } else if padding > 0 {
            mask.pad_with_zeros(3, 0, padding)?
        } else {
            mask.clone()
        };
        Ok(Self {
            rows: dense(&rows)?,
            has_keys,
        })
    }
}

#[derive(Default)]
#[repr(C)]
struct MaskArgs {
    rows: View,
    element_bytes: u32,
    has_keys: u32,
}

impl MaskArgs {
    fn new(gpu: &Gpu, mask: Option<&ChunkedMask>) -> Result<Self> {
        let Some(ChunkedMask { rows, has_keys }) = mask else {
            return Ok(Self::default());
        };
        let element_bytes = rows.dtype().size_in_bytes() as u32;
        let mut rows = View::of(gpu, rows)?;
        rows.strides = rows.strides.map(|stride| stride * u64::from(element_bytes));
        Ok(Self {
            rows,
            element_bytes,
            has_keys: (*has_keys).into(),
        })
    }
}

#[derive(Default)]
#[repr(C)]
pub struct AttentionArgs {
    maps: [TensorMap; 4],
    /// The views of q, k, v and dout.
    inputs: [View; 4],
    out: View,
    pub grads: [View; 3],
    lse: u64,
    offsets: u64,
    pub row_stats: u64,
    pub dscores: u64,
    sinks: SinkArgs,
    visibility: VisibilityArgs,
    mask: MaskArgs,
    dropout: DropoutArgs,
    pub angles: Angles,
    pub batches: u32,
    pub first_batch: u32,
    heads: u32,
    pub kv_heads: u32,
    pub kv_copies: u32,
    size: u32,
    scale: f32,
    cap: f32,
    pub slots: u32,
    pub section: u32,
}

impl AttentionArgs {
    /// `lse` is `[2, rows]`: each row's log-sum-exp, and then each row's offset.
    pub fn new(
        gpu: &Gpu,
        call: &Flash,
        dout: Option<&Tensor>,
        lse: &Tensor,
        mask: Option<&ChunkedMask>,
    ) -> Result<Self> {
        let scoring = call.scoring;
        let (_, kv_heads, _, size) = call.qkv[1].dims4()?;
        // `supports` has checked that the sizes fit in 32 bits.
        let mut args = Self {
            out: View::of(gpu, call.out)?,
            lse: gpu.address(lse)?,
            offsets: gpu.address(&lse.get(1)?)?,
            visibility: VisibilityArgs::new(gpu, &scoring.visibility)?,
            sinks: SinkArgs::new(gpu, scoring.sinks.as_ref())?,
            mask: MaskArgs::new(gpu, mask)?,
            dropout: DropoutArgs::new(gpu, scoring.dropout.as_ref())?,
            batches: scoring.batches as u32,
            heads: scoring.heads as u32,
            kv_heads: kv_heads as u32,
            kv_copies: 1,
            size: size as u32,
            scale: scoring.scale,
            cap: scoring.cap.unwrap_or(0.0),
            ..Self::default()
        };
        gpu.stream.context().bind_to_thread().w()?;
        for (index, input) in call.qkv.iter().chain(dout).enumerate() {
            args.inputs[index] = View::of(gpu, input)?;
            if IS_HOPPER {
                args.maps[index] = args.inputs[index].map(input.dims())?;
            }
        }
        Ok(args)
    }
}

/// The mirror of `Sinks` in `cuda/attention/sinks.cuh`.
#[derive(Default)]
#[repr(C)]
pub struct SinkArgs {
    scores: u64,
    shares: u64,
}

impl SinkArgs {
    pub fn new(gpu: &Gpu, sinks: Option<&Sinks>) -> Result<Self> {
        Ok(Self {
            scores: gpu.address_or_null(sinks.map(|sinks| &sinks.scores))?,
            shares: gpu.address_or_null(sinks.map(|sinks| &sinks.shares))?,
        })
    }
}
