//! Linear layers that each take their own run of rows, as the experts of a mixture do.
//!
//! Each group is one ordinary product, so the groups' sizes must be known on the host.

use crate::autograd::{Wanted, attach, only, span};
use crate::kernels::matmul::product::{Product, narrowed, operand, result_dtype};
use crate::kernels::runtime::device::empty;
use crate::kernels::{Output, dense};
use crate::param::Adapted;
use candle_core::{DType, Result, Tensor};
use std::ops::Range;
use std::sync::Arc;

/// The rows of each group. They follow one another, and together they are all rows.
pub type Groups = Arc<[Range<usize>]>;

/// The matrices of all groups, `[groups, out, in]`.
#[derive(Clone)]
pub enum Stack {
    Plain(Tensor),
    /// A frozen stack that may be in NF4. It is expanded for each pass, and is not kept.
    Adapted(Arc<Adapted>),
}

impl Stack {
    fn values(&self, dtype: DType) -> Result<Tensor> {
        match self {
            Self::Plain(weight) => dense(weight),
            Self::Adapted(adapted) => adapted.base(dtype),
        }
    }
}

/// Multiplies each group's rows of `xs`, `[rows, in]`, by the transpose of that group's matrix. The
/// caller has checked that the shapes, dtypes and devices agree.
pub fn grouped_linear(xs: &Tensor, stack: &Stack, groups: &Groups) -> Result<Tensor> {
    let _span = span("grouped linear", xs);
    let dtype = xs.dtype();
    let x = dense(xs)?;
    let weight = match stack {
        Stack::Plain(weight) => Some(weight),
        Stack::Adapted(_) => None,
    };
    let matrices = stack.values(dtype)?;
    let stack_shape = matrices.shape().clone();
    let y = multiply(&x, &matrices.transpose(1, 2)?, groups)?;

    let saved_stack = match stack {
        Stack::Plain(_) => Stack::Plain(matrices),
        Stack::Adapted(_) => stack.clone(),
    };
    // Only the stack's gradient needs the input.
    let is_trained = weight.is_some_and(Tensor::track_op);
    let saved_x = is_trained.then_some(x);
    let groups = groups.clone();
    let backward = move |grads: &[Option<Tensor>], wanted: &Wanted| {
        let dy = dense(only(grads)?)?;
        let mut dx = None;
        if wanted[0] {
            dx = Some(multiply(&dy, &saved_stack.values(dtype)?, &groups)?);
        }
        let mut dstack = None;
        if wanted[1]
            && let Some(x) = &saved_x
        {
            // A group without rows keeps a gradient of zeros.
            let device = x.device();
            let sums = Tensor::zeros(&stack_shape, result_dtype(dtype, device), device)?;
            write_outer_products(&sums, &operand(&dy)?, &operand(x)?, &groups)?;
            dstack = Some(narrowed(sums, dtype)?);
        }
        Ok(vec![dx, dstack])
    };
    let reads = [is_trained.then_some(xs), weight];
    let [y] = attach(&[Some(xs), weight], &reads, [Output::take(y)?], |_| {
        backward
    })?;
    Ok(y)
}

/// Each group's rows of `x` times that group's matrix of `matrices`, `[groups, in, out]`.
fn multiply(x: &Tensor, matrices: &Tensor, groups: &Groups) -> Result<Tensor> {
    let dtype = x.dtype();
    let device = x.device();
    let shape = (x.dim(0)?, matrices.dim(2)?);
    let out = empty(shape, result_dtype(dtype, device), device)?;
    let x = operand(x)?;
    for (group, rows) in used(groups) {
        let matrix = matrices.get(group)?;
        // `operand` would copy a transposed view, which a product takes as it is.
        let matrix = if matrix.is_contiguous() {
            operand(&matrix)?
        } else {
            operand(&matrix.t()?)?.t()?
        };
        let product = Product {
            a: &x.narrow(0, rows.start, rows.len())?,
            b: &matrix,
            bias: None,
            accumulate: false,
            out: &out.narrow(0, rows.start, rows.len())?,
        };
        product.run()?;
    }
    narrowed(out, dtype)
}

/// Writes `dyᵀ · x` of each group's rows to that group's matrix of `sums`.
fn write_outer_products(sums: &Tensor, dy: &Tensor, x: &Tensor, groups: &Groups) -> Result<()> {
    for (group, rows) in used(groups) {
        let product = Product {
            a: &dy.narrow(0, rows.start, rows.len())?.t()?,
            b: &x.narrow(0, rows.start, rows.len())?,
            bias: None,
            accumulate: false,
            out: &sums.get(group)?,
        };
        product.run()?;
    }
    Ok(())
}

/// The groups that have rows, each with its index.
fn used(groups: &Groups) -> impl Iterator<Item = (usize, &Range<usize>)> {
    let indexed = groups.iter().enumerate();
    indexed.filter(|(_, rows)| !rows.is_empty())
}
