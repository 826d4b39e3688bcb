//! Functions of tensors.

pub use super::dropout::{Dropout, dropout};
pub use crate::ops::{layer_norm, leaky_relu, rms_norm, sigmoid, silu, softmax_last_dim, swiglu};
pub use crate::ops::{layer_norm as layer_norm_slow, rms_norm as rms_norm_slow};
pub use candle_nn::ops::*;

use crate::ops::fused::{self, Unary};
use crate::ops::{Attention, Fused};
use candle_core::shape::Dim;
use candle_core::{Result, Tensor};

/// The softmax along `dim`, summed in f32.
pub fn softmax<D: Dim>(xs: &Tensor, dim: D) -> Result<Tensor> {
    let dim = dim.to_index(xs.shape(), "softmax")?;
    let last = xs.rank() - 1;
    let probabilities = softmax_last_dim(&xs.transpose(dim, last)?)?;
    probabilities.transpose(dim, last)?.fused_contiguous()
}

/// The logarithm of the softmax along `dim`, summed in f32.
pub fn log_softmax<D: Dim>(xs: &Tensor, dim: D) -> Result<Tensor> {
    xs.fused_log_softmax(dim)
}

/// `x · tanh(softplus(x))`, whose gradient is finite for any finite input.
pub fn mish(xs: &Tensor) -> Result<Tensor> {
    fused::unary(Unary::MISH, xs)
}

/// [`Attention`] of `[batch, heads, time, size]`, on any device. A `softcapping` of 1 means none.
pub fn sdpa(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    mask: Option<&Tensor>,
    do_causal: bool,
    scale: f32,
    softcapping: f32,
) -> Result<Tensor> {
    let (_, heads, _, _) = q.dims4()?;
    let (_, kv_heads, _, _) = k.dims4()?;
    let mut attention = Attention::new(heads)
        .kv_heads(kv_heads)
        .causal(do_causal)
        .scale(scale.into());
    if let Some(mask) = mask {
        attention = attention.mask(mask);
    }
    if softcapping != 1.0 {
        attention = attention.soft_cap(softcapping.into());
    }
    attention.forward(q, k, v)
}
