//! Ops that reduce an axis in several passes, or that give a result for each element from such a
//! reduction. What lies between their passes stays f32.

use super::indexing::gather_checked;
use super::reduce::{Reduced, collapsed};
use super::{Fused, record};
use crate::autograd::span;
use crate::device::check;
use crate::kernels;
use crate::kernels::layout::broadcast::{Expression, Formula, Reducer};
use crate::kernels::reduce::{scan::running_sums, top_k::top_indexes};
use candle_core::shape::Dims;
use candle_core::{DType, Result, Shape, Tensor, bail};

/// The f32 sums of a formula, down to `shape`.
fn sums(formula: Formula, operands: &[&Tensor], shape: &Shape) -> Result<Tensor> {
    Expression::new(formula, operands)?.reduce(Reducer::Sum, shape, 1.0, DType::F32)
}

/// `a / b` in f32.
fn quotient(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    Expression::new(Formula::Div, &[a, b])?.contiguous(DType::F32)
}

#[derive(Clone, Copy)]
pub enum Extreme {
    Max,
    Min,
}

/// The elements that equal their maximum or minimum share its gradient evenly.
pub fn extreme(kind: Extreme, xs: &Tensor, dims: impl Dims, keepdim: bool) -> Result<Tensor> {
    // A minimum is minus the maximum of the negated values.
    let (op, sign) = match kind {
        Extreme::Max => ("max", 1.0),
        Extreme::Min => ("min", -1.0),
    };
    let reduced = Reduced::new(op, xs, dims, keepdim)?;
    if reduced.terms == 0 {
        bail!(
            "{op}: a dimension that is reduced in the shape {:?} is empty; it needs an element",
            xs.dims()
        );
    }
    let _span = span(op, xs);
    let x = xs.detach();
    // Adding −0 changes no number, not even the sign of a zero.
    let signed = Expression::new(Formula::Affine, &[&x])?.with_numbers(sign, -0.0);
    let extremes = signed.reduce(Reducer::Max, &reduced.shape, sign, x.dtype())?;
    let result = Expression::of(&extremes)?.contiguous(x.dtype())?;
    record(
        &[xs],
        &[Some(xs)],
        reduced.as_result(&result)?,
        move |_, dy| {
            let ties = sums(Formula::Equals, &[&x, &extremes], &reduced.shape)?;
            let shares = quotient(&reduced.with_all_dims(dy)?, &ties)?;
            Expression::new(Formula::WhereEqual, &[&x, &extremes, &shares])?.values(x.dtype())
        },
    )
}

/// The two numbers of each row of a softmax. They are kept apart, since the sum of a large maximum
/// and a logarithm would lose the logarithm's digits.
struct Softmax {
    largest: Tensor,
    /// The sum of `exp(x − largest)`.
    total: Tensor,
}

impl Softmax {
    fn new(x: &Tensor, shape: &Shape) -> Result<Self> {
        let largest = Expression::of(x)?.reduce(Reducer::Max, shape, 1.0, DType::F32)?;
        let total = sums(Formula::ShiftedExp, &[x, &largest], shape)?;
        Ok(Self { largest, total })
    }
}

pub fn log_sum_exp(xs: &Tensor, dims: impl Dims) -> Result<Tensor> {
    let reduced = Reduced::new("log_sum_exp", xs, dims, false)?;
    let _span = span("log_sum_exp", xs);
    let x = xs.detach();
    let Softmax { largest, total } = Softmax::new(&x, &reduced.shape)?;
    let result = Expression::new(Formula::LogPlus, &[&total, &largest])?.contiguous(x.dtype())?;
    record(
        &[xs],
        &[Some(xs)],
        reduced.as_result(&result)?,
        move |_, dy| {
            let factor = quotient(&reduced.with_all_dims(dy)?, &total)?;
            Expression::new(Formula::ScaledShiftedExp, &[&x, &largest, &factor])?.values(x.dtype())
        },
    )
}

