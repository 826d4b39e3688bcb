//! Ops whose results depend on one element of each operand, after broadcasting.

use super::{record, wide};
use crate::autograd::{Wanted, attach, only, span, wants_grad};
use crate::device::check;
use crate::device::check::Pair;
use crate::kernels;
use crate::kernels::elementwise::axpby::cast;
use crate::kernels::elementwise::pointwise;
use crate::kernels::elementwise::pointwise::Op;
use crate::kernels::layout::broadcast::{Expression, Formula, sum_to};
use crate::kernels::matmul::product::narrowed;
use candle_core::{Context, DType, Result, Shape, Tensor, bail};
use std::cmp::Ordering;

#[derive(Clone, Copy, PartialEq)]
pub enum Binary {
    Add,
    Sub,
    Mul,
    Div,
}

impl Binary {
    fn name(self) -> &'static str {
        match self {
            Self::Add => "add",
            Self::Sub => "sub",
            Self::Mul => "mul",
            Self::Div => "div",
        }
    }

    /// Whether the gradient of the operand at `index` reads the operand at `operand`.
    fn gradient_reads(self, index: usize, operand: usize) -> bool {
        match self {
            Self::Add | Self::Sub => false,
            Self::Mul => operand != index,
            // Only the dividend's gradient does without the dividend.
            Self::Div => index == 1 || operand == 1,
        }
    }

    /// The gradient of the operand at `index`, which has this `shape`. Its terms stay f32, since one
    /// may overflow or vanish in f16 where their sum does not.
    fn gradient(
        self,
        index: usize,
        shape: &Shape,
        kept: &[Option<Tensor>; 2],
        dy: &Tensor,
    ) -> Result<Tensor> {
        let operand = |index: usize| kept[index].as_ref().context("an operand was not kept");
        let terms = match (self, index) {
            (Self::Add, _) | (Self::Sub, 0) => return sum_to(dy, shape),
            (Self::Sub, _) => Expression::new(Formula::Affine, &[dy])?.with_numbers(-1.0, 0.0),
            (Self::Mul, _) => Expression::new(Formula::Mul, &[dy, operand(1 - index)?])?,
            (Self::Div, 0) => Expression::new(Formula::Div, &[dy, operand(1)?])?,
            (Self::Div, _) => {
                Expression::new(Formula::DivisorGrad, &[dy, operand(0)?, operand(1)?])?
            }
        };
        terms.sum_to(shape, dy.dtype())
    }
}

/// Checks two operands, and returns the shape that they broadcast to.
fn check_operands(op: &str, a: &Tensor, b: &Tensor) -> Result<Shape> {
    kernels::check_supported(a, format_args!("{op}: the first operand"))?;
    Pair {
        op,
        given: ("the second operand", b),
        like: ("the first", a),
    }
    .same_dtype()?
    .same_device()?;
    broadcast(op, a.shape(), b.shape())
}

/// The shape that two shapes broadcast to.
pub fn broadcast(op: &str, a: &Shape, b: &Shape) -> Result<Shape> {
    let Ok(shape) = a.broadcast_shape_binary_op(b, "") else {
        bail!(
            "{op}: the shapes {:?} and {:?} do not broadcast; counted from the last, their sizes \
             must be equal or 1",
            a.dims(),
            b.dims()
        );
    };
    if !counts_in_u32(&shape) {
        bail!(
            "{op}: the result would have the shape {:?}, of 2^32 elements or more; work in parts",
            shape.dims()
        );
    }
    Ok(shape)
}

/// Whether a shape's elements can be counted in 32 bits, as candle's strided kernels count them.
fn counts_in_u32(shape: &Shape) -> bool {
    const MAX: u64 = u32::MAX as u64;
    let mut count = 1;
    for &size in shape.dims() {
        let size = size as u64;
        if size > MAX || count * size > MAX {
            return false;
        }
        count *= size;
    }
    true
}

/// Records a result that has no elements. No kernel runs, since candle's fail on such a tensor.
fn empty_result(inputs: &[&Tensor], shape: Shape) -> Result<Tensor> {
    let shapes: Vec<Shape> = inputs.iter().map(|input| input.shape().clone()).collect();
    let result = Tensor::zeros(shape, inputs[0].dtype(), inputs[0].device())?;
    record(inputs, &[], result, move |index, dy| {
        Tensor::zeros(&shapes[index], dy.dtype(), dy.device())
    })
}

