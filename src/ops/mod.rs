//! Differentiable operations on f32, f16 and bf16 tensors, all of which accumulate in f32.

pub(crate) mod embedding;
pub(crate) mod matmul;
mod norm;

pub use matmul::matmul;
pub use norm::{Norm, layer_norm, rms_norm};