pub fn log_softmax(xs: &Tensor, dim: usize) -> Result<Tensor> {
    kernels::check_supported(xs, "log_softmax: the input")?;
    if xs.elem_count() == 0 {
        return Ok(xs.clone());
    }
    let _span = span("log_softmax", xs);
    let x = xs.detach();
    let shape = collapsed(x.shape(), &[dim]);
    let Softmax { largest, total } = Softmax::new(&x, &shape)?;
    let result = Expression::new(Formula::LogSoftmax, &[&x, &largest, &total.log()?])?;
    record(
        &[xs],
        &[Some(xs)],
        result.values(x.dtype())?,
        move |_, dy| {
            // dx = dy − softmax · Σ dy. The softmax is worked out again, since a result in a half type
            // has too few digits for it.
            let factor = quotient(&sums(Formula::Copy, &[dy], &shape)?, &total)?;
            Expression::new(Formula::LogSoftmaxGrad, &[&x, &largest, &factor, dy])?
                .values(x.dtype())
        },
    )
}

/// The sum of the squared deviations, divided by one less than their number.
pub fn variance(xs: &Tensor, dims: impl Dims, keepdim: bool) -> Result<Tensor> {
    let reduced = Reduced::new("var", xs, dims, keepdim)?;
    let _span = span("var", xs);
    let x = xs.detach();
    let terms = reduced.terms as f64;
    let factor = (terms - 1.0).max(0.0).recip();
    let mean =
        Expression::of(&x)?.reduce(Reducer::Sum, &reduced.shape, terms.recip(), DType::F32)?;
    let squares = Expression::new(Formula::SquaredDifference, &[&x, &mean])?;
    let result = squares.reduce(Reducer::Sum, &reduced.shape, factor, x.dtype())?;
    record(
        &[xs],
        &[Some(xs)],
        reduced.as_result(&result)?,
        move |_, dy| {
            let dy = reduced.with_all_dims(dy)?;
            let dx = Expression::new(Formula::ScaledDifference, &[&x, &mean, &dy])?;
            dx.with_numbers(2.0 * factor, 0.0).values(x.dtype())
        },
    )
}

/// `x / max(‖x‖, eps)`.
pub fn normalize(xs: &Tensor, dim: usize, eps: f64) -> Result<Tensor> {
    kernels::check_supported(xs, "normalize: the input")?;
    check::non_negative("normalize: eps", eps)?;
    if xs.elem_count() == 0 {
        return Ok(xs.clone());
    }
    let _span = span("normalize", xs);
    let x = xs.detach();
    let shape = collapsed(x.shape(), &[dim]);
    let at_least_eps = move |formula, operands: &[&Tensor]| {
        let expression = Expression::new(formula, operands)?;
        expression
            .with_numbers(eps, f64::INFINITY)
            .contiguous(DType::F32)
    };
    let length = sums(Formula::Square, &[&x], &shape)?.sqrt()?;
    let divisor = at_least_eps(Formula::Clamp, &[&length])?;
    let result = Expression::new(Formula::Div, &[&x, &divisor])?.values(x.dtype())?;
    record(&[xs], &[Some(xs)], result, move |_, dy| {
        // dx = dy / divisor − x · (Σ dy·x) / divisor³. The second term is absent where eps divides.
        let inverse = divisor.recip()?;
        let along_x = sums(Formula::Mul, &[dy, &x], &shape)?;
        let along_x = (((along_x * &inverse)? * &inverse)? * &inverse)?;
        let along_x = at_least_eps(Formula::ClampGrad, &[&along_x, &length])?;
        Expression::new(Formula::DifferenceOfProducts, &[dy, &inverse, &x, &along_x])?
            .values(x.dtype())
    })
}

pub fn cumsum(xs: &Tensor, dim: usize) -> Result<Tensor> {
    kernels::check_supported(xs, "cumsum: the input")?;
    let _span = span("cumsum", xs);
    // An element is in its own sum and in all later ones, so its gradient is a sum from the end.
    record(&[xs], &[], running_sums(xs, dim, false)?, move |_, dy| {
        running_sums(dy, dim, true)
    })
}

pub fn top_k(xs: &Tensor, k: usize, dim: usize) -> Result<(Tensor, Tensor)> {
    kernels::check_supported(xs, "topk: the input")?;
    let size = xs.dims()[dim];
    if k > size || size > 1 << 30 {
        bail!("topk: k is {k}, and dimension {dim} has {size} elements; it needs from k to 2^30");
    }
    let _span = span("topk", xs);
    let last = xs.rank() - 1;
    let rows = xs.transpose(dim, last)?.fused_contiguous()?;
    let indexes = top_indexes(&rows, k)?;
    let values = gather_checked(&rows, indexes.clone(), last)?;
    Ok((
        values.transpose(dim, last)?.fused_contiguous()?,
        indexes.transpose(dim, last)?.contiguous()?,
    ))
}
