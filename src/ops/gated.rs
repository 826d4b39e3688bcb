//! The activations of gated MLPs.

use super::activation::{gelu, relu};
use super::fused::Fused;
use super::pointwise::{silu_mul, swiglu};
use crate::kernels::elementwise::pointwise::Gelu;
use candle_core::{D, Result, Tensor, bail};

/// How a gated MLP combines its two projections, `gate` and `up`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum GatedActivation {
    /// `silu(gate) · up`.
    Silu,
    /// `gelu(gate) · up`.
    Gelu(Gelu),
    /// `relu(gate) · up`.
    Relu,
    /// gpt-oss's `gate · sigmoid(alpha · gate) · (up + 1)`. In one joined projection, its gate and
    /// up columns alternate.
    Clamped {
        /// The slope of the sigmoid.
        alpha: f64,
        /// The gate is first held below this, and `up` within ± this.
        limit: f64,
    },
}

impl GatedActivation {
    /// Combines two tensors of one shape.
    pub fn apply(self, gate: &Tensor, up: &Tensor) -> Result<Tensor> {
        match self {
            Self::Silu => silu_mul(gate, up),
            Self::Gelu(form) => gelu(gate, form)?.fused_mul(up),
            Self::Relu => relu(gate)?.fused_mul(up),
            Self::Clamped { alpha, limit } => {
                let gate = gate.fused_clamp(f64::NEG_INFINITY, limit)?;
                let up = up.fused_clamp(-limit, limit)?;
                let sigmoid = gate.fused_affine(alpha, 0.0)?.fused_sigmoid()?;
                let shifted_up = up.fused_affine(1.0, 1.0)?;
                gate.fused_mul(&sigmoid)?.fused_mul(&shifted_up)
            }
        }
    }

    /// [`apply`](Self::apply) for the result of one projection, whose last dimension has the gate
    /// and then `up`.
    pub fn apply_joined(self, gate_up: &Tensor) -> Result<Tensor> {
        let width = gate_up.dim(D::Minus1)?;
        if !width.is_multiple_of(2) {
            bail!("GatedActivation: the joined projection is {width} wide; it must be even");
        }
        match self {
            Self::Silu => swiglu(gate_up),
            Self::Clamped { .. } => {
                let mut shape = gate_up.dims().to_vec();
                shape.pop();
                shape.extend([width / 2, 2]);
                let pairs = gate_up.fused_reshape(shape)?;
                let columns = pairs.fused_split(&[1, 1], D::Minus1)?;
                self.apply(&columns[0], &columns[1])?.squeeze(D::Minus1)
            }
            Self::Gelu(_) | Self::Relu => {
                let halves = gate_up.fused_split(&[width / 2; 2], D::Minus1)?;
                self.apply(&halves[0], &halves[1])
            }
        }
    }
}
