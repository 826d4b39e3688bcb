use crate::ops::linear::{Layer, forward_all, forward_swiglu, linear as plain_linear};
use crate::ops::{Gelu, silu_mul};
use crate::param::{Adapted, Fp8Mark, suits_fp8};
use candle_core::{Module, Result, Tensor};
use candle_nn::VarBuilder;

/// `x · weightᵀ + bias`: `candle_nn::Linear` that also runs in bf16 on the CPU, sums the bias's
/// gradient in f32, and computes no gradient for a frozen weight.
///
/// If its map has given the weight an [adapter](crate::lora) or keeps it in NF4, it applies that too.
#[derive(Clone, Debug)]
pub struct Linear(Layer);

impl Linear {
    /// From a weight of shape `[out, in]` and a bias of shape `[out]`.
    pub fn new(weight: Tensor, bias: Option<Tensor>) -> Self {
        let is_marked = Fp8Mark::is_on(&weight);
        Self(Layer { adapted: Adapted::claim(&weight), weight, bias, is_fp8: false }).fp8(is_marked)
    }

    /// Whether its three products take their operands in FP8, each with a scale from its largest magnitude: e4m3 for the
    /// input and the weight, and e5m2 for the gradient. A layer of which a width is no multiple of 16 stays as it is.
    ///
    /// It needs a GPU of sm_89 or newer. The CPU rounds alike, and is no faster for it.
    #[must_use]
    pub fn fp8(self, is_on: bool) -> Self {
        Self(Layer { is_fp8: is_on && suits_fp8(self.weight()), ..self.0 })
    }

    /// Whether it multiplies in FP8.
    pub fn is_fp8(&self) -> bool {
        self.0.is_fp8
    }

    /// The weight, of shape `[out, in]`, without any adapter.
    pub fn weight(&self) -> &Tensor {
        &self.0.weight
    }

    /// The bias, if there is one.
    pub fn bias(&self) -> Option<&Tensor> {
        self.0.bias.as_ref()
    }

    /// The layer and a GELU after it, whose backward shares a pass with the bias's.
    pub fn forward_gelu(&self, xs: &Tensor, gelu: Gelu) -> Result<Tensor> {
        match self.is_plain() {
            true => plain_linear(xs, self.weight(), self.bias(), Some(gelu)),
            false => crate::ops::gelu(&self.forward(xs)?, gelu),
        }
    }

    /// The results of layers that take the same input, such as q, k and v. They share their passes over it, and the
    /// products themselves sum its gradient. In FP8 they share their scales too.
    ///
    /// ```
    /// # use candle_apex::{Linear, amp::{MixedVarMap, Precision}, linear};
    /// # use candle_core::{DType, Device, Tensor};
    /// # let vb = MixedVarMap::new(Precision::F32).var_builder(&Device::Cpu);
    /// # let xs = Tensor::ones((5, 8), DType::F32, &Device::Cpu)?;
    /// let [q, k, v] = [linear(8, 8, vb.pp("q"))?, linear(8, 4, vb.pp("k"))?, linear(8, 4, vb.pp("v"))?];
    /// let [q, k, v] = Linear::forward_all([&q, &k, &v], &xs)?;
    /// assert_eq!([q.dims(), k.dims()], [[5, 8], [5, 4]]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn forward_all<const N: usize>(layers: [&Self; N], xs: &Tensor) -> Result<[Tensor; N]> {
        let results = match N > 1 && layers.iter().all(|layer| layer.is_fp8() == layers[0].is_fp8()) {
            true => forward_all(&layers.map(|layer| &layer.0), xs)?,
            false => layers.iter().map(|layer| layer.forward(xs)).collect::<Result<_>>()?,
        };
        Ok(std::array::from_fn(|index| results[index].clone()))
    }

    /// `down(silu(gate(xs)) · up(xs))`, the MLP of a Llama. It keeps a third less for backward than the separate calls,
    /// and on Hopper SwiGLU is part of the products.
    pub fn forward_swiglu([gate, up, down]: [&Self; 3], xs: &Tensor) -> Result<Tensor> {
        match gate.is_fp8() == up.is_fp8() {
            true => forward_swiglu([&gate.0, &up.0, &down.0], xs),
            false => down.forward(&silu_mul(&gate.forward(xs)?, &up.forward(xs)?)?),
        }
    }

    fn is_plain(&self) -> bool {
        self.0.adapted.is_none() && !self.0.is_fp8
    }
}

impl Module for Linear {
    fn forward(&self, xs: &Tensor) -> Result<Tensor> {
        match self.is_plain() {
            true => plain_linear(xs, self.weight(), self.bias(), None),
            false => Ok(forward_all(&[&self.0], xs)?.remove(0)),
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
