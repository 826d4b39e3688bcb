//! The products of adapters: a large matrix with thin factors, and any dropout on that matrix.
//!
//! From sm_80 on, half types have kernels that read the large matrix once and never write a dropped
//! copy. Elsewhere the same results are composed of dropout and plain products.

#[cfg(feature = "cuda")]
mod cuda;

use super::product::{product, scaled_product_into};
use crate::kernels::elementwise::pointwise::{self, Op, map};
use crate::kernels::elementwise::random::Dropout;
use candle_core::{Context, Result, Tensor};

/// Up to two products of a dense matrix `x`, after its dropout. All tensors are
/// [operands](super::product::operand) of one dtype.
pub struct Job<'a> {
    pub x: Tensor,
    pub dropout: Option<&'a Dropout>,
    /// `x · factor`.
    pub by_row: Option<Part>,
    /// `xᵀ · factor`.
    pub by_column: Option<Part>,
}

/// One product, which is written to `out` times `scale`. Both matrices have a column for each unit
/// of the rank, and may be transposed views.
pub struct Part {
    pub factor: Tensor,
    pub out: Tensor,
    pub scale: f64,
}

/// One term of [`expand`]: `dropout(left · rightᵀ)`.
pub struct DroppedTerm<'a> {
    pub left: Tensor,
    pub right: Tensor,
    pub dropout: &'a Dropout,
}

/// Runs jobs whose matrices have as many rows, and that all have the same parts, and dropout or none.
pub fn run(jobs: &[Job]) -> Result<()> {
    #[cfg(feature = "cuda")]
    if cuda::try_run(jobs)? {
        return Ok(());
    }
    for job in jobs {
        let x = match job.dropout {
            Some(dropout) => dropped(&job.x, dropout)?,
            None => job.x.clone(),
        };
        if let Some(part) = &job.by_row {
            part.multiply(&x)?;
        }
        if let Some(part) = &job.by_column {
            part.multiply(&x.t()?)?;
        }
    }
    Ok(())
}

/// The sum of terms of one shape, as a new dense matrix.
pub fn expand(terms: &[DroppedTerm]) -> Result<Tensor> {
    #[cfg(feature = "cuda")]
    if let Some(sum) = cuda::try_expand(terms)? {
        return Ok(sum);
    }
    let mut sum = None;
    for term in terms {
        let whole = product(&term.left, &term.right.t()?, None, term.left.dtype())?;
        let kept = dropped(&whole, term.dropout)?;
        sum = Some(match sum {
            Some(sum) => pointwise::add(&sum, &kept)?.into_tensor(),
            None => kept,
        });
    }
    sum.context("a sum of adapters has no term")
}

impl Part {
    fn multiply(&self, x: &Tensor) -> Result<()> {
        if self.out.stride()[1] == 1 {
            return scaled_product_into(&self.out, x, &self.factor, self.scale);
        }
        // A product writes rows, so a transposed result is computed as its transpose.
        scaled_product_into(&self.out.t()?, &self.factor.t()?, &x.t()?, self.scale)
    }
}

fn dropped(matrix: &Tensor, dropout: &Dropout) -> Result<Tensor> {
    let [kept] = map(Op::DropoutBySquares(dropout), &[matrix])?;
    Ok(kept.into_tensor())
}
