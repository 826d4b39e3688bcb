//! Log-probabilities and entropies from logits that exist only for a part of the classes at a time.
//!
//! A class's score is its logit after any soft cap, times a factor.

pub mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;

use crate::kernels::runtime::device::empty;
use candle_core::{DType, Result, Tensor};

/// The number of f32 values in a row's summary, and in what its backward takes.
pub const FIELDS: usize = 4;

/// The logits of some classes, for at least one row.
pub struct Part<'a> {
    /// Contiguous `[rows, stride]`, of which the first `classes` columns count. The stride is a
    /// multiple of 8.
    pub logits: &'a Tensor,
    pub classes: usize,
    pub first_class: usize,
    /// The class of each row among all classes, as a checked index.
    pub targets: &'a Tensor,
    /// The soft cap, as f32 `[1]`.
    pub cap: Option<&'a Tensor>,
    pub factor: f32,
}

impl Part<'_> {
    /// Gives `[rows, FIELDS]`. With each score less the row's largest as `s`, the fields are that
    /// largest score, the sum of `exp(s)`, the sum of `s · exp(s)`, and the target's score or else 0.
    pub fn summarize(&self) -> Result<Tensor> {
        let device = self.logits.device();
        let summaries = empty((self.logits.dim(0)?, FIELDS), DType::F32, device)?;
        on_device!(device, summarize(self, &summaries))?;
        Ok(summaries)
    }

    /// The logits' gradient, which is like them. The fields of `upstream` are the logarithm of the
    /// sum of all classes' exponentials, the entropy, and the gradients of the target's
    /// log-probability and of the entropy.
    pub fn differentiate(&self, upstream: &Tensor) -> Result<Tensor> {
        let device = self.logits.device();
        let grads = empty(self.logits.shape(), self.logits.dtype(), device)?;
        on_device!(device, differentiate(self, upstream, &grads))?;
        Ok(grads)
    }
}
