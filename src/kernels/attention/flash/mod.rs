//! FlashAttention, which runs only on GPUs, and the description of what attention does to its
//! scores.

#[cfg(feature = "cuda")]
pub mod cuda;

use super::rope::Rope;
use super::spans::Visibility;
use crate::kernels::elementwise::random::Dropout;
use candle_core::{DType, Result, Tensor};

/// What is done to the scores `[batches, heads, queries, keys]`, in the order of the fields.
#[derive(Clone)]
pub struct Scoring {
    pub batches: usize,
    pub heads: usize,
    pub scale: f32,
    pub cap: Option<f32>,
    /// A dense mask with sides of 1 where it is broadcast. It is either bytes, of which 0 hides a
    /// score, or values to add, in f32 or the inputs' dtype.
    pub mask: Option<Tensor>,
    pub visibility: Visibility,
    pub sinks: Option<Sinks>,
    pub dropout: Option<Dropout>,
}

/// One more score in each softmax, whose value is zero.
#[derive(Clone)]
pub struct Sinks {
    /// The score of each head, as dense f32.
    pub scores: Tensor,
    /// Forward writes the sink's share of each softmax here, as f32 `[batches, heads, queries, 1]`.
    /// It starts as zeros, since a query that sees no key may be left out.
    pub shares: Tensor,
}

impl Scoring {
    pub fn shape(&self) -> [usize; 4] {
        [
            self.batches,
            self.heads,
            self.visibility.queries,
            self.visibility.keys,
        ]
    }
}

/// One call of the kernels. Its tensors are views `[batch, head, time, size]` whose last dimension
/// is contiguous.
#[cfg_attr(not(feature = "cuda"), expect(dead_code))]
pub struct Flash<'a> {
    pub scoring: &'a Scoring,
    pub qkv: &'a [Tensor; 3],
    /// The result, which forward writes and backward reads.
    pub out: &'a Tensor,
}

/// What backward is given, and what it writes.
#[cfg_attr(not(feature = "cuda"), expect(dead_code))]
pub struct FlashGrads<'a> {
    /// The rows' statistics, as forward returned them.
    pub lse: &'a Tensor,
    pub dout: &'a Tensor,
    /// The gradients of q, k and v, as views in their shapes.
    pub grads: &'a [Tensor; 3],
    /// A fusable rotation, through which the gradients of q and k are rotated back.
    pub rope: Option<&'a Rope>,
    /// The four sides of a mask whose gradient is wanted, if the kernels [give it](gives_mask_grad).
    pub mask_sides: Option<[usize; 4]>,
}

/// A mask's gradient is summed from that of the scores, of which about this many exist at a time.
const MAX_STORED_SCORES: usize = 1 << 28;

/// Whether the kernels give the gradient of a mask of `mask_len` elements.
///
/// They keep the scores' gradient only from before a soft cap. And they store it for a whole batch,
/// which for very long rows must not be far more than the mask itself takes.
pub fn gives_mask_grad(scoring: &Scoring, mask_len: usize) -> bool {
    let [_, heads, queries, keys] = scoring.shape();
    scoring.cap.is_none() && heads * queries * keys <= MAX_STORED_SCORES.max(mask_len)
}

/// Whether the kernels can take this. If not, attention runs as matrix products and a softmax.
pub fn supports(q: &Tensor, scoring: &Scoring) -> Result<bool> {
    let size = q.dim(3)?;
    let [batches, heads, queries, keys] = scoring.shape();
    // The kernels count rows in 32 bits.
    let rows = batches * heads * queries.max(keys);
    let is_suitable = q.dtype() != DType::F32
        && size.is_multiple_of(8)
        && (8..=256).contains(&size)
        && scoring.scale > 0.0
        && queries > 0
        && keys > 0
        && (1..1 << 29).contains(&rows);
    if !is_suitable {
        return Ok(false);
    }
    match q.device() {
        #[cfg(feature = "cuda")]
        candle_core::Device::Cuda(gpu) => {
            cuda::fits(&crate::kernels::runtime::cuda::Gpu::new(gpu), scoring, size)
        }
        _ => Ok(false),
    }
}

impl Flash<'_> {
    /// Writes `out`, and returns the statistics that backward needs of each row.
    pub fn forward(&self) -> Result<Tensor> {
        on_gpu!(self.out.device(), forward(self))
    }

    /// Writes the gradients of q, k and v. Returns that of the mask in f32, if it is wanted.
    pub fn backward(&self, grads: &FlashGrads) -> Result<Option<Tensor>> {
        on_gpu!(self.out.device(), backward(self, grads))
    }
}
