//! An RMSNorm of each head and then rope, for q and k together. Only a GPU has these kernels.

#[cfg(feature = "cuda")]
pub mod cuda;

use super::rope::Rope;
use crate::kernels::Output;
use candle_core::{DType, Result, Tensor};

/// A thread has two packs of this many neighbouring elements.
const PACK: usize = 8;

/// q or k, with its norm and its rotation.
pub struct NormedHeads {
    /// `[batch, time, heads·size]`.
    pub x: Tensor,
    /// `[size]`.
    pub weight: Tensor,
    pub eps: f32,
    pub rope: Rope,
}

/// The gradients for q and for k.
pub struct Grads {
    pub dx: [Tensor; 2],
    pub dweight: Option<[Tensor; 2]>,
}

/// Whether the kernels can take `x` with this rotation.
pub fn supports(x: &Tensor, rope: &Rope) -> bool {
    const MAX_ELEMENTS: usize = 1 << 31;
    // One warp must hold a head.
    const MAX_SIZE: usize = 32 * 2 * PACK;
    x.device().is_cuda()
        && (1..=MAX_ELEMENTS).contains(&x.elem_count())
        && !rope.interleaved
        && rope.cos.dtype() == DType::F32
        && rope.half > 0
        && rope.half.is_multiple_of(PACK)
        && rope.size.is_multiple_of(2 * PACK)
        && rope.size <= MAX_SIZE
}

/// All tensors are dense. q and k differ only in their numbers of heads, and their weights have one
/// dtype.
pub fn forward(qk: &[NormedHeads; 2]) -> Result<[Output; 2]> {
    on_gpu!(qk[0].x.device(), forward(qk))
}

/// Takes the dense gradients of the two results.
pub fn backward(qk: &[NormedHeads; 2], dys: &[Tensor; 2], wants_dweight: bool) -> Result<Grads> {
    on_gpu!(qk[0].x.device(), backward(qk, dys, wants_dweight))
}
