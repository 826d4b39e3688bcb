//! Losses whose terms each have one input and its target.

use super::reduction::{Weighting, weighting_setters};
use crate::autograd::{Wanted, attach, only, span};
use crate::device::check;
use crate::device::check::Pair;
use crate::kernels::index::indices::{Range, with_checked};
use crate::kernels::loss::pair_loss::{Kind, PairLoss};
use crate::kernels::{self, Output, dense};
use crate::ops::Fused;
use candle_core::{D, DType, Result, Tensor, bail};

/// The mean squared error. The target has the input's shape, and any dtype but f64.
pub fn mse(inp: &Tensor, target: &Tensor) -> Result<Tensor> {
    Elementwise::mse().forward(inp, target)
}

/// The mean absolute error.
pub fn l1(inp: &Tensor, target: &Tensor) -> Result<Tensor> {
    Elementwise::l1().forward(inp, target)
}

/// The mean Huber loss: half the squared error up to an error of `delta`, and linear beyond.
pub fn huber(inp: &Tensor, target: &Tensor, delta: f64) -> Result<Tensor> {
    Elementwise::huber(delta).forward(inp, target)
}

/// The binary cross-entropy of `sigmoid(inp)` against targets from 0 to 1. It is finite for any
/// finite logit.
pub fn binary_cross_entropy_with_logit(inp: &Tensor, target: &Tensor) -> Result<Tensor> {
    Elementwise::binary_cross_entropy_with_logit().forward(inp, target)
}

/// The Kullback-Leibler divergence `Σ target · (ln target − inp)` of each row, averaged over the rows.
/// `inp` has log-probabilities, and `target` probabilities. For a matrix it is PyTorch's `batchmean`.
pub fn kl_div(inp: &Tensor, target: &Tensor) -> Result<Tensor> {
    Elementwise::kl_div().forward(inp, target)
}

/// A loss that compares each element with its target, with a choice of weights and of reduction.
///
/// ```
/// # use candle_apex::loss::{Elementwise, Reduction};
/// # use candle_core::{Device, Tensor};
/// let predicted = Tensor::new(&[[1f32, 2.], [3., 4.]], &Device::Cpu)?;
/// let weights = Tensor::new(&[1f32, 0.5], &Device::Cpu)?;
/// let criterion = Elementwise::l1().sample_weights(&weights).reduction(Reduction::Sum);
/// let loss = criterion.forward(&predicted, &predicted.zeros_like()?)?;
/// assert_eq!(loss.to_scalar::<f32>()?, 6.5);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Elementwise {
    name: &'static str,
    kind: Kind,
    weighting: Weighting,
}

impl Elementwise {
    fn new(name: &'static str, kind: Kind) -> Self {
        let weighting = Weighting::default();
        Self {
            name,
            kind,
            weighting,
        }
    }

    /// The loss of [`mse`].
    pub fn mse() -> Self {
        Self::new("mse", Kind::Mse)
    }

    /// The loss of [`l1`].
    pub fn l1() -> Self {
        Self::new("l1", Kind::L1)
    }

    /// The loss of [`huber`].
    pub fn huber(delta: f64) -> Self {
        Self::new("huber", Kind::Huber(delta as f32))
    }

    /// The loss of [`binary_cross_entropy_with_logit`].
    pub fn binary_cross_entropy_with_logit() -> Self {
        Self::new("binary_cross_entropy_with_logit", Kind::Logistic)
    }

    /// The loss of [`kl_div`]. Each of its terms is the sum over a row.
    pub fn kl_div() -> Self {
        Self::new("kl_div", Kind::Kl)
    }

    weighting_setters!();

    /// The loss of an input and a target of its shape. An integer target is converted to f32.
    pub fn forward(&self, inp: &Tensor, target: &Tensor) -> Result<Tensor> {
        if let Kind::Huber(delta) = self.kind {
            check::positive("huber: delta", delta.into())?;
        }
        let target = float_target(self.name, inp, target)?;
        let has_row_terms = matches!(self.kind, Kind::Kl);
        if self.weighting.is_plain_mean() && !has_row_terms {
            return run(self.kind, inp, &target, true);
        }
        let mut terms = run(self.kind, inp, &target, false)?;
        if has_row_terms {
            terms = terms.fused_sum(D::Minus1)?;
        }
        self.weighting.apply(self.name, terms, None)
    }
}

/// The negative log-likelihood, from log-probabilities `[rows, classes]` and integer targets
/// `[rows]`.
pub fn nll(inp: &Tensor, target: &Tensor) -> Result<Tensor> {
    kernels::check_supported(inp, "nll: the input")?;
    Pair {
        op: "nll",
        given: ("the target tensor", target),
        like: ("the input", inp),
    }
    .same_device()?;
    let limit = match (inp.dims(), target.dims()) {
        (&[rows, classes], &[targets]) if rows == targets && classes > 0 => classes,
        (input, targets) => bail!(
            "nll: the input has shape {input:?} and the targets {targets:?}; they must be \
             [rows, classes] and [rows]"
        ),
    };
    let range = Range {
        what: "nll: the target",
        limit,
        ignored: None,
        is_comparison: false,
    };
    with_checked(target, range, |checked| {
        run(Kind::Nll, inp, &checked.indices, true)
    })
}

/// Checks a target that has the input's shape, and returns it as floats.
fn float_target(op: &str, inp: &Tensor, target: &Tensor) -> Result<Tensor> {
    kernels::check_supported(inp, format_args!("{op}: the input"))?;
    Pair {
        op,
        given: ("the target", target),
        like: ("the input", inp),
    }
    .same_shape()?
    .same_device()?;
    kernels::check_copyable(target, "a loss's target")?;
    let target = if target.dtype().is_int() {
        target.detach().to_dtype(DType::F32)?
    } else {
        target.clone()
    };
    kernels::check_supported(&target, format_args!("{op}: the target"))?;
    Ok(target)
}

/// The mean of the terms if `is_mean`, and else the terms.
fn run(kind: Kind, inp: &Tensor, target: &Tensor, is_mean: bool) -> Result<Tensor> {
    let _span = span("loss", inp);
    let loss = PairLoss {
        kind,
        input: dense(inp)?,
        target: dense(target)?,
        is_mean,
    };
    let inputs = [Some(inp), Some(target)];
    let result = Output::take(loss.forward()?)?;
    let backward = move |grads: &[Option<Tensor>], wanted: &Wanted| {
        let upstream = dense(only(grads)?)?;
        let grads = loss.backward(&upstream, [wanted[0], wanted[1]])?;
        Ok(grads.into())
    };
    let [result] = attach(&inputs, &inputs, [result], |_| backward)?;
    Ok(result)
}
