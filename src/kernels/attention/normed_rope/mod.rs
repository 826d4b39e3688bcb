//! An RMSNorm of each head and then rope, for q and k together. Only a GPU has this kernel, and it
//! has no backward.

#[cfg(feature = "cuda")]
pub mod cuda;

use super::rope::Rope;
use candle_core::{DType, Result, Tensor};

/// The neighbouring elements that a thread takes at a time.
const OWN: usize = 4;

/// q or k, with its norm and its rotation.
#[cfg_attr(not(feature = "cuda"), expect(dead_code))]
pub struct NormedHeads {
    /// Dense `[batch, time, heads·size]`.
    pub x: Tensor,
    /// Dense `[size]`.
    pub weight: Tensor,
    pub eps: f32,
    pub rope: Rope,
}

/// Whether the kernel can take `x` with this rotation.
pub fn supports(x: &Tensor, rope: &Rope) -> bool {
    const MAX_ELEMENTS: usize = 1 << 31;
    x.device().is_cuda()
        && (1..=MAX_ELEMENTS).contains(&x.elem_count())
        && !rope.interleaved
        && rope.cos.dtype() == DType::F32
        && rope.half > 0
        && rope.half.is_multiple_of(OWN)
        && rope.size.is_multiple_of(OWN)
}

/// The two tensors differ only in their numbers of heads.
pub fn normed_rope(qk: &[NormedHeads; 2]) -> Result<[Tensor; 2]> {
    on_gpu!(qk[0].x.device(), normed_rope(qk))
}
