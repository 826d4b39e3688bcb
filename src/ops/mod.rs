//! Differentiable operations on f32, f16 and bf16 tensors, all of which accumulate in f32.
//!
//! Between two of these, a gradient is handed over as it is. Any stock op in between, even a reshape,
//! costs candle's zero-fill and add, so they take the shapes that their neighbours give.

mod attention;
pub(crate) mod embedding;
pub(crate) mod linear;
mod matmul;
mod norm;
mod pointwise;
mod softmax;

pub use crate::kernels::pointwise::Gelu;
pub use attention::Attention;
pub use matmul::matmul;
pub use norm::{Norm, layer_norm, rms_norm};
pub use pointwise::{add, dropout, gelu, silu_mul, swiglu};
pub use softmax::softmax_last_dim;
