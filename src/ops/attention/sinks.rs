//! Attention with a sink: a learned score for each head, which takes a share of every query's
//! softmax and adds nothing to the result.

use crate::device::check::Pair;
use crate::kernels;
use crate::kernels::attention::flash::Sinks;
use crate::kernels::elementwise::axpby::cast;
use crate::kernels::layout::broadcast::{Expression, Formula, Reducer};
use candle_core::{DType, Result, Tensor, bail};

/// The sinks as the kernels take them, for `q`, `[batch, heads, queries, size]`.
pub fn prepare(scores: &Tensor, q: &Tensor) -> Result<Sinks> {
    let (batches, heads, queries, _) = q.dims4()?;
    Ok(Sinks {
        scores: checked(scores, q)?,
        shares: Tensor::zeros((batches, heads, queries, 1), DType::F32, q.device())?,
    })
}

/// The sinks' `scores` as dense f32, if they fit `q`.
pub fn checked(scores: &Tensor, q: &Tensor) -> Result<Tensor> {
    let heads = q.dim(1)?;
    kernels::check_supported(scores, "attention: the tensor of sinks")?;
    let pair = Pair {
        op: "attention",
        given: ("the tensor of sinks", scores),
        like: ("q", q),
    };
    pair.same_device()?;
    if scores.dims() != [heads] {
        bail!(
            "attention: the sinks have shape {:?}; they must be [{heads}], one for each head",
            scores.dims()
        );
    }
    cast(scores, DType::F32)
}

/// The gradient of the sinks' scores. Raising one shrinks each result by the sink's share of it.
pub fn gradient(sinks: &Sinks, out: &Tensor, dout: &Tensor, dtype: DType) -> Result<Tensor> {
    let heads = sinks.scores.elem_count();
    let products = Expression::new(Formula::Mul, &[out, dout])?;
    let deltas = products.sum_to(sinks.shares.shape(), DType::F32)?;
    let terms = Expression::new(Formula::Mul, &[&deltas, &sinks.shares])?;
    let sums = terms.reduce(Reducer::Sum, &(1, heads, 1, 1).into(), -1.0, dtype)?;
    sums.reshape(heads)
}
