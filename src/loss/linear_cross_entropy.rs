//! A linear layer and cross-entropy as one op, so that a language model never holds all its logits.
//!
//! The rows are taken a part at a time. Each part's logits are computed, turned into their gradient
//! in place, and at once multiplied into the gradients of the input, the weight and the bias. The
//! backward pass then only scales those.

use super::CrossEntropy;
use crate::autograd::{Sink, Wanted, attach, only, span, wants_grad};
use crate::kernels::Output;
use crate::kernels::elementwise::axpby::{Factors, Term, combine, combine_into};
use crate::kernels::index::indices::{Checked, with_checked};
use crate::kernels::loss::cross_entropy::{Grads, Rows, Share, mean, rows, shared_rows, summarize};
use crate::kernels::matmul::product::{Product, multiply, operand};
use crate::kernels::runtime::device::empty;
use crate::ops::Fused;
use crate::ops::linear::{check_linear, linear};
use crate::param::{Adapted, LayerPart, Marks};
use candle_core::{D, DType, Result, Tensor, bail};

impl CrossEntropy {
    /// The loss of the logits `xs · weightᵀ + bias`. At most 144 million logits exist at a time, or
    /// 530 million for a large weight.
    ///
    /// The gradients are worked out in the forward pass, while each part of the logits exists. So a
    /// call whose inputs want gradients costs three matrix products, even if no backward pass
    /// follows. Evaluate under [`no_grad`](crate::autograd::no_grad), where it costs one.
    ///
    /// With weights, or with another reduction than the mean, it makes all the logits at once.
    pub fn forward_linear(
        &self,
        xs: &Tensor,
        weight: &Tensor,
        bias: Option<&Tensor>,
        targets: &Tensor,
    ) -> Result<Tensor> {
        if let Some([wider_xs, wider_weight]) = with_token_rows(xs, weight)? {
            return self.forward_linear(&wider_xs, &wider_weight, bias, targets);
        }
        let _span = span("linear and cross_entropy", xs);
        Adapted::refuse("cross_entropy", weight)?;
        // Under tensor parallelism, this rank's weight has only some of the classes.
        let split = Marks::of(weight).part;
        if !self.weighting.is_plain_mean() || self.class_weights.is_some() {
            if split.is_some() {
                bail!(
                    "cross_entropy: with the classes split over ranks, `forward_linear` gives only the \
                     plain mean; for weights or another reduction, give the layer's logits to `forward`"
                );
            }
            return self.forward(&linear(xs, weight, bias, None)?, targets);
        }
        let xs = match &split {
            Some(split) => {
                split.check_vocabulary("cross_entropy")?;
                split.whole_input(xs)?
            }
            None => xs.clone(),
        };
        let (count, width, own_classes) = check_linear("cross_entropy", &xs, weight, bias)?;
        let classes = match &split {
            Some(split) => split.total(),
            None => own_classes,
        };
        let range = self.check(&xs, classes, targets)?;
        let dtype = xs.dtype();
        let weight_id = weight.id();
        // The logits' gradient is scaled up in f16, which would lose the small probabilities.
        let boost = if dtype == DType::F16 { 16384.0 } else { 1.0 };
        let head = Head {
            x: operand(&xs)?.reshape((count, width))?,
            weight: operand(weight)?,
            bias: bias.map(operand).transpose()?,
            split: split.as_deref(),
            smoothing: self.label_smoothing as f32,
            boost,
        };
        with_checked(targets, range, |Checked { indices, counted }| {
            if let Some(split) = &split {
                split.check_same("targets", &indices)?;
            }
            let sums = GradSums {
                input: new_sum(Some(&xs), count)?,
                weight: new_sum(Some(weight), count)?,
                bias: new_sum(bias, count)?,
            };
            let losses = head.run(&indices, &sums)?;
            let loss = Output::take(mean(&losses, &counted)?)?;

            let split = split.clone();
            let backward = move |grads: &[Option<Tensor>], wanted: &Wanted| {
                let sink = wanted.sink(weight_id)?;
                // Every rank's loss depends on this rank's logits.
                let upstream = match &split {
                    Some(split) => split.peers().all_reduce(only(grads)?)?,
                    None => only(grads)?.clone(),
                };
                let factor = upstream.div(&counted)?.to_dtype(DType::F64)?.reshape(1)?;
                sums.scaled(&factor, boost, dtype, sink)
            };
            let [loss] = attach(&[Some(&xs), Some(weight), bias], &[], [loss], |_| backward)?;
            Ok(loss)
        })
    }
}