pub fn binary(op: Binary, a: &Tensor, b: &Tensor) -> Result<Tensor> {
    check_operands(op.name(), a, b)?;
    if op == Binary::Add && a.shape() == b.shape() {
        return crate::ops::add(a, b);
    }
    let _span = span(op.name(), a);
    let are_both_trained = wants_grad(a) && wants_grad(b);
    if op == Binary::Mul && a.shape() == b.shape() && are_both_trained {
        return gated(a, b);
    }
    let inputs = [a, b];
    let formula = match op {
        Binary::Add => Formula::Add,
        Binary::Sub => Formula::Sub,
        Binary::Mul => Formula::Mul,
        Binary::Div => Formula::Div,
    };
    // An operand is kept only if a gradient that is wanted reads it.
    let mut reads = [None, None];
    for index in 0..2 {
        for operand in 0..2 {
            if wants_grad(inputs[index]) && op.gradient_reads(index, operand) {
                reads[operand] = Some(inputs[operand]);
            }
        }
    }
    let kept = reads.map(|read| read.map(Tensor::detach));
    let shapes = inputs.map(|input| input.shape().clone());
    let result = Expression::new(formula, &inputs)?.values(a.dtype())?;
    record(&inputs, &reads, result, move |index, dy| {
        op.gradient(index, &shapes[index], &kept, dy)
    })
}

pub fn mul_add(a: &Tensor, b: &Tensor, c: &Tensor) -> Result<Tensor> {
    const OP: &str = "mul_add";
    let product_shape = check_operands(OP, a, b)?;
    Pair {
        op: OP,
        given: ("the third operand", c),
        like: ("the first", a),
    }
    .same_dtype()?
    .same_device()?;
    broadcast(OP, &product_shape, c.shape())?;
    let _span = span(OP, a);
    let inputs = [a, b, c];
    // Each factor's gradient reads the other factor.
    let reads = [wants_grad(b).then_some(a), wants_grad(a).then_some(b)];
    let kept = reads.map(|read| read.map(Tensor::detach));
    let shapes = inputs.map(|input| input.shape().clone());
    let result = Expression::new(Formula::MulAdd, &inputs)?.values(a.dtype())?;
    record(&inputs, &reads, result, move |index, dy| match index {
        2 => sum_to(dy, &shapes[2]),
        _ => Binary::Mul.gradient(index, &shapes[index], &kept, dy),
    })
}

/// `a · b` of one shape, as in a gated MLP. One kernel gives both gradients.
fn gated(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let y = pointwise::map(Op::Mul, &[a, b])?;
    let inputs = [Some(a), Some(b)];
    let a = a.detach();
    let b = b.detach();
    let backward = move |grads: &[Option<Tensor>], _: &Wanted| {
        let [da, db] = pointwise::map(Op::MulBackward, &[&a, &b, only(grads)?])?;
        Ok(vec![Some(da.into_tensor()), Some(db.into_tensor())])
    };
    let [y] = attach(&inputs, &inputs, y, |_| backward)?;
    Ok(y)
}

pub fn where_cond(condition: &Tensor, on_true: &Tensor, on_false: &Tensor) -> Result<Tensor> {
    const OP: &str = "where_cond";
    let values_shape = check_operands(OP, on_true, on_false)?;
    let shape = broadcast(OP, &values_shape, condition.shape())?;
    Pair {
        op: OP,
        given: ("the condition", condition),
        like: ("the first operand", on_true),
    }
    .same_device()?;
    if !matches!(condition.dtype(), DType::U8 | DType::U32 | DType::I64) {
        bail!(
            "{OP}: the condition is {}; it must be u8, u32 or i64, as from `ne`",
            condition.dtype().as_str()
        );
    }
    let _span = span(OP, on_true);
    let inputs = [on_true, on_false];
    if shape.elem_count() == 0 {
        return empty_result(&inputs, shape);
    }
    let expanded = |tensor: &Tensor| tensor.detach().broadcast_as(&shape);
    let mask = expanded(condition)?;
    let result = mask.where_cond(&expanded(on_true)?, &expanded(on_false)?)?;
    let shapes = inputs.map(|input| input.shape().clone());
    record(&inputs, &[Some(condition)], result, move |index, dy| {
        let zeros = Tensor::zeros((), dy.dtype(), dy.device())?.broadcast_as(dy.shape())?;
        let grad = if index == 0 {
            mask.where_cond(dy, &zeros)?
        } else {
            mask.where_cond(&zeros, dy)?
        };
        sum_to(&grad, &shapes[index])
    })
}

