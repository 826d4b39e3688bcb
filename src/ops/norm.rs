//! LayerNorm and RMSNorm as functions.

use super::fused::{Fused, affine};
use crate::autograd::{Wanted, attach, span};
use crate::device::check;
use crate::device::check::Pair;
use crate::kernels;
use crate::kernels::layout::broadcast::{Expression, Formula};
use crate::kernels::norm::layer_norm;
use crate::kernels::{Output, dense};
use candle_core::{DType, Module, Result, Tensor, bail};
use std::borrow::Cow;

/// LayerNorm over the last dimension: `candle_nn::ops::layer_norm`, with a backward.
pub fn layer_norm(xs: &Tensor, alpha: &Tensor, beta: &Tensor, eps: f32) -> Result<Tensor> {
    Norm::layer(eps.into())
        .affine(alpha, Some(beta))
        .forward(xs)
}

/// RMSNorm over the last dimension: `candle_nn::ops::rms_norm`, with a backward.
pub fn rms_norm(xs: &Tensor, alpha: &Tensor, eps: f32) -> Result<Tensor> {
    Norm::rms(eps.into()).affine(alpha, None).forward(xs)
}

/// Every form of the fused norms: with or without weight and bias, with a scale and a shift for each
/// sample, and with a residual added first.
///
/// The input may have any rank from 1 and any width. Weight and bias have the input's dtype, or
/// are both f32. The result has the input's dtype and is rounded once.
///
/// ```
/// # use candle_apex::ops::Norm;
/// # use candle_core::{Device, Module, Tensor};
/// let x = Tensor::new(&[[1f32, 2., 3., 4.]], &Device::Cpu)?;
/// let y = Norm::layer(1e-5).forward(&x)?;
/// let (normalized, stream) = Norm::rms(1e-5).forward_residual(&y, &x)?;
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Norm {
    centered: bool,
    eps: f64,
    weight: Option<Tensor>,
    bias: Option<Tensor>,
    /// The scale and the shift of each sample.
    modulation: Option<[Tensor; 2]>,
}

impl Norm {
    /// `(x − mean) / √(variance + eps)`, with no weight or bias.
    pub fn layer(eps: f64) -> Self {
        Self {
            centered: true,
            eps,
            weight: None,
            bias: None,
            modulation: None,
        }
    }

    /// `x / √(mean(x²) + eps)`, with no weight or bias.
    pub fn rms(eps: f64) -> Self {
        Self {
            centered: false,
            ..Self::layer(eps)
        }
    }

    /// Multiplies the result by `weight` and adds `bias`, each of shape `[width]`.
    #[must_use]
    pub fn affine(self, weight: &Tensor, bias: Option<&Tensor>) -> Self {
        Self {
            weight: Some(weight.clone()),
            bias: bias.cloned(),
            ..self
        }
    }

    /// Makes the result `norm · (1 + scale) + shift`, as in a diffusion transformer's adaptive norm.
    ///
    /// For an input `[batch, .., width]`, both are `[batch, width]`, with any sides of 1 between.
    /// They have the input's dtype, or are f32.
    #[must_use]
    pub fn modulate(self, scale: &Tensor, shift: &Tensor) -> Self {
        Self {
            modulation: Some([scale.clone(), shift.clone()]),
            ..self
        }
    }

    /// Returns `(norm(xs + residual), xs + residual)` from one pass: what a pre-norm block feeds to
    /// its next layer, and the residual stream that it carries on.
    pub fn forward_residual(&self, xs: &Tensor, residual: &Tensor) -> Result<(Tensor, Tensor)> {
        let norm = self.prepared(xs, Some(residual))?;
        let _span = span(self.name(), xs);
        let Computed { y, sum, saved, .. } = norm.run(xs, Some(residual))?;
        let Some(sum) = sum else {
            bail!("{}: the kernel gave no sum", self.name())
        };
        let weight = norm.weight.as_ref();
        let inputs = [Some(xs), Some(residual), weight, norm.bias.as_ref()];
        // Only the gradient of the sum depends on the weight.
        let reads_weight = xs.track_op() || residual.track_op();
        let reads = [if reads_weight { weight } else { None }];
        let [y, sum] = attach(&inputs, &reads, [y, sum], |[_, sum]| saved.backward(sum))?;
        Ok((y, sum))
    }

