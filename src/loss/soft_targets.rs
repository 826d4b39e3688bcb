//! Cross-entropy against distributions, and with a weight for each class.

use super::CrossEntropy;
use crate::device::check::Pair;
use crate::kernels;
use crate::kernels::index::indices::with_checked;
use crate::ops::Fused;
use candle_core::{D, DType, Result, Tensor, bail};

const OP: &str = "cross_entropy";

impl CrossEntropy {
    /// The loss of logits `[.., classes]` against probabilities of the same shape, as mixup and
    /// distillation give. A mean divides by the number of rows, and no row is ignored.
    pub fn forward_soft(&self, logits: &Tensor, probabilities: &Tensor) -> Result<Tensor> {
        kernels::check_supported(logits, "cross_entropy: the input")?;
        kernels::check_supported(probabilities, "cross_entropy: the soft target")?;
        let pair = Pair {
            op: OP,
            given: ("the soft target", probabilities),
            like: ("the input", logits),
        };
        pair.same_shape()?.same_device()?;
        self.check_smoothing()?;
        let classes = logits.dim(D::Minus1)?;
        let spread = self.label_smoothing / classes.max(1) as f64;
        let mut shares = probabilities
            .fused_to_dtype(DType::F32)?
            .fused_affine(1.0 - self.label_smoothing, spread)?;
        if let Some(weights) = self.checked_class_weights(logits, classes)? {
            shares = shares.fused_mul(&weights)?;
        }
        self.weighting.apply(OP, surprise(logits, &shares)?, None)
    }

    /// The class weights in f32, if there are any.
    pub(super) fn checked_class_weights(
        &self,
        logits: &Tensor,
        classes: usize,
    ) -> Result<Option<Tensor>> {
        let Some(weights) = &self.class_weights else {
            return Ok(None);
        };
        let pair = Pair {
            op: OP,
            given: ("the tensor of class weights", weights),
            like: ("the input", logits),
        };
        pair.same_device()?;
        if weights.dims() != [classes] {
            bail!(
                "{OP}: the class weights have shape {:?}; with {classes} classes it must be [{classes}]",
                weights.dims()
            );
        }
        weights.fused_to_dtype(DType::F32).map(Some)
    }

    /// The loss of `logits`, `[.., classes]`, with f32 class `weights`. As in PyTorch, a mean divides
    /// by the sum of the targets' weights.
    pub(super) fn with_class_weights(
        &self,
        logits: &Tensor,
        targets: &Tensor,
        weights: &Tensor,
    ) -> Result<Tensor> {
        let mut unweighted = Self::new().reduction(super::Reduction::None);
        unweighted.ignore_index = self.ignore_index;
        let losses = unweighted.forward(logits, targets)?;

        // An ignored target is marked by an index above all classes, and takes the weight 0.
        let classes = weights.elem_count();
        let range = self.check(logits, classes, targets)?;
        let indexes = with_checked(targets, range, |checked| Ok(checked.indices))?;
        let counts = indexes
            .lt(classes as u32)?
            .to_dtype(DType::F32)?
            .reshape(targets.shape())?;
        let target_weights = weights
            .fused_index_select(&indexes.minimum(classes as u32 - 1)?, 0)?
            .reshape(targets.shape())?
            .fused_mul(&counts)?;

        let mut terms = losses.fused_mul(&target_weights)?;
        let smoothing = self.label_smoothing;
        if smoothing != 0.0 {
            let spread = weights.fused_affine(smoothing / classes as f64, 0.0)?;
            let kept = terms.fused_affine(1.0 - smoothing, 0.0)?;
            terms = surprise(logits, &spread)?.fused_mul_add(&counts, &kept)?;
        }
        // If no target has any weight, the loss is 0 and not NaN.
        let total = target_weights.fused_sum_all()?;
        let total = total
            .eq(0f32)?
            .fused_where_cond(&total.ones_like()?, &total)?;
        self.weighting.apply(OP, terms, Some(&total))
    }
}

/// `−Σ shares · log_softmax(logits)` for each row, in f32.
fn surprise(logits: &Tensor, shares: &Tensor) -> Result<Tensor> {
    let log_probabilities = logits
        .fused_to_dtype(DType::F32)?
        .fused_log_softmax(D::Minus1)?;
    let terms = log_probabilities.fused_mul(shares)?;
    terms.fused_sum(D::Minus1)?.fused_affine(-1.0, 0.0)
}
