//! Products in which each expert's rows meet that expert's own matrix. All tensors of a call are
//! dense, and have one dtype.

pub mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;

use super::dispatch::Dispatch;
use crate::kernels::elementwise::pointwise::Glu;
use crate::kernels::has_tensor_cores;
use candle_core::{Result, Tensor};

/// A matrix that gives a vector for each row of a [`Dispatch`].
#[derive(Clone)]
pub struct RowOperand {
    pub values: Tensor,
    /// If so, it has a row for each token, and a product gathers those that it needs.
    pub is_by_token: bool,
}

impl RowOperand {
    pub fn by_row(values: Tensor) -> Self {
        Self {
            values,
            is_by_token: false,
        }
    }

    pub fn by_token(values: Tensor) -> Self {
        Self {
            values,
            is_by_token: true,
        }
    }

    fn width(&self) -> usize {
        self.values.dims()[1]
    }
}

/// The rows of `left`, each times its expert's matrix of `stack`, `[experts, out, in]`.
pub struct Term {
    pub left: RowOperand,
    pub stack: Tensor,
}

/// Which side of a stack's matrices is summed over.
#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    /// `left · matrixᵀ`, from `in` to `out`.
    Forward,
    /// `left · matrix`, from `out` to `in`.
    Backward,
}

/// `scale` times the sum of one or two terms.
pub struct GroupedProduct<'a> {
    pub dispatch: &'a Dispatch,
    pub terms: &'a [Term],
    pub direction: Direction,
    pub scale: f64,
}

/// What [`GroupedProduct::glu`] gives.
pub struct GluOutputs {
    /// `activation(gate) · up` times each row's weight.
    pub hidden: Tensor,
    /// The product itself, if it was to be kept.
    pub gate_up: Option<Tensor>,
}

impl GroupedProduct<'_> {
    /// The result, with a row for each row of the dispatch.
    pub fn run(&self) -> Result<Tensor> {
        on_device!(self.dispatch.rows.device(), multiply(self))
    }

    /// Takes a forward product with a scale of 1 as gate and up, side by side. `row_weights` are f32.
    /// All its widths, and half of the result's, must [suit the tensor cores](suits_tensor_cores).
    pub fn glu(&self, kind: Glu, row_weights: &Tensor, keeps_gate_up: bool) -> Result<GluOutputs> {
        on_gpu!(
            row_weights.device(),
            glu(self, kind, row_weights, keeps_gate_up)
        )
    }

    fn columns(&self) -> usize {
        let stack = self.terms[0].stack.dims();
        match self.direction {
            Direction::Forward => stack[1],
            Direction::Backward => stack[2],
        }
    }
}

/// For each expert, the sum over its rows of `leftᵀ · right`. An expert without rows gets zeros.
pub fn outer_products(
    dispatch: &Dispatch,
    left: &RowOperand,
    right: &RowOperand,
) -> Result<Tensor> {
    on_device!(
        dispatch.rows.device(),
        outer_products(dispatch, left, right)
    )
}

/// The tensor cores' kernels copy 16 bytes at a time, which is this many elements.
pub const ALIGNMENT: usize = 8;

/// Whether products of tensors `like` this one, with these `widths`, run on the tensor cores.
pub fn suits_tensor_cores(like: &Tensor, widths: &[usize]) -> bool {
    has_tensor_cores(like) && widths.iter().all(|width| width.is_multiple_of(ALIGNMENT))
}