/// `xs · mul + add`, as `dtype`.
pub fn affine(xs: &Tensor, mul: f64, add: f64, dtype: DType) -> Result<Tensor> {
    kernels::check_supported(xs, "affine: the input")?;
    check::finite("affine: the factor", mul)?;
    check::finite("affine: the shift", add)?;
    let _span = span("affine", xs);
    let own_dtype = xs.dtype();
    let line = Expression::new(Formula::Affine, &[xs])?.with_numbers(mul, add);
    record(&[xs], &[], line.values(dtype)?, move |_, dy| {
        let dx = Expression::new(Formula::Affine, &[dy])?.with_numbers(mul, 0.0);
        dx.values(own_dtype)
    })
}

pub fn clamp(xs: &Tensor, min: f64, max: f64) -> Result<Tensor> {
    if min.partial_cmp(&max).is_none_or(Ordering::is_gt) {
        bail!(
            "clamp: the minimum is {min} and the maximum {max}; the minimum must be at most the maximum"
        );
    }
    function(
        "clamp",
        [Formula::Clamp, Formula::ClampGrad],
        [min, max],
        xs,
    )
}

pub fn softplus(xs: &Tensor) -> Result<Tensor> {
    function(
        "softplus",
        [Formula::Softplus, Formula::SoftplusGrad],
        [0.0; 2],
        xs,
    )
}

/// An op that has one formula for its value, and one that takes the gradient and the input.
fn function(
    op: &'static str,
    [value, gradient]: [Formula; 2],
    [p, q]: [f64; 2],
    xs: &Tensor,
) -> Result<Tensor> {
    kernels::check_supported(xs, format_args!("{op}: the input"))?;
    let _span = span(op, xs);
    let x = xs.detach();
    let result = Expression::new(value, &[&x])?
        .with_numbers(p, q)
        .values(x.dtype())?;
    record(&[xs], &[Some(xs)], result, move |_, dy| {
        Expression::new(gradient, &[dy, &x])?
            .with_numbers(p, q)
            .values(x.dtype())
    })
}

pub fn to_dtype(xs: &Tensor, dtype: DType) -> Result<Tensor> {
    let own = xs.dtype();
    let is_supported = |dtype| kernels::check_dtype(dtype, "").is_ok();
    if own == dtype || !is_supported(own) || !is_supported(dtype) {
        return xs.to_dtype(dtype);
    }
    let _span = span("to_dtype", xs);
    record(&[xs], &[], cast(xs, dtype)?, move |_, dy| cast(dy, own))
}

/// A function of f32 tensors, and its derivative.
#[derive(Clone, Copy)]
pub struct Unary {
    name: &'static str,
    value: fn(&Tensor) -> Result<Tensor>,
    derivative: fn(&Tensor) -> Result<Tensor>,
}

impl Unary {
    pub const EXP: Self = Self {
        name: "exp",
        value: Tensor::exp,
        derivative: Tensor::exp,
    };
    pub const LOG: Self = Self {
        name: "log",
        value: Tensor::log,
        derivative: Tensor::recip,
    };
    pub const SQR: Self = Self {
        name: "sqr",
        value: Tensor::sqr,
        derivative: |x| x * 2.0,
    };
    pub const SQRT: Self = Self {
        name: "sqrt",
        value: Tensor::sqrt,
        derivative: |x| (x.sqrt()? * 2.0)?.recip(),
    };

    /// `x · tanh(softplus(x))`. As a chain of simple ops, its gradient would be NaN once the
    /// exponential overflows.
    pub const MISH: Self = Self {
        name: "mish",
        value: |x| x * softplus(x)?.tanh()?,
        derivative: |x| {
            let gate = softplus(x)?.tanh()?;
            let sigmoid = (x.neg()?.exp()? + 1.0)?.recip()?;
            let tanh_slope = gate.sqr()?.affine(-1.0, 1.0)?;
            tanh_slope.mul(&sigmoid)?.mul(x)? + gate
        },
    };
}

pub fn unary(op: Unary, xs: &Tensor) -> Result<Tensor> {
    kernels::check_supported(xs, format_args!("{}: the input", op.name))?;
    let _span = span(op.name, xs);
    let x = xs.detach();
    if xs.elem_count() == 0 {
        return empty_result(&[xs], xs.shape().clone());
    }
    let result = narrowed((op.value)(&wide(&x)?)?, x.dtype())?;
    record(&[xs], &[Some(xs)], result, move |_, dy| {
        let derivative = (op.derivative)(&wide(&x)?)?;
        narrowed(derivative.mul(&wide(dy)?)?, x.dtype())
    })
}
