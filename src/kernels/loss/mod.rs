//! The kernels of the losses.

pub mod cross_entropy;
pub mod log_probs;
pub mod pair_loss;
