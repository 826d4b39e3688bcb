//! Joins a few small matrices in one launch, where candle has a launch for each.

#[cfg(feature = "cuda")]
mod cuda;

use candle_core::{Result, Tensor};

const MAX_PARTS: usize = 6;
const PACK_BYTES: usize = 16;

/// The matrices, one below the other. They are dense, and alike but for their numbers of rows.
pub fn join_rows(parts: &[Tensor]) -> Result<Tensor> {
    const MAX_BYTES: usize = 1 << 30;
    let suits_the_kernel = |part: &Tensor| {
        let bytes = part.elem_count() * part.dtype().size_in_bytes();
        part.device().is_cuda()
            && bytes.is_multiple_of(PACK_BYTES)
            && (1..=MAX_BYTES).contains(&bytes)
    };
    if (2..=MAX_PARTS).contains(&parts.len()) && parts.iter().all(suits_the_kernel) {
        return on_gpu!(parts[0].device(), join_rows(parts));
    }
    Tensor::cat(parts, 0)
}
