//! A linear layer whose frozen weight has a low-rank adapter, is kept in NF4, or both.

use super::linear::check_linear;
use super::pointwise::draw_dropout;
use crate::autograd::{attach, only, span, wants_grad};
use crate::kernels::axpby::{Factors, combine_into};
use crate::kernels::device::empty;
use crate::kernels::matmul::{Product, narrowed, operand, product};
use crate::kernels::pointwise::{Op, map};
use crate::kernels::random::Dropout;
use crate::kernels::{Output, columns::bias_grad, dense};
use crate::param::{Adapted, Adapter};
use candle_core::{Context, DType, Result, Tensor};
use std::sync::Arc;

/// `xs · weightᵀ + bias + scale · dropout(xs) · aᵀ · bᵀ`.
///
/// The adapter's product is written first, and the frozen one adds to it. So no pass over the result is spent on the
/// sum, forward or backward. A quantized weight is expanded for each pass, and not kept.
pub fn adapted_linear(xs: &Tensor, layer: &Arc<Adapted>, bias: Option<&Tensor>) -> Result<Tensor> {
    let _span =
        span(if layer.adapter.is_some() { "linear with adapter" } else { "linear in NF4" }, &layer.handed);
    let (rows, in_dim, out_dim) = check_linear("linear", xs, &layer.handed, bias)?;
    let (dtype, in_shape) = (xs.dtype(), xs.shape().clone());
    let x = dense(xs)?.reshape((rows, in_dim))?;
    let (wide_x, wide_bias) = (operand(&x)?, bias.map(operand).transpose()?);
    let low_rank = layer.adapter.as_ref().map(|adapter| LowRank::new(adapter, &x, &wide_x)).transpose()?;
    let y = match &low_rank {
        Some(LowRank { hidden, b, .. }) => {
            let y = product(hidden, &operand(b)?.t()?, wide_bias.as_ref(), hidden.dtype())?;
            add_product(&wide_x, &layer.base(wide_x.dtype())?.t()?, y, dtype)?
        }
        None => product(&wide_x, &layer.base(wide_x.dtype())?.t()?, wide_bias.as_ref(), dtype)?,
    };
    let mut y = Output::take(y)?;
    y.shape = [&xs.dims()[..xs.rank() - 1], &[out_dim]].concat().into();

    let factors = layer.adapter.as_ref().map(|Adapter { a, b, .. }| [a.hand_out(), b.hand_out()]);
    let [a, b] = [0, 1].map(|index| factors.as_ref().map(|factors| &factors[index]));
    let base = layer.quantized.as_ref().map_or(&layer.handed, |quantized| &quantized.weight.codes);
    let reads = [a.is_some_and(wants_grad).then_some(xs), wants_grad(xs).then_some(base), a, b];
    let layer = layer.clone();
    let backward = move |grads: &[Option<Tensor>], wanted: &[bool]| {
        let dy = dense(only(grads)?)?.reshape((rows, out_dim))?;
        let dbias = wanted[1].then(|| bias_grad(&dy, None).map(|(_, dbias)| dbias)).transpose()?;
        let dy = operand(&dy)?;
        let [dx, da, db] = match &low_rank {
            Some(low_rank) => low_rank.backward(&dy, [wanted[0], wanted[2], wanted[3]], dtype)?,
            None => [None, None, None],
        };
        let dx = match dx {
            _ if !wanted[0] => None,
            Some(dx) => Some(add_product(&dy, &layer.base(dy.dtype())?, dx, dtype)?),
            None => Some(product(&dy, &layer.base(dy.dtype())?, None, dtype)?),
        };
        Ok(vec![dx.map(|dx| dx.reshape(&in_shape)).transpose()?, dbias, da, db])
    };
    attach(&[Some(xs), bias, a, b], &reads, [y], |_| backward).map(|[y]| y)
}

/// `out + a·b` of operands, in `dtype`.
fn add_product(a: &Tensor, b: &Tensor, out: Tensor, dtype: DType) -> Result<Tensor> {
    Product { a, b, bias: None, accumulate: true, out: &out }.run()?;
    narrowed(out, dtype)
}

/// What an adapter keeps for backward.
struct LowRank {
    a: Tensor,
    b: Tensor,
    scale: f64,
    /// The input before dropout, which is repeated in backward so that the layers that share an input keep it once.
    x: Option<Tensor>,
    dropout: Option<Dropout>,
    /// `scale · dropout(x) · aᵀ`, as an operand.
    hidden: Tensor,
}

impl LowRank {
    fn new(Adapter { a, b, rules }: &Adapter, x: &Tensor, wide_x: &Tensor) -> Result<Self> {
        let dropout =
            rules.generator()?.map_or(Ok(None), |generator| draw_dropout(rules.dropout, &generator))?;
        let (x, a, b) =
            (a.is_trainable().then(|| x.clone()), a.var.as_detached_tensor(), b.var.as_detached_tensor());
        let hidden = scaled_product(&dropped(wide_x, dropout.as_ref())?, &operand(&a)?.t()?, rules.scale)?;
        Ok(Self { a, b, scale: rules.scale, x, dropout, hidden })
    }

    /// Its part of the input's gradient as an operand, and the gradients of `a` and `b` in `dtype`.
    fn backward(&self, dy: &Tensor, wanted: [bool; 3], dtype: DType) -> Result<[Option<Tensor>; 3]> {
        let dhidden = scaled_product(dy, &operand(&self.b)?, self.scale)?;
        let dropout = self.dropout.as_ref();
        let dx = || dropped(&product(&dhidden, &operand(&self.a)?, None, dy.dtype())?, dropout);
        let da = || {
            let x = operand(self.x.as_ref().context("an adapter's input was not kept")?)?;
            product(&dhidden.t()?, &dropped(&x, dropout)?, None, dtype)
        };
        let db = || product(&dy.t()?, &self.hidden, None, dtype);
        Ok([
            wanted[0].then(dx).transpose()?,
            wanted[1].then(da).transpose()?,
            wanted[2].then(db).transpose()?,
        ])
    }
}

/// Of operands, and as one.
fn scaled_product(a: &Tensor, b: &Tensor, scale: f64) -> Result<Tensor> {
    if scale == 1.0 {
        return product(a, b, None, a.dtype());
    }
    let unscaled = product(a, b, None, DType::F32)?;
    let scaled = empty(unscaled.shape(), a.dtype(), a.device())?;
    combine_into(&scaled, &unscaled, Factors::new(scale, 0.0), false).map(|()| scaled)
}

fn dropped(xs: &Tensor, dropout: Option<&Dropout>) -> Result<Tensor> {
    match dropout {
        Some(dropout) => map(Op::Dropout(dropout), &[xs]).map(|[ys]| ys.into_tensor()),
        None => Ok(xs.clone()),
    }
}
