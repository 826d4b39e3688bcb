//! Batched matrix products.

use super::elementwise::broadcast;
use super::record;
use crate::autograd::{span, wants_grad};
use crate::device::check::Pair;
use crate::kernels;
use crate::kernels::matmul::batched::{as_rows, multiply};
use candle_core::{Context, Result, Tensor, bail};

pub fn matmul(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    const OP: &str = "matmul";
    kernels::check_supported(a, "matmul: the left operand")?;
    Pair {
        op: OP,
        given: ("the right operand", b),
        like: ("the left one", a),
    }
    .same_dtype()?
    .same_device()?;
    match (a.dims(), b.dims()) {
        ([a_batch @ .., _, depth], [b_batch @ .., rows, _]) if depth == rows => {
            broadcast(OP, &a_batch.into(), &b_batch.into())?;
        }
        (a, b) => bail!(
            "{OP}: the operands have shapes {a:?} and {b:?}; they must be [.., m, k] and [.., k, n]"
        ),
    }
    let _span = span(OP, a);
    let inputs = [a, b];
    // Each operand is needed only for the other's gradient.
    let reads = [wants_grad(b).then_some(a), wants_grad(a).then_some(b)];
    let kept = reads.map(|read| read.map(Tensor::detach));
    let shapes = inputs.map(|input| input.shape().clone());
    let result = multiply(&a.detach(), &b.detach(), None)?;
    record(&inputs, &reads, result, move |index, dy| {
        let other = kept[1 - index]
            .as_ref()
            .context("an operand was not kept")?;
        if index == 0 {
            multiply(dy, &other.t()?, Some(&shapes[0]))
        } else if shapes[1].rank() == 2 {
            // The whole batch shares `b`, so one product over all rows sums its gradient.
            multiply(&as_rows(other)?.t()?, &as_rows(dy)?, None)
        } else {
            multiply(&other.t()?, dy, Some(&shapes[1]))
        }
    })
}
