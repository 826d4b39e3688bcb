//! Cross-entropy from logits.

use super::reduction::{Weighting, weighting_setters};
use crate::autograd::{Wanted, attach, only, span};
use crate::device::check;
use crate::device::check::Pair;
use crate::kernels::index::indices::{Checked, Range, with_checked};
use crate::kernels::layout::channels::{order_last, to_last, view_first};
use crate::kernels::loss::cross_entropy::{Grads, Rows, mean, rows};
use crate::kernels::runtime::device::empty;
use crate::kernels::{self, Output, dense};
use candle_core::{DType, Result, Tensor, bail};

/// `candle_nn::loss::cross_entropy`, fused. The result is f32 whatever the logits are. See
/// [`CrossEntropy`].
pub fn cross_entropy(inp: &Tensor, target: &Tensor) -> Result<Tensor> {
    CrossEntropy::new().forward(inp, target)
}

/// The mean cross-entropy over the targets that are not ignored, as an f32 scalar. It is 0 if all
/// are ignored.
///
/// The targets are integers, and have the shape of the logits without their last dimension. A
/// target that is out of range is an error.
///
/// ```
/// # use candle_apex::loss::CrossEntropy;
/// # use candle_core::{DType, Device, Tensor};
/// let logits = Tensor::zeros((1, 3, 10), DType::BF16, &Device::Cpu)?;
/// let targets = Tensor::new(&[[7i64, -100, 2]], &Device::Cpu)?;
/// let criterion = CrossEntropy::new().ignore_index(-100).label_smoothing(0.1);
/// let loss = criterion.forward(&logits, &targets)?;
/// assert!((loss.to_scalar::<f32>()? - 10f32.ln()).abs() < 1e-6);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct CrossEntropy {
    pub(super) ignore_index: Option<i64>,
    pub(super) label_smoothing: f64,
    pub(super) class_weights: Option<Tensor>,
    pub(super) weighting: Weighting,
}

impl CrossEntropy {
    /// A loss with no ignored index and no smoothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Leaves out the rows with this target.
    #[must_use]
    pub fn ignore_index(self, index: i64) -> Self {
        Self {
            ignore_index: Some(index),
            ..self
        }
    }

    setters! {
        /// The fraction of each target that is spread over all classes, from 0 to 1.
        label_smoothing: f64,
    }

    weighting_setters!();

    /// Weighs each class, as PyTorch's `weight` does: a row counts by the weight of its target, in a
    /// mean's divisor too. The weights are `[classes]`.
    ///
    /// So each micro-batch and each replica has a divisor of its own, as in PyTorch. For a loss that
    /// is the same in any split, give each target's weight to [`sample_weights`](Self::sample_weights).
    #[must_use]
    pub fn class_weights(self, weights: &Tensor) -> Self {
        Self {
            class_weights: Some(weights.clone()),
            ..self
        }
    }

    /// The loss of logits of shape `[.., classes]`. The term of an ignored target is 0.
    pub fn forward(&self, logits: &Tensor, targets: &Tensor) -> Result<Tensor> {
        kernels::check_supported(logits, "cross_entropy: the input")?;
        let classes = logits.dims().last().copied().unwrap_or(0);
        if let Some(weights) = self.checked_class_weights(logits, classes)? {
            self.check_smoothing()?;
            return self.with_class_weights(logits, targets, &weights);
        }
        let _span = span("cross_entropy", logits);
        self.of_rows(logits, &dense(logits)?, targets, Ok)
    }

    /// The loss of logits `[batch, classes, ..]` and targets `[batch, ..]`, as in segmentation.
    pub fn forward_channels(&self, logits: &Tensor, targets: &Tensor) -> Result<Tensor> {
        kernels::check_supported(logits, "cross_entropy: the input")?;
        let fits = match (logits.dims(), targets.dims()) {
            ([batch, _, sides @ ..], [target_batch, target_sides @ ..]) => {
                batch == target_batch && sides == target_sides
            }
            _ => false,
        };
        if !fits {
            bail!(
                "cross_entropy: the input has shape {:?} and the targets {:?}; they must be \
                 [batch, classes, ..] and [batch, ..]",
                logits.dims(),
                targets.dims()
            );
        }
        if self.class_weights.is_some() {
            return self.forward(&logits.permute(order_last(logits.rank()))?, targets);
        }
        let _span = span("cross_entropy", logits);
        self.of_rows(logits, &to_last(logits)?, targets, |grad| view_first(&grad))
    }

    /// The loss of `values`, which are the logits made dense with their classes last. `restore`
    /// gives their gradient the logits' shape again.
    fn of_rows(
        &self,
        logits: &Tensor,
        values: &Tensor,
        targets: &Tensor,
        restore: fn(Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let classes = values.dims().last().copied().unwrap_or(0);
        let range = self.check(values, classes, targets)?;
        let smoothing = self.label_smoothing as f32;
        let shape = values.shape().clone();
        let x = values.reshape((targets.elem_count(), classes))?;
        with_checked(targets, range, |Checked { indices, counted }| {
            let losses = empty(indices.shape(), DType::F32, x.device())?;
            rows(&Rows {
                logits: &x,
                classes,
                targets: &indices,
                smoothing,
                losses: Some(&losses),
                grads: Grads::None,
            })?;
            let is_mean = self.weighting.is_plain_mean();
            let (loss, divisor) = if is_mean {
                (mean(&losses, &counted)?, Some(counted.clone()))
            } else {
                (losses.reshape(targets.shape())?, None)
            };
            let backward = move |grads: &[Option<Tensor>], _: &Wanted| {
                let out = empty(&shape, x.dtype(), x.device())?;
                let grads = Grads::Into {
                    out: &out,
                    upstream: &dense(only(grads)?)?,
                    counted: divisor.as_ref(),
                };
                rows(&Rows {
                    logits: &x,
                    classes,
                    targets: &indices,
                    smoothing,
                    losses: None,
                    grads,
                })?;
                Ok(vec![Some(restore(out)?)])
            };
            let [loss] = attach(
                &[Some(logits)],
                &[Some(logits)],
                [Output::take(loss)?],
                |_| backward,
            )?;
            if is_mean {
                return Ok(loss);
            }
            self.weighting.apply("cross_entropy", loss, Some(&counted))
        })
    }

    pub(super) fn check_smoothing(&self) -> Result<()> {
        let smoothing = self.label_smoothing;
        let is_valid = (0.0..=1.0).contains(&smoothing);
        check::number("label_smoothing", smoothing, "from 0 to 1", is_valid)
    }

    /// Checks the settings and the shapes, and returns the range that the targets must lie in.
    pub(super) fn check(&self, input: &Tensor, classes: usize, targets: &Tensor) -> Result<Range> {
        self.check_smoothing()?;
        let leading = input.dims().split_last().map(|(_, leading)| leading);
        if classes == 0 || leading != Some(targets.dims()) {
            bail!(
                "cross_entropy: the input has shape {:?}, the targets {:?}, and there are \
                 {classes} classes; give one target for each row, and at least one class",
                input.dims(),
                targets.dims()
            );
        }
        Pair {
            op: "cross_entropy",
            given: ("the target tensor", targets),
            like: ("the input", input),
        }
        .same_device()?;
        Ok(Range {
            what: "cross_entropy: the target",
            limit: classes,
            ignored: self.ignore_index,
            is_comparison: false,
        })
    }
}
