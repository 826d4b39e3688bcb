//! A formula of operands that broadcast, in any layout and any mix of float dtypes. It is evaluated
//! in f32, and its values are stored or reduced in the same pass.

pub mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;

mod formula;
mod walk;

pub use formula::Formula;

use crate::kernels::layout::channels::{are_last, order_last};
use crate::kernels::runtime::device::empty;
use crate::kernels::runtime::storage::check_present;
use candle_core::{DType, Result, Shape, Tensor, bail};
use std::cmp::Reverse;
use walk::Walk;

const MAX_OPERANDS: usize = 4;

#[derive(Clone, Copy, PartialEq)]
pub enum Reducer {
    Sum,
    /// The maximum, in which a NaN wins.
    Max,
}

/// A formula with its operands, which are floats on one device.
#[derive(Clone)]
pub struct Expression {
    formula: Formula,
    /// The formula's `p` and `q`.
    numbers: [f32; 2],
    /// Detached views that all have the shape of the result.
    operands: Vec<Tensor>,
}

/// One call of a back end.
struct Job<'a> {
    expression: &'a Expression,
    walk: Walk,
    reducer: Reducer,
    /// Multiplies the result of a reduction.
    factor: f32,
}

impl Expression {
    pub fn new(formula: Formula, operands: &[&Tensor]) -> Result<Self> {
        if operands.len() != formula.operands() {
            bail!("the formula {formula:?} cannot take {operands:?}");
        }
        let mut shape = operands[0].shape().clone();
        for operand in operands {
            check_present(operand, &operand.storage_and_layout().0)?;
            shape = shape.broadcast_shape_binary_op(operand.shape(), "broadcast")?;
        }
        let views = operands.iter().map(|x| x.detach().broadcast_as(&shape));
        Ok(Self {
            formula,
            numbers: [1.0, 0.0],
            operands: views.collect::<Result<_>>()?,
        })
    }

    /// The values of one tensor.
    pub fn of(tensor: &Tensor) -> Result<Self> {
        Self::new(Formula::Copy, &[tensor])
    }

    /// Sets the formula's `p` and `q`.
    pub fn with_numbers(self, p: f64, q: f64) -> Self {
        let numbers = [p as f32, q as f32];
        Self { numbers, ..self }
    }

    /// The values, as a new contiguous tensor.
    pub fn contiguous(&self, dtype: DType) -> Result<Tensor> {
        self.run(self.operands[0].dims(), Reducer::Sum, 1.0, dtype)
    }

    /// The values, as a new tensor. It is contiguous, unless the largest operand is a batch of
    /// images whose channels are last: the next op on images will want the result so too.
    pub fn values(&self, dtype: DType) -> Result<Tensor> {
        let largest = self.largest_operand();
        if largest.rank() < 4 || !are_last(largest) {
            return self.contiguous(dtype);
        }
        let order = order_last(largest.rank());
        let values = self.permuted(&order)?.contiguous(dtype)?;
        values.permute(inverse(&order))
    }

    /// Sums the values down to a `shape` that broadcasts to theirs.
    pub fn sum_to(&self, shape: &Shape, dtype: DType) -> Result<Tensor> {
        if shape == self.operands[0].shape() {
            return self.values(dtype);
        }
        self.reduce(Reducer::Sum, shape, 1.0, dtype)
    }

    /// Reduces the values down to a `shape` that broadcasts to theirs, and multiplies by `factor`.
    /// The result is new and contiguous. With no terms, it is 0 times `factor`.
    pub fn reduce(
        &self,
        reducer: Reducer,
        shape: &Shape,
        factor: f64,
        dtype: DType,
    ) -> Result<Tensor> {
        let largest = self.largest_operand();
        if largest.elem_count() == 0 && shape.elem_count() != 0 {
            let zeros = Tensor::zeros(shape, dtype, largest.device())?;
            let scaled = Self::new(Formula::Affine, &[&zeros])?.with_numbers(factor, 0.0);
            return scaled.contiguous(dtype);
        }
        let mut dims = vec![1; largest.rank() - shape.rank()];
        dims.extend(shape.dims());

        // Most of the bytes are the largest operand's, so the walk follows its memory.
        let mut order = Vec::from_iter(0..dims.len());
        order.sort_by_key(|&axis| match largest.stride()[axis] {
            0 => Reverse(usize::MAX),
            stride => Reverse(stride),
        });
        let permuted_dims = Vec::from_iter(order.iter().map(|&axis| dims[axis]));
        let permuted = self.permuted(&order)?;
        let result = permuted.run(&permuted_dims, reducer, factor as f32, dtype)?;
        if result.rank() == 0 {
            return Ok(result);
        }
        let mut result = result.permute(inverse(&order))?;
        if !result.is_contiguous() {
            result = Self::of(&result)?.contiguous(dtype)?;
        }
        result.reshape(shape)
    }

    /// The first of the operands that have the most elements in memory.
    fn largest_operand(&self) -> &Tensor {
        let stored = |operand: &Tensor| -> usize {
            let sides = operand.dims().iter().zip(operand.stride());
            let own_sides = sides.filter(|(_, stride)| **stride != 0);
            own_sides.map(|(size, _)| size).product()
        };
        let mut largest = &self.operands[0];
        for operand in &self.operands {
            if stored(operand) > stored(largest) {
                largest = operand;
            }
        }
        largest
    }

    fn permuted(&self, order: &[usize]) -> Result<Self> {
        let views = self.operands.iter().map(|operand| operand.permute(order));
        Ok(Self {
            operands: views.collect::<Result<_>>()?,
            ..*self
        })
    }

    /// A contiguous result of `dims`, which are 1 where an axis is reduced.
    fn run(&self, dims: &[usize], reducer: Reducer, factor: f32, dtype: DType) -> Result<Tensor> {
        let device = self.operands[0].device();
        if dims.contains(&0) {
            return empty(dims, dtype, device);
        }
        let mut job = Job {
            expression: self,
            walk: Walk::new(&self.operands, dims),
            reducer,
            factor,
        };
        let slices = on_device!(device, slices(&job))?;
        if slices == 1 {
            let target = empty(dims, dtype, device)?;
            on_device!(device, run(&job, 1, &target))?;
            return Ok(target);
        }
        // Few results would leave most of the device idle, so their terms are reduced in slices.
        let partials = empty([&[slices], dims].concat(), DType::F32, device)?;
        job.factor = 1.0;
        on_device!(device, run(&job, slices, &partials))?;
        let total = Self::of(&partials)?.run(&[&[1], dims].concat(), reducer, factor, dtype)?;
        total.reshape(dims)
    }
}

/// The order of axes that undoes `order`.
fn inverse(order: &[usize]) -> Vec<usize> {
    let mut inverse = vec![0; order.len()];
    for (place, &axis) in order.iter().enumerate() {
        inverse[axis] = place;
    }
    inverse
}

/// Sums a tensor down to a `shape` that broadcasts to it, as PyTorch's `sum_to_size` does. The
/// result is new unless there is nothing to sum.
pub fn sum_to(tensor: &Tensor, shape: &Shape) -> Result<Tensor> {
    if tensor.shape() == shape {
        return Ok(tensor.detach());
    }
    Expression::of(tensor)?.sum_to(shape, tensor.dtype())
}
