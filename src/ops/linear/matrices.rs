//! The activations and gradients that a group of layers multiplies.

use crate::kernels::matmul::fp8::Cast;
use crate::kernels::matmul::operand::Operand;
use crate::kernels::matmul::product::operand;
use crate::kernels::reduce::columns::bias_grad;
use candle_core::{Result, Tensor};

/// A group's input, or the gradients of its results: dense matrices, their cast to FP8, or both.
/// Products take the cast if there is one.
#[derive(Default)]
pub struct Matrices {
    pub plain: Vec<Tensor>,
    pub fp8: Option<Cast>,
    /// The column sums of the first matrix, if the kernel that wrote it gave those too.
    pub known_sums: Option<Tensor>,
}

impl Matrices {
    pub fn only_fp8(cast: Cast) -> Self {
        Self {
            fp8: Some(cast),
            ..Self::default()
        }
    }

    /// The operands of a product that sums over the features. In FP8 the matrices make up one.
    pub fn rowwise(&self) -> Result<Vec<Operand>> {
        if let Some(cast) = &self.fp8 {
            return Ok(cast.rowwise.clone());
        }
        let mut operands = Vec::new();
        for matrix in &self.plain {
            operands.push(Operand::unscaled(operand(matrix)?));
        }
        Ok(operands)
    }

    /// One matrix summed over the tokens, as a bias's gradient is.
    pub fn column_sums(&self, index: usize) -> Result<Tensor> {
        match &self.known_sums {
            Some(sums) if index == 0 => Ok(sums.clone()),
            _ => Ok(bias_grad(&self.plain[index], None)?.1),
        }
    }

    /// One matrix as the operand of a product that sums over the tokens.
    pub fn columnwise(&self, index: usize) -> Result<Operand> {
        match &self.fp8 {
            Some(cast) => Ok(cast.columnwise[index].clone()),
            None => Ok(Operand::unscaled(operand(&self.plain[index])?.t()?)),
        }
    }
}