    /// [`forward_residual`](Self::forward_residual) of `xs · gate`, for a `gate` that broadcasts to
    /// the input, such as `[batch, 1, width]` or a layer scale `[width]`.
    pub fn forward_gated_residual(
        &self,
        xs: &Tensor,
        gate: &Tensor,
        residual: &Tensor,
    ) -> Result<(Tensor, Tensor)> {
        let norm = self.prepared(xs, Some(residual))?;
        if gate.broadcast_as(xs.shape()).is_err() {
            bail!(
                "{}: the gate has shape {:?}; it must broadcast to the input's, {:?}",
                self.name(),
                gate.dims(),
                xs.dims()
            );
        }
        Pair {
            op: self.name(),
            given: ("the gate", gate),
            like: ("the input", xs),
        }
        .same_dtype_or_f32()?
        .same_device()?;
        let _span = span(self.name(), xs);
        let sum =
            Expression::new(Formula::MulAdd, &[xs, gate, residual])?.contiguous(xs.dtype())?;
        let Computed { y, saved, .. } = norm.run(&sum, None)?;

        let weight = norm.weight.as_ref();
        let inputs = [
            Some(xs),
            Some(residual),
            weight,
            norm.bias.as_ref(),
            Some(gate),
        ];
        let reads = [Some(xs), Some(gate), weight];
        let x = xs.detach();
        let gate = gate.detach();
        let [y, sum] = attach(&inputs, &reads, [y, Output::take(sum)?], |[_, sum]| {
            let of_norm = saved.backward(sum);
            move |output_grads: &[Option<Tensor>], wanted: &Wanted| {
                let mut grads = of_norm(output_grads, wanted)?;
                let dsum = grads[0].take();
                // Each factor's gradient is that of the sum, times the other factor.
                let grad_of = |index: usize, factor: &Tensor, other: &Tensor| {
                    let Some(dsum) = dsum.as_ref().filter(|_| wanted[index]) else {
                        return Ok(None);
                    };
                    let terms = Expression::new(Formula::Mul, &[dsum, other])?;
                    terms.sum_to(factor.shape(), factor.dtype()).map(Some)
                };
                grads.push(grad_of(4, &gate, &x)?);
                grads[0] = grad_of(0, &x, &gate)?;
                Ok(grads)
            }
        })?;
        Ok((y, sum))
    }

