//! Attention for one query in each row, without a backward. It runs only on GPUs.

#[cfg(feature = "cuda")]
mod cuda;

use crate::kernels::has_tensor_cores;
use candle_core::{Result, Tensor};

/// One call of the kernel.
#[cfg_attr(not(feature = "cuda"), expect(dead_code))]
pub struct OneQuery {
    /// Dense `[batch, heads, size]`.
    pub q: Tensor,
    /// Views `[batch, kv_heads, keys, size]`, whose rows are contiguous and start on 16 bytes.
    pub keys_and_values: [Tensor; 2],
    /// Dense u8 `[batch, keys]`, in which 0 hides a key.
    pub key_mask: Option<Tensor>,
    /// Dense f32 `[heads]`.
    pub sinks: Option<Tensor>,
    pub scale: f32,
    pub cap: Option<f32>,
}

/// Whether the kernel can take these keys, `[batch, kv_heads, keys, size]`.
pub fn supports(keys: &Tensor) -> bool {
    let size = keys.dims()[3];
    has_tensor_cores(keys) && size <= 256 && size.is_multiple_of(8) && keys.elem_count() > 0
}

impl OneQuery {
    /// The result, which is like q.
    pub fn run(&self) -> Result<Tensor> {
        on_gpu!(self.q.device(), attend(self))
    }
}
