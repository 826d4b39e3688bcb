use crate::ops::{Gelu, adapted::adapted_linear, linear::linear as plain_linear};
use crate::param::Adapted;
use candle_core::{Module, Result, Tensor};
use candle_nn::VarBuilder;
use std::sync::Arc;

/// `x · weightᵀ + bias`: `candle_nn::Linear` that also runs in bf16 on the CPU, sums the bias's
/// gradient in f32, and computes no gradient for a frozen weight.
///
/// If its map has given the weight an [adapter](crate::lora) or keeps it in NF4, it applies that too.
#[derive(Clone, Debug)]
pub struct Linear {
    stock: candle_nn::Linear,
    adapted: Option<Arc<Adapted>>,
}

impl Linear {
    /// From a weight of shape `[out, in]` and a bias of shape `[out]`.
    pub fn new(weight: Tensor, bias: Option<Tensor>) -> Self {
        Self { adapted: Adapted::claim(&weight), stock: candle_nn::Linear::new(weight, bias) }
    }

    /// The weight, of shape `[out, in]`, without any adapter.
    pub fn weight(&self) -> &Tensor {
        self.stock.weight()
    }

    /// The bias, if there is one.
    pub fn bias(&self) -> Option<&Tensor> {
        self.stock.bias()
    }

    /// The layer and a GELU after it, whose backward shares a pass with the bias's.
    pub fn forward_gelu(&self, xs: &Tensor, gelu: Gelu) -> Result<Tensor> {
        match self.adapted {
            Some(_) => crate::ops::gelu(&self.forward(xs)?, gelu),
            None => plain_linear(xs, self.weight(), self.bias(), Some(gelu)),
        }
    }
}

impl Module for Linear {
    fn forward(&self, xs: &Tensor) -> Result<Tensor> {
        match &self.adapted {
            Some(adapted) => adapted_linear(xs, adapted, self.bias()),
            None => plain_linear(xs, self.weight(), self.bias(), None),
        }
    }
}

/// A [`Linear`] with the tensors `weight` and `bias`.
pub fn linear(in_dim: usize, out_dim: usize, vb: VarBuilder) -> Result<Linear> {
    linear_b(in_dim, out_dim, true, vb)
}

/// A [`Linear`] with only the tensor `weight`.
pub fn linear_no_bias(in_dim: usize, out_dim: usize, vb: VarBuilder) -> Result<Linear> {
    linear_b(in_dim, out_dim, false, vb)
}

/// A [`Linear`] with or without a bias.
pub fn linear_b(in_dim: usize, out_dim: usize, bias: bool, vb: VarBuilder) -> Result<Linear> {
    let stock = candle_nn::linear_b(in_dim, out_dim, bias, vb)?;
    Ok(Linear::new(stock.weight().clone(), stock.bias().cloned()))
}