/// If some rows of the `weight` are trained, an input and a plain weight that give the same logits.
/// The changes to the logits of those rows become a few more inputs of the layer.
pub(super) fn with_token_rows(xs: &Tensor, weight: &Tensor) -> Result<Option<[Tensor; 2]>> {
    let adapted = Adapted::claim_table(weight);
    let Some((adapter, rows)) = adapted.as_deref().and_then(Adapted::token_rows) else {
        return Ok(None);
    };
    let changes = linear(xs, &adapter.a.hand_out(), None, None)?;
    let wider_xs = Tensor::fused_cat(&[xs, &changes], D::Minus1)?;
    let wider_weight = Tensor::fused_cat(&[&rows.table, &adapter.b.hand_out()], 1)?;
    Ok(Some([wider_xs, wider_weight]))
}

/// The f32 gradients of the sum of the rows' losses, times the boost. Each is there if it is
/// wanted.
struct GradSums {
    input: Option<Tensor>,
    weight: Option<Tensor>,
    bias: Option<Tensor>,
}

/// Room for the f32 gradient of a tensor, if it wants one.
fn new_sum(tensor: Option<&Tensor>, rows: usize) -> Result<Option<Tensor>> {
    let Some(tensor) = tensor.filter(|tensor| wants_grad(tensor)) else {
        return Ok(None);
    };
    // With no rows, no product will write the sum.
    let sum = if rows == 0 {
        Tensor::zeros(tensor.shape(), DType::F32, tensor.device())?
    } else {
        empty(tensor.shape(), DType::F32, tensor.device())?
    };
    Ok(Some(sum))
}

impl GradSums {
    /// The gradients of the input, the weight and the bias in `dtype`: the sums times `factor`,
    /// which is one f64 on the device, and divided by `boost`. If the weight has a `sink`, its
    /// gradient goes there and is not returned.
    fn scaled(
        &self,
        factor: &Tensor,
        boost: f32,
        dtype: DType,
        sink: Option<Sink>,
    ) -> Result<Vec<Option<Tensor>>> {
        let factors = Factors {
            on_device: Some(factor),
            ..Factors::new(1.0 / f64::from(boost), 1.0)
        };
        let mut weight = self.weight.as_ref();
        if let Some(Sink { total, fresh }) = sink
            && let Some(sum) = weight.take()
        {
            combine_into(&total, sum, factors, !fresh)?;
        }

        // One launch scales all the others.
        let sums = [self.input.as_ref(), weight, self.bias.as_ref()];
        let mut terms = Vec::new();
        for sum in sums.into_iter().flatten() {
            terms.push(Term {
                x: sum.clone(),
                y: None,
                dtype,
            });
        }
        let (scaled, _) = combine(factor.device(), &terms, factors)?;
        let mut scaled = scaled.into_iter();
        let mut grads = Vec::new();
        for sum in sums {
            grads.push(if sum.is_some() { scaled.next() } else { None });
        }
        Ok(grads)
    }
}

/// The output layer's [`operand`]s, and the loss's settings.
struct Head<'a> {
    /// The layer's input, as `[rows, width]`.
    x: Tensor,
    weight: Tensor,
    bias: Option<Tensor>,
    split: Option<&'a LayerPart>,
    smoothing: f32,
    /// The factor of all gradients in the forward pass.
    boost: f32,
}

