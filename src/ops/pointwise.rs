//! Ops on tensors of one shape, element by element.

use crate::autograd::{Wanted, attach, attach_image, only, span};
use crate::device::check;
use crate::device::check::Pair;
use crate::kernels::elementwise::pointwise::{Glu, Op, map};
use crate::kernels::elementwise::random::Dropout;
use crate::kernels::layout::channels::{are_last, to_last, view_first};
use crate::kernels::norm::channel_norm::Upstream;
use crate::kernels::{self, Output};
use crate::state::random::Generator;
use candle_core::{D, Result, Tensor, bail};

fn check_alike(op: &str, a: &Tensor, b: &Tensor) -> Result<()> {
    kernels::check_supported(a, format_args!("{op}: the first input"))?;
    Pair {
        op,
        given: ("the second input", b),
        like: ("the first", a),
    }
    .same_shape()?
    .same_dtype()?
    .same_device()?;
    Ok(())
}

/// `a + b` for tensors of one shape, as in a residual connection. It keeps an image's channels
/// last. Where a norm follows, that norm's `forward_residual` is faster still.
pub fn add(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let _span = span("add", a);
    check_alike("add", a, b)?;
    if are_last(a) || are_last(b) {
        let [sum] = map(Op::Add, &[&to_last(a)?, &to_last(b)?])?;
        let backward = |upstream: Upstream, _: &Wanted| {
            let dy = view_first(&upstream.total()?)?;
            Ok(vec![Some(dy.clone()), Some(dy)])
        };
        return attach_image(&[Some(a), Some(b)], &[], sum.into_tensor(), |_| backward);
    }
    let sum = map(Op::Add, &[a, b])?;
    let backward = |grads: &[Option<Tensor>], _: &Wanted| Ok(vec![grads[0].clone(); 2]);
    let [sum] = attach(&[Some(a), Some(b)], &[], sum, |_| backward)?;
    Ok(sum)
}

/// `silu(gate) · up`: SwiGLU, from the results of two projections.
pub fn silu_mul(gate: &Tensor, up: &Tensor) -> Result<Tensor> {
    let _span = span("silu_mul", gate);
    check_alike("silu_mul", gate, up)?;
    let y = map(Op::Glu(Glu::Swiglu), &[gate, up])?;
    let inputs = [Some(gate), Some(up)];
    let gate = gate.detach();
    let up = up.detach();
    let backward = move |grads: &[Option<Tensor>], _: &Wanted| {
        let [dgate, dup] = map(Op::GluBackward(Glu::Swiglu), &[&gate, &up, only(grads)?])?;
        Ok(vec![Some(dgate.into_tensor()), Some(dup.into_tensor())])
    };
    let [y] = attach(&inputs, &inputs, y, |_| backward)?;
    Ok(y)
}

/// [`silu_mul`] of the two halves of the last dimension, as `candle_nn::ops::swiglu`. It copies the
/// halves.
pub fn swiglu(xs: &Tensor) -> Result<Tensor> {
    let _span = span("swiglu", xs);
    kernels::check_supported(xs, "swiglu: the input")?;
    let Some(width) = xs.dims().last().filter(|width| width.is_multiple_of(2)) else {
        bail!(
            "swiglu: the input has shape {:?}; its last dimension must be even",
            xs.dims()
        );
    };
    let half = |index: usize| xs.detach().narrow(D::Minus1, index * width / 2, width / 2);
    let gate = half(0)?;
    let up = half(1)?;
    let y = map(Op::Glu(Glu::Swiglu), &[&gate, &up])?;
    let backward = move |grads: &[Option<Tensor>], _: &Wanted| {
        let halves: [Output; 2] = map(Op::GluBackward(Glu::Swiglu), &[&gate, &up, only(grads)?])?;
        let dx = Tensor::cat(&halves.map(Output::into_tensor), D::Minus1)?;
        Ok(vec![Some(dx)])
    };
    let [y] = attach(&[Some(xs)], &[Some(xs)], y, |_| backward)?;
    Ok(y)
}

/// Zeroes each element with probability `drop_p`, and scales the others by `1 / (1 − drop_p)`.
///
/// It takes one draw from `generator`, and drops the same elements on every device. No mask is
/// kept: the backward pass works it out again from the draw.
pub fn dropout(xs: &Tensor, drop_p: f32, generator: &Generator) -> Result<Tensor> {
    let _span = span("dropout", xs);
    kernels::check_supported(xs, "dropout: the input")?;
    let Some(dropout) = draw_dropout(drop_p, generator)? else {
        return Ok(xs.clone());
    };
    let y = map(Op::Dropout(&dropout), &[xs])?;
    let backward = move |grads: &[Option<Tensor>], _: &Wanted| {
        let [dx] = map(Op::Dropout(&dropout), &[only(grads)?])?;
        Ok(vec![Some(dx.into_tensor())])
    };
    let [y] = attach(&[Some(xs)], &[], y, |_| backward)?;
    Ok(y)
}

/// Takes one draw from `generator` for a dropout. For a probability of 0 it takes none, and returns
/// `None`.
pub(super) fn draw_dropout(drop_p: f32, generator: &Generator) -> Result<Option<Dropout>> {
    check::number(
        "the dropout probability",
        drop_p.into(),
        "at least 0 and below 1",
        (0.0..1.0).contains(&drop_p),
    )?;
    if drop_p == 0.0 {
        return Ok(None);
    }
    Ok(Some(Dropout::new(drop_p.into(), generator.key())))
}
