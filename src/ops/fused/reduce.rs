//! Sums and means, and the shapes of all reductions.

use super::record;
use crate::autograd::span;
use crate::kernels;
use crate::kernels::layout::broadcast::{Expression, Formula, Reducer};
use candle_core::shape::Dims;
use candle_core::{Result, Shape, Tensor};

/// The shape with a size of 1 in each of `dims`.
pub fn collapsed(shape: &Shape, dims: &[usize]) -> Shape {
    let mut sizes = shape.dims().to_vec();
    for &axis in dims {
        sizes[axis] = 1;
    }
    sizes.into()
}

/// The shapes of a reduction's result.
pub struct Reduced {
    /// The input's shape, with a size of 1 in each dimension that is reduced.
    pub shape: Shape,
    /// The shape that the caller gets.
    result_shape: Shape,
    /// The number of elements that go into each result.
    pub terms: usize,
}

impl Reduced {
    /// Checks the arguments of `op`. Unless `keepdim`, its result lacks `dims`.
    pub fn new(op: &'static str, xs: &Tensor, dims: impl Dims, keepdim: bool) -> Result<Self> {
        kernels::check_supported(xs, format_args!("{op}: the input"))?;
        let dims = dims.to_indexes(xs.shape(), op)?;
        let shape = collapsed(xs.shape(), &dims);
        let mut result_dims = Vec::new();
        for (axis, &size) in shape.dims().iter().enumerate() {
            if keepdim || !dims.contains(&axis) {
                result_dims.push(size);
            }
        }
        Ok(Self {
            shape,
            result_shape: result_dims.into(),
            terms: dims.iter().map(|&axis| xs.dims()[axis]).product(),
        })
    }

    pub fn as_result(&self, values: &Tensor) -> Result<Tensor> {
        values.reshape(&self.result_shape)
    }

    /// The result's gradient, in a shape that broadcasts to the input's.
    pub fn with_all_dims(&self, dy: &Tensor) -> Result<Tensor> {
        dy.reshape(&self.shape)
    }
}

#[derive(Clone, Copy)]
pub enum Reduction {
    Sum,
    Mean,
}

impl Reduction {
    /// Reduces `dims`, and removes them.
    pub fn over(self, xs: &Tensor, dims: impl Dims) -> Result<Tensor> {
        self.run(xs, dims, false)
    }

    /// Reduces `dims`, and leaves them with a size of 1.
    pub fn over_keepdim(self, xs: &Tensor, dims: impl Dims) -> Result<Tensor> {
        self.run(xs, dims, true)
    }

    fn run(self, xs: &Tensor, dims: impl Dims, keepdim: bool) -> Result<Tensor> {
        let op = match self {
            Self::Sum => "sum",
            Self::Mean => "mean",
        };
        let reduced = Reduced::new(op, xs, dims, keepdim)?;
        let _span = span(op, xs);
        let factor = match self {
            Self::Sum => 1.0,
            Self::Mean => (reduced.terms as f64).recip(),
        };
        let result =
            Expression::of(xs)?.reduce(Reducer::Sum, &reduced.shape, factor, xs.dtype())?;
        let shape = xs.shape().clone();
        record(&[xs], &[], reduced.as_result(&result)?, move |_, dy| {
            let dy = reduced.with_all_dims(dy)?.broadcast_as(&shape)?;
            let dx = Expression::new(Formula::Affine, &[&dy])?.with_numbers(factor, 0.0);
            dx.contiguous(dy.dtype())
        })
    }
}
