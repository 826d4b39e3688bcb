//! The gated delta rule on the tensor cores. `cuda/recurrent/delta_rule.cu` has the formulas.

#[cfg(feature = "cuda")]
mod cuda;

use crate::kernels::has_tensor_cores;
use candle_core::{Result, Tensor};

/// The inputs of a call, dense and in the shapes that `GatedDeltaRule::forward` takes. The gates and
/// the state are f32.
#[cfg_attr(not(feature = "cuda"), expect(dead_code))]
pub struct DeltaRule {
    pub q: Tensor,
    pub k: Tensor,
    pub v: Tensor,
    pub log_decay: Tensor,
    pub beta: Tensor,
    /// `None` for zeros.
    pub state: Option<Tensor>,
}

pub struct DeltaOutputs {
    pub out: Tensor,
    pub last_state: Tensor,
    /// What backward needs of each chunk, as bytes.
    pub chunks: Tensor,
}

pub struct DeltaGrads {
    /// The gradients of q and k have an entry for each value head, which the caller sums.
    pub dq: Tensor,
    pub dk: Tensor,
    pub dv: Tensor,
    pub dlog_decay: Tensor,
    pub dbeta: Tensor,
    /// It is there if the call had a state.
    pub dstate: Option<Tensor>,
}

/// Whether the kernels can take these tensors, which are not empty.
pub fn supports(q: &Tensor, k: &Tensor, v: &Tensor) -> bool {
    // The kernels count a chunk's elements, and the chunks of all heads, in 32 bits.
    const MAX_HEADS: usize = 1 << 16;
    const MAX_TOKENS_OF_HEADS: usize = 1 << 29;
    let fits = |size: usize| size <= 128 && size.is_multiple_of(8);
    has_tensor_cores(v)
        && q.dtype() == v.dtype()
        && k.dtype() == v.dtype()
        && fits(q.dims()[3])
        && fits(v.dims()[3])
        && v.dims()[2] <= MAX_HEADS
        && v.elem_count() / v.dims()[3] <= MAX_TOKENS_OF_HEADS
}

impl DeltaRule {
    pub fn forward(&self) -> Result<DeltaOutputs> {
        on_gpu!(self.v.device(), forward(self))
    }

    /// Takes forward's `chunks`, and the dense gradients of its result and of its last state.
    pub fn backward(
        &self,
        chunks: &Tensor,
        dout: &Tensor,
        dlast_state: Option<&Tensor>,
    ) -> Result<DeltaGrads> {
        on_gpu!(self.v.device(), backward(self, chunks, dout, dlast_state))
    }
}
