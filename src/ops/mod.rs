//! Differentiable operations on f32, f16 and bf16 tensors, all of which accumulate in f32.
//!
//! They mix with candle's own ops. Before one of these ops, or under `scaler.backward`, this crate
//! differentiates candle's ops too. Their forward pass stays candle's, which sums in the half type
//! and is often slower, above all on images whose channels are last. So [`Fused`] has the usual
//! ones as ops of this crate.
//!
//! Images are `[batch, channels, ..]`, in any layout. Ops on them return views whose channels are
//! last in memory.

pub(crate) mod activation;
mod attention;
mod cat;
mod causal_conv;
pub(crate) mod channel_norm;
pub(crate) mod conv;
mod delta_rule;
mod documents;
pub(crate) mod embedding;
pub(crate) mod fused;
mod gated;
pub(crate) mod grouped;
pub(crate) mod linear;
pub(crate) mod lookup;
mod matmul;
mod norm;
mod normed_rope;
mod pointwise;
mod resample;
pub(crate) mod rope;
mod sample;
mod sides;
mod softmax;
mod token_writer;

pub use crate::kernels::elementwise::pointwise::Gelu;
pub use activation::{gelu, leaky_relu, relu, sigmoid, silu, tanh};
pub use attention::Attention;
pub use cat::cat_channels;
pub(crate) use causal_conv::causal_conv_silu;
pub use conv::Conv;
pub use delta_rule::GatedDeltaRule;
pub use fused::Fused;
pub use gated::GatedActivation;
pub use matmul::matmul;
pub use norm::{Norm, layer_norm, rms_norm};
pub use pointwise::{add, dropout, silu_mul, swiglu};
pub use resample::{Interpolation, Pool, adaptive_avg_pool, adaptive_max_pool, upsample};
pub use sample::sample;
pub use sides::Sides;
pub use softmax::softmax_last_dim;
pub use token_writer::TokenWriter;
