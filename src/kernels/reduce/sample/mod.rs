//! Draws a class for each row: the one whose score plus Gumbel noise is the largest.

pub mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;

use crate::kernels::elementwise::random::Stream;
use candle_core::{Result, Tensor};

/// The tensors are dense `[rows, classes]`, and not empty. The scores are f32.
pub struct Draws<'a> {
    pub logits: &'a Tensor,
    /// The factor of the logits.
    pub factor: f32,
    /// The scores, if they are not the logits times the factor.
    pub scores: Option<&'a Tensor>,
    /// The noise of each row, of which a class takes the word with its index. `None` for no noise.
    pub noise: Option<Vec<Stream>>,
}

impl Draws<'_> {
    /// Each row's class as u32, and its log-probability under the logits times the factor.
    pub fn run(&self) -> Result<(Tensor, Tensor)> {
        on_device!(self.logits.device(), sample(self))
    }
}
