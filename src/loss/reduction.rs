//! How a loss's terms are weighted and added up.

use crate::device::check::Pair;
use crate::ops::Fused;
use candle_core::{DType, Result, Tensor, bail};

/// What a loss makes of its terms. The result is f32.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Reduction {
    /// Their mean, which is 0 if there are none.
    #[default]
    Mean,
    /// Their sum.
    Sum,
    /// The terms themselves, each in its place.
    None,
}

/// The settings that all losses share.
#[derive(Clone, Debug, Default)]
pub struct Weighting {
    pub reduction: Reduction,
    pub sample_weights: Option<Tensor>,
}

impl Weighting {
    /// Whether the loss is the mean of equal terms, which the kernels take without storing them.
    pub fn is_plain_mean(&self) -> bool {
        self.reduction == Reduction::Mean && self.sample_weights.is_none()
    }

    /// The loss of these f32 `terms`. A mean divides by the scalar `count`, or else by their number.
    pub fn apply(&self, op: &str, mut terms: Tensor, count: Option<&Tensor>) -> Result<Tensor> {
        if let Some(weights) = &self.sample_weights {
            terms = terms.fused_mul(&lined_up(op, weights, &terms)?)?;
        }
        match (self.reduction, count) {
            (Reduction::None, _) => Ok(terms),
            (Reduction::Mean, Some(count)) => terms.fused_sum_all()?.fused_div(count),
            (Reduction::Mean, None) if terms.elem_count() != 0 => terms.fused_mean_all(),
            _ => terms.fused_sum_all(),
        }
    }
}

/// The weights in f32, with a side of 1 for each of the terms' last dimensions that they lack.
fn lined_up(op: &str, weights: &Tensor, terms: &Tensor) -> Result<Tensor> {
    let pair = Pair {
        op,
        given: ("the tensor of sample weights", weights),
        like: ("the input", terms),
    };
    pair.same_device()?;
    let mut sides = weights.dims().iter().zip(terms.dims());
    if weights.rank() > terms.rank() || sides.any(|(&own, &side)| own != side && own != 1) {
        bail!(
            "{op}: the sample weights have shape {:?} and the terms {:?}; counted from the first, \
             the weights' sizes must be the terms' or 1",
            weights.dims(),
            terms.dims()
        );
    }
    let mut dims = weights.dims().to_vec();
    dims.resize(terms.rank(), 1);
    weights.fused_to_dtype(DType::F32)?.reshape(dims)
}

/// The two setters of a loss that has a field `weighting`.
macro_rules! weighting_setters {
    () => {
        /// Gives the sum of the terms, or each of them, in place of their mean.
        #[must_use]
        pub fn reduction(mut self, reduction: super::Reduction) -> Self {
            self.weighting.reduction = reduction;
            self
        }

        /// Multiplies each term by a weight. The weights line up with the terms' first dimensions,
        /// so `[batch]` has one for each sample. They do not change what a mean divides by.
        #[must_use]
        pub fn sample_weights(mut self, weights: &candle_core::Tensor) -> Self {
            self.weighting.sample_weights = Some(weights.clone());
            self
        }
    };
}
pub(super) use weighting_setters;
