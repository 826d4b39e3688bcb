//! Losses, summed in f32. Each function gives a mean, as an f32 scalar whatever its input's dtype is.
//! [`CrossEntropy`] and [`Elementwise`] also give sums, single terms, and weighted ones.

mod cross_entropy;
mod linear_cross_entropy;
mod log_probs;
mod pairs;
mod reduction;
mod soft_targets;

pub use cross_entropy::{CrossEntropy, cross_entropy};
pub use log_probs::LinearLogProbs;
pub use pairs::{Elementwise, binary_cross_entropy_with_logit, huber, kl_div, l1, mse, nll};
pub use reduction::Reduction;