impl Head<'_> {
    /// The number of rows whose logits exist at a time.
    fn part_rows(&self, trains_weight: bool) -> Result<usize> {
        // At GPT-2's sizes, this makes the input's gradient one wave of tiles on an H100.
        const USUAL_LOGITS: usize = 144_000_000;
        const MAX_LOGITS: usize = 530_000_000;
        // The elements in one wave of a product's largest tiles on an H100.
        const WAVE: usize = 1 << 22;
        let (own_classes, width) = self.weight.dims2()?;
        // Ranks that share the classes must take the same rows at a time. The first rank has the
        // most classes.
        let classes = match self.split {
            Some(split) => split.sizes[0],
            None => own_classes,
        };
        let stride = classes.next_multiple_of(8);
        // Each part reads and writes the weight's f32 gradient, so a large weight needs large
        // parts.
        let logits = (2 * width * stride).clamp(USUAL_LOGITS, MAX_LOGITS);
        let mut rows = (logits / stride).max(1);
        // Without that gradient, more parts cost less than a last wave that is partly empty.
        let wave_rows = (WAVE / width.max(1)).max(1);
        if !trains_weight && rows > wave_rows {
            rows = rows / wave_rows * wave_rows;
        }
        Ok(if rows > 128 { rows / 128 * 128 } else { rows })
    }

    /// Returns each row's loss, and fills the `sums` that are there.
    fn run(&self, targets: &Tensor, sums: &GradSums) -> Result<Tensor> {
        let (count, width) = self.x.dims2()?;
        let classes = self.weight.dim(0)?;
        let dtype = self.x.dtype();
        let device = self.x.device();
        let has_sums = sums.input.is_some() || sums.weight.is_some() || sums.bias.is_some();
        // Tensor cores need rows that start on 16 bytes.
        let stride = classes.next_multiple_of(8);
        let part_rows = self.part_rows(sums.weight.is_some())?;
        let losses = empty(count, DType::F32, device)?;
        let buffer = empty((part_rows.min(count), stride), dtype, device)?;
        for start in (0..count).step_by(part_rows) {
            let len = part_rows.min(count - start);
            let x = self.x.narrow(0, start, len)?;
            let padded = buffer.narrow(0, 0, len)?;
            let logits = padded.narrow(1, 0, classes)?;
            Product {
                a: &x,
                b: &self.weight.t()?,
                bias: self.bias.as_ref(),
                accumulate: false,
                out: &logits,
            }
            .run()?;
            self.cross_entropy(&Rows {
                logits: &padded,
                classes,
                targets: &targets.narrow(0, start, len)?,
                smoothing: self.smoothing,
                losses: Some(&losses.narrow(0, start, len)?),
                grads: if has_sums {
                    Grads::InPlace(self.boost)
                } else {
                    Grads::None
                },
            })?;

            // The logits' gradient has taken their place.
            let dlogits = logits;
            if let Some(dx) = &sums.input {
                let dx = dx.reshape((count, width))?.narrow(0, start, len)?;
                multiply(&dlogits, &self.weight, &dx, false)?;
            }
            if let Some(dweight) = &sums.weight {
                multiply(&dlogits.t()?, &x, dweight, start > 0)?;
            }
            if let Some(dbias) = &sums.bias {
                let ones = Tensor::ones((1, len), dtype, device)?;
                multiply(&ones, &dlogits, &dbias.unsqueeze(0)?, start > 0)?;
            }
        }
        Ok(losses)
    }

    /// Runs the loss on one part. Ranks that share the classes exchange a summary of each row, and
    /// never their logits.
    fn cross_entropy(&self, call: &Rows) -> Result<()> {
        let Some(split) = self.split else {
            return rows(call);
        };
        let share = Share {
            rows: call,
            first: split.slice().range.start,
            all_classes: split.total(),
        };
        let own = summarize(&share)?;
        let rows_of_ranks = vec![own.dim(0)?; split.sizes.len()];
        let all = split.peers().gather_parts(&own, 0, &rows_of_ranks)?;
        shared_rows(&share, &all)
    }
}
