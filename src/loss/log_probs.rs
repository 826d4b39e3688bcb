//! The log-probabilities of a linear layer's targets, without all its logits at once.
//!
//! Each target has a gradient of its own, which forward does not know. So backward needs the logits
//! again: it has kept some of them, and computes the others anew. The classes are taken a part at a
//! time, and not the rows, so that each row of the weight's gradient is written once.

use super::CrossEntropy;
use super::linear_cross_entropy::with_token_rows;
use crate::autograd::{Wanted, attach, span, wants_grad};
use crate::device::check;
use crate::kernels::index::indices::{IGNORED, with_checked};
use crate::kernels::loss::log_probs::{FIELDS, Part};
use crate::kernels::matmul::product::{multiply, narrowed, operand};
use crate::kernels::runtime::device::empty;
use crate::kernels::{Output, dense};
use crate::ops::Fused;
use crate::ops::linear::check_linear;
use crate::param::{Adapted, LayerPart, Marks};
use candle_core::{DType, Result, Tensor, bail};
use std::ops::Range;

const OP: &str = "log_probs";

/// The log-probability of each target, and each row's entropy, under the logits `xs · weightᵀ`.
///
/// It holds at most 1.5 GiB of logits and their gradients on a GPU, whatever the number of classes.
///
/// ```
/// use candle_apex::loss::LinearLogProbs;
/// # use candle_core::{DType, Device, Tensor};
/// # let weight = Tensor::zeros((10, 4), DType::F32, &Device::Cpu)?;
/// # let xs = Tensor::ones((2, 4), DType::F32, &Device::Cpu)?;
///
/// let targets = Tensor::new(&[7i64, -100], &Device::Cpu)?;
/// let op = LinearLogProbs::new().temperature(0.7).ignore_index(-100);
/// let (log_probs, _entropies) = op.forward(&xs, &weight, &targets)?;
/// assert_eq!(log_probs.to_vec1::<f32>()?, [-10f32.ln(), 0.0]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct LinearLogProbs {
    temperature: f64,
    soft_cap: Option<Tensor>,
    /// It checks the targets.
    cross_entropy: CrossEntropy,
}

impl Default for LinearLogProbs {
    fn default() -> Self {
        Self::new()
    }
}

impl LinearLogProbs {
    /// With a temperature of 1 and no cap.
    pub fn new() -> Self {
        Self {
            temperature: 1.0,
            soft_cap: None,
            cross_entropy: CrossEntropy::new(),
        }
    }

    setters! {
        /// The logits are divided by it, after any cap.
        temperature: f64,
    }

    /// Turns each logit into `cap · tanh(logit / cap)`. The cap is a positive number as f32 `[1]`, on
    /// the input's device, and gets no gradient.
    #[must_use]
    pub fn soft_cap(self, cap: &Tensor) -> Self {
        Self {
            soft_cap: Some(cap.detach()),
            ..self
        }
    }

    /// A target of this value gets a log-probability of 0.
    #[must_use]
    pub fn ignore_index(self, index: i64) -> Self {
        Self {
            cross_entropy: self.cross_entropy.ignore_index(index),
            ..self
        }
    }

