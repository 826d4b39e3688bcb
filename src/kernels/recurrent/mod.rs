//! The kernels of Gated DeltaNet. They run only on GPUs. Elsewhere, and for sizes that they do not
//! take, `ops` composes the same results of other ops.

pub mod causal_conv;
pub mod delta_rule;
