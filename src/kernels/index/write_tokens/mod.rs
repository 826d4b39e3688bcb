//! Writes one token into each row of two caches, in place.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;

use candle_core::{Result, Tensor};

/// A contiguous `cache`, `[rows, capacity, width]`, and its dense new `tokens`, `[rows, 1, width]`.
pub struct Write<'a> {
    pub cache: &'a Tensor,
    pub tokens: Tensor,
}

/// The `positions` are u32 `[rows]`, and have been checked against both capacities.
pub fn write_tokens(writes: &[Write; 2], positions: &Tensor) -> Result<()> {
    if positions.elem_count() == 0 {
        return Ok(());
    }
    on_device!(positions.device(), write_tokens(writes, positions))
}