    /// Checks the arguments, and folds any modulation into a weight and a bias for each sample. They
    /// are f32, since `1 + scale` would lose a small scale in a half type.
    fn prepared(&self, xs: &Tensor, residual: Option<&Tensor>) -> Result<Cow<'_, Self>> {
        self.check(xs, residual)?;
        let Some([scale, shift]) = &self.modulation else {
            return Ok(Cow::Borrowed(self));
        };
        let factor = self.per_sample("the scale", scale, 1.0, xs)?;
        let mut bias = self.per_sample("the shift", shift, 0.0, xs)?;
        if let Some(own_bias) = &self.bias {
            bias = factor.fused_mul_add(&own_bias.fused_to_dtype(DType::F32)?, &bias)?;
        }
        let weight = match &self.weight {
            Some(own_weight) => factor.fused_mul(&own_weight.fused_to_dtype(DType::F32)?)?,
            None => factor,
        };
        Ok(Cow::Owned(Self {
            weight: Some(weight),
            bias: Some(bias),
            modulation: None,
            ..*self
        }))
    }

    /// Checks a scale or a shift, and returns `values + offset` as f32 `[batch, width]`.
    fn per_sample(&self, name: &str, values: &Tensor, offset: f64, xs: &Tensor) -> Result<Tensor> {
        let op = self.name();
        let shape = match (xs.dims(), values.dims()) {
            (&[batch, .., width], [own_batch, between @ .., own_width])
                if [batch, width] == [*own_batch, *own_width]
                    && between.iter().all(|&side| side == 1) =>
            {
                (batch, width)
            }
            (input, own) => bail!(
                "{op}: {name} has shape {own:?} and the input {input:?}; they must be \
                 [batch, width] and [batch, .., width]"
            ),
        };
        Pair {
            op,
            given: (name, values),
            like: ("the input", xs),
        }
        .same_dtype_or_f32()?
        .same_device()?;
        affine(values, 1.0, offset, DType::F32)?.reshape(shape)
    }

    /// The weight and the eps, if this is an RMSNorm with a weight and nothing else. It checks them
    /// against `xs`.
    pub(super) fn as_plain_rms(&self, xs: &Tensor) -> Result<Option<(&Tensor, f32)>> {
        self.check(xs, None)?;
        let is_plain = !self.centered && self.bias.is_none() && self.modulation.is_none();
        let weight = self.weight.as_ref().filter(|_| is_plain);
        Ok(weight.map(|weight| (weight, self.eps as f32)))
    }

    fn name(&self) -> &'static str {
        if self.centered {
            "layer_norm"
        } else {
            "rms_norm"
        }
    }

    fn check(&self, xs: &Tensor, residual: Option<&Tensor>) -> Result<()> {
        let op = self.name();
        let like = ("the input", xs);
        kernels::check_supported(xs, format_args!("{op}: the input"))?;
        check::non_negative("the norm's eps", self.eps)?;
        let Some(&width) = xs.dims().last() else {
            bail!("{op}: the input is a scalar; it needs a last dimension to normalize")
        };
        if let Some(residual) = residual {
            Pair {
                op,
                given: ("the residual", residual),
                like,
            }
            .same_shape()?
            .same_dtype()?
            .same_device()?;
        }
        let Some(weight) = &self.weight else {
            return Ok(());
        };
        if weight.dims() != [width] {
            let has = weight.dims();
            let input = xs.dims();
            bail!(
                "{op}: the weight has shape {has:?}, but an input of shape {input:?} needs \
                 [{width}]"
            );
        }
        Pair {
            op,
            given: ("the weight", weight),
            like,
        }
        .same_dtype_or_f32()?
        .same_device()?;
        if let Some(bias) = &self.bias {
            Pair {
                op,
                given: ("the bias", bias),
                like: ("the weight", weight),
            }
            .same_shape()?
            .same_dtype()?
            .same_device()?;
        }
        Ok(())
    }

    /// Runs the kernel of a norm that is [`prepared`](Self::prepared), outside the graph.
    fn run(&self, xs: &Tensor, residual: Option<&Tensor>) -> Result<Computed> {
        let optional = |tensor: Option<&Tensor>| tensor.map(dense).transpose();
        let x = dense(xs)?;
        let residual = optional(residual)?;
        let weight = optional(self.weight.as_ref())?;
        let bias = optional(self.bias.as_ref())?;
        let out = layer_norm::forward(&layer_norm::Forward {
            x: &x,
            residual: residual.as_ref(),
            weight: weight.as_ref(),
            bias: bias.as_ref(),
            centered: self.centered,
            eps: self.eps as f32,
        })?;
        let saved = Saved {
            weight,
            stats: out.stats.into_tensor(),
            centered: self.centered,
        };
        Ok(Computed {
            x,
            y: out.y,
            sum: out.sum,
            saved,
        })
    }
}

impl Module for Norm {
    fn forward(&self, xs: &Tensor) -> Result<Tensor> {
        let norm = self.prepared(xs, None)?;
        let _span = span(self.name(), xs);
        let Computed { x, y, saved, .. } = norm.run(xs, None)?;
        let weight = norm.weight.as_ref();
        let inputs = [Some(xs), None, weight, norm.bias.as_ref()];
        // Only the input's gradient depends on the weight.
        let reads = [Some(xs), if xs.track_op() { weight } else { None }];
        let [y] = attach(&inputs, &reads, [y], |_| saved.backward(x))?;
        Ok(y)
    }
}

struct Computed {
    /// The input as the kernel read it: dense and detached.
    x: Tensor,
    y: Output,
    sum: Option<Output>,
    saved: Saved,
}

/// What backward needs, apart from the tensor that was normalized.
struct Saved {
    weight: Option<Tensor>,
    stats: Tensor,
    centered: bool,
}

impl Saved {
    /// The backward of normalizing `x`. It takes the gradients of `y` and of any sum, and gives
    /// those of the input, the residual, the weight and the bias.
    fn backward(self, x: Tensor) -> impl crate::autograd::Backward {
        move |output_grads: &[Option<Tensor>], wanted: &Wanted| {
            let dsum = output_grads.get(1).and_then(Option::as_ref);
            let Some(dy) = &output_grads[0] else {
                return Ok(vec![dsum.cloned(), dsum.cloned(), None, None]);
            };
            let dy = dense(dy)?;
            let dsum = dsum.map(dense).transpose()?;
            let grads = layer_norm::backward(&layer_norm::Backward {
                x: &x,
                dy: &dy,
                dsum: dsum.as_ref(),
                weight: self.weight.as_ref(),
                stats: &self.stats,
                centered: self.centered,
                wants_dweight: wanted[2],
                wants_dbias: wanted[3],
            })?;
            let dx = Some(grads.dx);
            Ok(vec![dx.clone(), dx, grads.dweight, grads.dbias])
        }
    }
}