    /// Takes `xs` as `[.., width]`, `weight` as `[classes, width]`, and integer `targets` `[..]`.
    /// Returns the log-probabilities and the entropies in nats, as f32 in the targets' shape. Both
    /// have gradients.
    pub fn forward(
        &self,
        xs: &Tensor,
        weight: &Tensor,
        targets: &Tensor,
    ) -> Result<(Tensor, Tensor)> {
        self.check_settings(xs)?;
        if let Some([wider_xs, wider_weight]) = with_token_rows(xs, weight)? {
            return self.forward(&wider_xs, &wider_weight, targets);
        }
        let _span = span("linear and log-probabilities", xs);
        // Under tensor parallelism, this rank's weight has only some of the classes.
        let split = Marks::of(weight).part;
        let weight = &match Adapted::find(weight) {
            Some(quantized) if quantized.adapter.is_none() => quantized.base(xs.dtype())?,
            _ => weight.clone(),
        };
        Adapted::refuse(OP, weight)?;
        let mut xs = xs.clone();
        if let Some(split) = &split {
            split.check_vocabulary(OP)?;
            xs = split.whole_input(&xs)?;
        }
        let (rows, width, own_classes) = check_linear(OP, &xs, weight, None)?;
        let classes = split.as_ref().map_or(own_classes, |split| split.total());
        let range = self.cross_entropy.check(&xs, classes, targets)?;
        if rows == 0 {
            let nothing = xs.fused_to_dtype(DType::F32)?.fused_sum(xs.rank() - 1)?;
            return Ok((nothing.clone(), nothing));
        }

        with_checked(targets, range, |checked| {
            if let Some(split) = &split {
                split.check_same("targets", &checked.indices)?;
            }
            let mut head = Head {
                x: operand(&xs)?.reshape((rows, width))?,
                weight: operand(weight)?,
                targets: checked.indices,
                settings: self.clone(),
                first_class: split.as_ref().map_or(0, |split| split.slice().range.start),
                kept_logits: Vec::new(),
            };
            let mut summaries = head.summarize(wants_grad(&xs) || wants_grad(weight))?;
            if let Some(split) = &split {
                let parts_of_ranks = split.sizes.iter().map(|&size| head.parts(size).len());
                summaries =
                    split
                        .peers()
                        .gather_parts(&summaries, 0, &Vec::from_iter(parts_of_ranks))?;
            }
            let totals = Totals::new(&summaries, &head.targets)?;
            let outputs = [
                Output::copy(&totals.log_probs.reshape(targets.shape())?)?,
                Output::copy(&totals.entropies.reshape(targets.shape())?)?,
            ];

            let dtype = xs.dtype();
            let input_shape = xs.shape().clone();
            let split = split.clone();
            let backward = move |grads: &[Option<Tensor>], wanted: &Wanted| {
                let upstream = totals.upstream(grads, split.as_deref())?;
                let [dx, dweight] = head.gradients(&upstream, wanted)?;
                Ok(vec![
                    dx.map(|dx| narrowed(dx, dtype)?.reshape(&input_shape))
                        .transpose()?,
                    dweight
                        .map(|dweight| narrowed(dweight, dtype))
                        .transpose()?,
                ])
            };
            let inputs = [Some(&xs), Some(weight)];
            let [log_probs, entropies] = attach(&inputs, &inputs, outputs, |_| backward)?;
            Ok((log_probs, entropies))
        })
    }

    fn check_settings(&self, xs: &Tensor) -> Result<()> {
        let temperature = self.temperature;
        let is_usable = temperature.is_finite() && temperature >= 1e-6;
        check::number(
            "log_probs: the temperature",
            temperature,
            "finite, from 1e-6 up",
            is_usable,
        )?;
        let Some(cap) = &self.soft_cap else {
            return Ok(());
        };
        if cap.dtype() != DType::F32 || cap.dims() != [1] {
            bail!(
                "{OP}: the soft cap is {} {:?}; it must be f32 [1]",
                cap.dtype().as_str(),
                cap.dims()
            );
        }
        check::same_device(
            OP,
            ("the soft cap", cap.device()),
            ("the input", xs.device()),
        )
    }
}

/// The layer's [`operand`]s and the checked targets.
struct Head {
    /// `[rows, width]`.
    x: Tensor,
    weight: Tensor,
    targets: Tensor,
    settings: LinearLogProbs,
    /// The class of the weight's first row.
    first_class: usize,
    /// The logits of the first parts.
    kept_logits: Vec<Tensor>,
}

impl Head {
    const KEPT_PARTS: usize = 4;

    /// Cuts a weight's rows into the parts whose logits exist at a time.
    fn parts(&self, classes: usize) -> Vec<Range<usize>> {
        const TILE: usize = 256;
        let part_bytes: usize = if self.x.device().is_cpu() {
            1 << 26
        } else {
            1 << 28
        };
        let column_bytes = self.x.dims()[0] * self.x.dtype().size_in_bytes();
        let len = (part_bytes / column_bytes / TILE).max(1) * TILE;
        let starts = (0..classes).step_by(len);
        starts
            .map(|start| start..classes.min(start + len))
            .collect()
    }

    fn weight_of(&self, part: &Range<usize>) -> Result<Tensor> {
        self.weight.narrow(0, part.start, part.len())
    }

    /// A part's logits, in rows that are padded to start on 16 bytes.
    fn logits(&self, part: &Range<usize>) -> Result<Tensor> {
        let shape = (self.x.dim(0)?, part.len().next_multiple_of(8));
        let padded = empty(shape, self.x.dtype(), self.x.device())?;
        let logits = padded.narrow(1, 0, part.len())?;
        multiply(&self.x, &self.weight_of(part)?.t()?, &logits, false)?;
        Ok(padded)
    }

