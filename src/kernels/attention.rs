//! Attention in one kernel a pass, which GPUs have for the common cases.

use super::softmax::Scoring;
use candle_core::{DType, Result, Tensor};

/// `[batch, head, time, size]` views of dense tensors, with a contiguous last dimension.
pub struct Flash<'a> {
    pub scoring: &'a Scoring,
    pub qkv: &'a [Tensor; 3],
    /// Written by forward.
    pub out: &'a Tensor,
}

/// Whether the kernels can take this. If not, attention goes through matrix products and the softmax.
pub fn supports(q: &Tensor, scoring: &Scoring) -> Result<bool> {
    let (size, [batches, heads, queries, keys]) = (q.dims4()?.3, scoring.shape);
    let suits = q.dtype() != DType::F32
        && (size.is_multiple_of(8) && (8..=128).contains(&size))
        && (scoring.bias.is_none() && scoring.dropout.is_none() && scoring.scale > 0.0)
        && (queries.min(keys) > 0 && (1..1 << 29).contains(&(batches * heads * queries.max(keys))));
    match q.device() {
        #[cfg(feature = "cuda")]
        candle_core::Device::Cuda(gpu) if suits => {
            super::cuda::attention::exists(&super::cuda::Gpu::new(gpu))
        }
        device => Ok(suits && !device.is_cpu()),
    }
}

#[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
impl Flash<'_> {
    /// Returns what backward needs of each row.
    pub fn forward(&self) -> Result<Tensor> {
        let Self { scoring, qkv, out } = self;
        match out.device() {
            #[cfg(feature = "cuda")]
            candle_core::Device::Cuda(gpu) => {
                super::cuda::attention::forward(&super::cuda::Gpu::new(gpu), scoring, qkv, out)
            }
            other => Err(super::unsupported(other)),
        }
    }

    /// Writes `grads`, which are views like `qkv`.
    pub fn backward(&self, lse: &Tensor, dout: &Tensor, grads: &[Tensor; 3]) -> Result<()> {
        match self.out.device() {
            #[cfg(feature = "cuda")]
            candle_core::Device::Cuda(gpu) => {
                super::cuda::attention::backward(&super::cuda::Gpu::new(gpu), self, lse, dout, grads)
            }
            other => Err(super::unsupported(other)),
        }
    }
}
