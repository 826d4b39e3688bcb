//! Rotary position embeddings with a backward, under the signatures of `candle_nn::rotary_emb`.
//!
//! `cos` and `sin` are `[time, size/2]` or `[batch, time, size/2]`, with at least the input's times.
//! They have the input's dtype or are f32, and get no gradient.

use crate::autograd::{attach, only};
use crate::check::Pair;
use crate::kernels::{self, dense, rope::Rope};
use candle_core::{Result, Tensor, bail};

/// For `[batch, heads, time, size]`, pairing each element of a vector's first half with one of its second.
pub fn rope(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    rotate("rope", xs, cos, sin, false, Order::HeadsFirst)
}

/// For `[batch, heads, time, size]`, pairing neighbours.
pub fn rope_i(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    rotate("rope_i", xs, cos, sin, true, Order::HeadsFirst)
}

/// [`rope`] for `[batch, time, heads, size]`.
pub fn rope_thd(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    rotate("rope_thd", xs, cos, sin, false, Order::TimeFirst)
}

/// [`rope`] for `[batch, time, heads·size]`, as a projection gives it and attention takes it.
pub fn rope_flat(xs: &Tensor, cos: &Tensor, sin: &Tensor, heads: usize) -> Result<Tensor> {
    rotate("rope_flat", xs, cos, sin, false, Order::Flat { heads })
}

#[derive(Clone, Copy, PartialEq)]
enum Order {
    HeadsFirst,
    TimeFirst,
    Flat { heads: usize },
}

fn rotate(
    op: &str,
    xs: &Tensor,
    cos: &Tensor,
    sin: &Tensor,
    interleaved: bool,
    order: Order,
) -> Result<Tensor> {
    kernels::check_supported(xs, format_args!("{op}: the input"))?;
    Pair { op, given: ("cos", cos), like: ("the input", xs) }.same_dtype_or_f32()?.same_device()?;
    Pair { op, given: ("sin", sin), like: ("cos", cos) }.same_shape()?.same_dtype()?.same_device()?;
    if cos.track_op() || sin.track_op() {
        bail!("{op}: cos or sin wants a gradient; detach them, or use candle_nn's `rope_slow`");
    }
    let half = cos.dims().last().copied().unwrap_or(0);
    let (batches, heads, times, size) = match (xs.dims(), order) {
        (&[batches, heads, times, size], Order::HeadsFirst)
        | (&[batches, times, heads, size], Order::TimeFirst) => (batches, heads, times, size),
        (&[batches, times, width], Order::Flat { heads }) if heads > 0 && width.is_multiple_of(heads) => {
            (batches, heads, times, width / heads)
        }
        (has, Order::HeadsFirst) => {
            bail!("{op}: the input has shape {has:?}; it must be [batch, heads, time, size]")
        }
        (has, Order::TimeFirst) => {
            bail!("{op}: the input has shape {has:?}; it must be [batch, time, heads, size]")
        }
        (has, Order::Flat { heads }) => {
            bail!("{op}: the input has shape {has:?}; it must be [batch, time, {heads}·size]")
        }
    };
    let covers = match *cos.dims() {
        [rows, _] => rows >= times,
        [own, rows, _] => own == batches && rows >= times,
        _ => false,
    };
    if !covers || size != 2 * half {
        bail!(
            "{op}: cos has shape {:?} and the input {:?}; it must be [time, size/2] or [batch, time, size/2], for a size of \
             {size} and {times} times or more",
            cos.dims(),
            xs.dims()
        );
    }
    let (rows_per_time, rows_per_batch) = (if order == Order::HeadsFirst { 1 } else { heads }, heads * times);
    let rope =
        Rope { cos: dense(cos)?, sin: dense(sin)?, half, rows_per_time, times, rows_per_batch, interleaved };
    let y = rope.apply(xs, 1.0)?;
    let backward = move |grads: &[Option<Tensor>], _: &[bool]| {
        Ok(vec![Some(rope.apply(only(grads)?, -1.0)?.into_tensor())])
    };
    attach(&[Some(xs)], &[Some(cos), Some(sin)], [y], |_| backward).map(|[y]| y)
}
