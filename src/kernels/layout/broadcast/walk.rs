//! The order in which a broadcasting kernel visits the elements.

use super::MAX_OPERANDS;
use candle_core::Tensor;

/// The place of the target's stride in an [`Axis`], after those of the operands.
pub const TARGET: usize = MAX_OPERANDS;

#[derive(Clone, Copy)]
pub struct Axis {
    pub size: usize,
    /// A stride is 0 where an operand is broadcast, and where the target is reduced.
    pub strides: [usize; MAX_OPERANDS + 1],
}

impl Axis {
    pub fn is_reduced(&self) -> bool {
        self.strides[TARGET] == 0
    }

    /// Whether `outer` goes on where this axis ends, in every tensor.
    fn is_continued_by(&self, outer: &Self) -> bool {
        let mut pairs = self.strides.iter().zip(outer.strides);
        pairs.all(|(inner, outer)| inner * self.size == outer)
    }
}

/// The fewest axes that cover the elements, the innermost first. The first of them is the run.
pub struct Walk {
    pub axes: Vec<Axis>,
}

impl Walk {
    /// The `operands` have one shape. The target is contiguous, with sides of 1 where it is reduced.
    pub fn new(operands: &[Tensor], target_dims: &[usize]) -> Self {
        let mut axes: Vec<Axis> = Vec::new();
        let mut target_stride = 1;
        for (index, &size) in operands[0].dims().iter().enumerate().rev() {
            if size == 1 {
                continue;
            }
            let mut strides = [0; MAX_OPERANDS + 1];
            for (stride, operand) in strides.iter_mut().zip(operands) {
                *stride = operand.stride()[index];
            }
            if target_dims[index] != 1 {
                strides[TARGET] = target_stride;
                target_stride *= size;
            }
            let axis = Axis { size, strides };
            match axes.last_mut() {
                Some(inner) if inner.is_continued_by(&axis) => inner.size *= size,
                _ => axes.push(axis),
            }
        }
        if axes.is_empty() {
            let strides = [1; MAX_OPERANDS + 1];
            axes.push(Axis { size: 1, strides });
        }
        Self { axes }
    }

    pub fn run(&self) -> Axis {
        self.axes[0]
    }

    /// The axes that the target has, and those that are reduced.
    pub fn kept_and_reduced(&self) -> (Vec<Axis>, Vec<Axis>) {
        self.axes.iter().partition(|axis| !axis.is_reduced())
    }

    /// The number of the target's elements, and of the terms that go into each.
    pub fn results_and_terms(&self) -> (usize, usize) {
        let (kept, reduced) = self.kept_and_reduced();
        let length = |axes: &[Axis]| axes.iter().map(|axis| axis.size).product();
        (length(&kept), length(&reduced))
    }
}