    fn kernel_call<'a>(&'a self, part: &Range<usize>, logits: &'a Tensor) -> Part<'a> {
        Part {
            logits,
            classes: part.len(),
            first_class: self.first_class + part.start,
            targets: &self.targets,
            cap: self.settings.soft_cap.as_ref(),
            factor: self.settings.temperature.recip() as f32,
        }
    }

    /// The summaries of all parts, as `[parts, rows, FIELDS]`.
    fn summarize(&mut self, has_backward: bool) -> Result<Tensor> {
        let mut summaries = Vec::new();
        for part in self.parts(self.weight.dim(0)?) {
            let logits = self.logits(&part)?;
            summaries.push(self.kernel_call(&part, &logits).summarize()?);
            if has_backward && self.kept_logits.len() < Self::KEPT_PARTS {
                self.kept_logits.push(logits);
            }
        }
        Tensor::stack(&summaries, 0)
    }

    /// The gradients of the input and of the weight, where they are `wanted`.
    fn gradients(&self, upstream: &Tensor, wanted: &[bool]) -> Result<[Option<Tensor>; 2]> {
        let device = self.x.device();
        let dx = wanted[0]
            .then(|| empty(self.x.shape(), DType::F32, device))
            .transpose()?;
        let dweight = wanted[1]
            .then(|| empty(self.weight.shape(), self.x.dtype(), device))
            .transpose()?;
        for (index, part) in self.parts(self.weight.dim(0)?).iter().enumerate() {
            let logits = match self.kept_logits.get(index) {
                Some(logits) => logits.clone(),
                None => self.logits(part)?,
            };
            let padded = self.kernel_call(part, &logits).differentiate(upstream)?;
            let dlogits = padded.narrow(1, 0, part.len())?;
            if let Some(dx) = &dx {
                multiply(&dlogits, &self.weight_of(part)?, dx, index > 0)?;
            }
            if let Some(dweight) = &dweight {
                let rows = dweight.narrow(0, part.start, part.len())?;
                multiply(&dlogits.t()?, &self.x, &rows, false)?;
            }
        }
        Ok([dx, dweight])
    }
}

/// What the summaries of all parts add up to. Each tensor has an f32 number for each row.
struct Totals {
    log_probs: Tensor,
    entropies: Tensor,
    /// The logarithm of the sum of the exponentials of all scores.
    log_sums: Tensor,
    /// 1, or 0 for an ignored target.
    is_counted: Tensor,
}

impl Totals {
    fn new(summaries: &Tensor, targets: &Tensor) -> Result<Self> {
        let field = |index| summaries.narrow(2, index, 1)?.squeeze(2);
        let largest = field(0)?.fused_max(0)?;
        // Each part's sums are relative to its own largest score, which is this far below all.
        let drops = field(0)?.fused_sub(&largest)?;
        let shrinks = drops.fused_exp()?;
        let exponentials = field(1)?.fused_mul(&shrinks)?;
        let weighted = exponentials.fused_mul_add(&drops, &field(2)?.fused_mul(&shrinks)?)?;

        let sums = exponentials.fused_sum(0)?;
        let log_of_sums = sums.fused_log()?;
        let log_probs = field(3)?
            .fused_sum(0)?
            .fused_sub(&largest)?
            .fused_sub(&log_of_sums)?;
        let is_counted = targets.ne(IGNORED)?;
        Ok(Self {
            log_probs: is_counted.fused_where_cond(&log_probs, &log_probs.zeros_like()?)?,
            entropies: log_of_sums.fused_sub(&weighted.fused_sum(0)?.fused_div(&sums)?)?,
            log_sums: largest.fused_add(&log_of_sums)?,
            is_counted,
        })
    }

    /// What [`Part::differentiate`] takes, from the gradients of the op's two results.
    fn upstream(&self, grads: &[Option<Tensor>], split: Option<&LayerPart>) -> Result<Tensor> {
        let flat = |grad: &Option<Tensor>| match (grad, split) {
            // Every rank's results depend on this rank's logits.
            (Some(grad), Some(split)) => split.peers().all_reduce(&grad.detach().flatten_all()?),
            (Some(grad), None) => grad.detach().flatten_all(),
            (None, _) => self.log_sums.zeros_like(),
        };
        // An ignored target's gradient may be NaN, which a product with 0 would keep.
        let zeros = self.log_sums.zeros_like()?;
        let dlog_probs = self
            .is_counted
            .fused_where_cond(&flat(&grads[0])?, &zeros)?;
        let fields: [&Tensor; FIELDS] = [
            &self.log_sums,
            &self.entropies,
            &dlog_probs,
            &flat(&grads[1])?,
        ];
        dense(&Tensor::stack(&fields, 1)?)
    }
}
