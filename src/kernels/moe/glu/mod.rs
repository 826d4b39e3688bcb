//! The backward of the gated unit that [`GroupedProduct::glu`] applies. Like that, it runs only on
//! GPUs.
//!
//! [`GroupedProduct::glu`]: super::grouped::GroupedProduct::glu

#[cfg(feature = "cuda")]
mod cuda;

use crate::kernels::elementwise::pointwise::Glu;
use candle_core::{Result, Tensor};

pub struct GluGrads {
    pub dgate_up: Tensor,
    /// The gradient of each row's weight, in f32.
    pub drow_weights: Tensor,
    /// The forward result once more, if it was asked for.
    pub hidden: Option<Tensor>,
}

/// The tensors are dense, and those of the forward pass or in the shape of its result.
pub fn glu_backward(
    kind: Glu,
    gate_up: &Tensor,
    row_weights: &Tensor,
    dhidden: &Tensor,
    wants_hidden: bool,
) -> Result<GluGrads> {
    on_gpu!(
        gate_up.device(),
        glu_backward(kind, gate_up, row_weights, dhidden, wants_hidden)
    )
}
