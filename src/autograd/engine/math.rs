//! Arithmetic on gradients. It runs on this crate's kernels, and for f64 on candle's.

use crate::kernels::elementwise::axpby::{Factors, Term, accumulate, cast, combine};
use crate::kernels::elementwise::pointwise::{self, Op};
use crate::kernels::layout::broadcast;
use crate::kernels::layout::channels::{are_last, to_last, view_first};
use crate::kernels::{self, Workspace, dense};
use candle_core::{DType, Result, Shape, Tensor};

/// Whether this crate's kernels take the tensor.
pub fn has_kernels(tensor: &Tensor) -> bool {
    is_kernel_dtype(tensor.dtype()) && kernels::check_device(tensor.device()).is_ok()
}

fn is_kernel_dtype(dtype: DType) -> bool {
    matches!(dtype, DType::F32 | DType::F16 | DType::BF16)
}

/// The dtype in which values of `dtype` are summed.
pub fn wide_dtype(dtype: DType) -> DType {
    if dtype == DType::F64 {
        dtype
    } else {
        DType::F32
    }
}

/// The values in f32, or in f64 if that is their dtype.
pub fn wide(tensor: &Tensor) -> Result<Tensor> {
    rounded(tensor.clone(), wide_dtype(tensor.dtype()))
}

/// The values in `dtype`. A tensor that has that dtype is returned as it is.
pub fn rounded(tensor: Tensor, dtype: DType) -> Result<Tensor> {
    if tensor.dtype() == dtype {
        Ok(tensor)
    } else if has_kernels(&tensor) && is_kernel_dtype(dtype) {
        cast(&tensor, dtype)
    } else {
        tensor.to_dtype(dtype)
    }
}

/// Zeros that take no memory.
pub fn zeros(shape: &Shape, like: &Tensor) -> Result<Tensor> {
    Tensor::zeros((), like.dtype(), like.device())?.broadcast_as(shape)
}

/// Runs a pointwise kernel whose last input is a gradient. If that has its channels last, so has
/// the result, since the next op on images will want them so.
pub fn map(op: Op, inputs: &[&Tensor]) -> Result<Tensor> {
    if !inputs.last().is_some_and(|grad| are_last(grad)) {
        let [result] = pointwise::map(op, inputs)?;
        return Ok(result.into_tensor());
    }
    let permuted: Vec<_> = inputs
        .iter()
        .map(|input| to_last(input))
        .collect::<Result<_>>()?;
    let [result] = pointwise::map(op, &Vec::from_iter(&permuted))?;
    view_first(&result.into_tensor())
}

/// The sum of two gradients of one tensor. It is in f32 if their dtypes differ.
pub fn add(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    if a.dtype() != b.dtype() {
        add(&wide(a)?, &wide(b)?)
    } else if !has_kernels(a) {
        a.add(b)
    } else if are_last(a) {
        map(Op::Add, &[b, a])
    } else {
        map(Op::Add, &[a, b])
    }
}

/// `dy · other`, element by element.
pub fn multiply(dy: &Tensor, other: &Tensor) -> Result<Tensor> {
    if has_kernels(dy) {
        map(Op::Mul, &[other, dy])
    } else {
        dy.mul(other)
    }
}

/// `factor · dy`. Unlike candle's `affine`, it does not round the factor to a half type.
pub fn scale(dy: &Tensor, factor: f64) -> Result<Tensor> {
    if factor == 1.0 {
        return Ok(dy.clone());
    }
    if !has_kernels(dy) {
        return dy.affine(factor, 0.0);
    }
    if are_last(dy) {
        return view_first(&scale(&to_last(dy)?, factor)?);
    }
    let term = Term {
        x: dense(dy)?,
        y: None,
        dtype: dy.dtype(),
    };
    let (mut results, _) = combine(dy.device(), &[term], Factors::new(factor, 0.0))?;
    Ok(results.remove(0))
}

/// A dense copy in the wide dtype, which nothing else holds.
pub fn wide_copy(tensor: &Tensor) -> Result<Tensor> {
    if has_kernels(tensor) {
        cast(tensor, DType::F32)
    } else {
        wide(tensor)?.force_contiguous()
    }
}

/// Adds `term` to a [`wide_copy`], in place where there is a kernel for that.
pub fn add_into(total: Tensor, term: &Tensor) -> Result<Tensor> {
    if !has_kernels(term) {
        return total.add(&wide(term)?);
    }
    let term = dense(term)?;
    let pairs = [(&term, &total)].into_iter();
    accumulate(term.device(), &mut Workspace::default(), pairs, 1.0)?;
    Ok(total)
}

/// Undoes a broadcast from `shape`, with sums in f32 that are rounded once.
pub fn sum_to(dy: &Tensor, shape: &Shape) -> Result<Tensor> {
    if has_kernels(dy) {
        return broadcast::sum_to(dy, shape);
    }
    let added = dy.rank() - shape.rank();
    let is_summed = |&axis: &usize| axis < added || shape.dims()[axis - added] == 1;
    let axes: Vec<_> = (0..dy.rank()).filter(is_summed).collect();
    dy.sum_keepdim(axes)?.reshape(shape)
}
