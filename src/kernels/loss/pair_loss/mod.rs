//! Losses whose terms each have one input and its target.

pub mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;

use crate::kernels::runtime::device::empty;
use candle_core::{DType, Result, Tensor};

#[derive(Clone, Copy, Debug)]
pub enum Kind {
    Mse,
    /// Huber's loss, with the error at which it turns from square to linear.
    Huber(f32),
    /// Binary cross-entropy of a logit.
    Logistic,
    /// The negative log-likelihood: minus the input at each row's target, which is a checked index.
    Nll,
    L1,
    /// A term of the Kullback-Leibler divergence, of a log-probability and a probability.
    Kl,
}

/// A loss and its dense tensors. Except for `Nll`, they are floats of one length.
pub struct PairLoss {
    pub kind: Kind,
    pub input: Tensor,
    pub target: Tensor,
    /// Whether the result is the mean of the terms, or else the terms themselves.
    pub is_mean: bool,
}

impl PairLoss {
    /// The factor that turns the sum into the mean. The mean of no terms is 0.
    pub(in crate::kernels) fn factor(&self) -> f64 {
        if !self.is_mean {
            return 1.0;
        }
        1.0 / self.target.elem_count().max(1) as f64
    }

    /// The length of the input's rows.
    pub(in crate::kernels) fn classes(&self) -> usize {
        self.input.elem_count() / self.target.elem_count().max(1)
    }

    /// The mean or the terms, in f32.
    pub fn forward(&self) -> Result<Tensor> {
        let dims = if self.is_mean { &[] } else { self.input.dims() };
        let result = empty(dims, DType::F32, self.input.device())?;
        on_device!(result.device(), forward(self, &result))?;
        Ok(result)
    }

    /// The gradients of the input and of the target, each if it is `wanted`. `upstream` is the
    /// gradient of the result.
    pub fn backward(&self, upstream: &Tensor, wanted: [bool; 2]) -> Result<[Option<Tensor>; 2]> {
        let mut grads = [None, None];
        for (index, tensor) in [&self.input, &self.target].into_iter().enumerate() {
            if wanted[index] {
                grads[index] = Some(empty(tensor.shape(), tensor.dtype(), tensor.device())?);
            }
        }
        if self.input.elem_count() != 0 {
            let targets = [grads[0].as_ref(), grads[1].as_ref()];
            on_device!(upstream.device(), backward(self, upstream, targets))?;
        }
        Ok(grads)
    }
}
