//! The linear layer, and the fused ways to run several of them together.

use crate::kernels::elementwise::pointwise::Glu;
use crate::ops::linear::{
    Layer, forward_all, forward_attention, forward_glu, forward_mlp, linear as plain_linear,
};
use crate::ops::rope::Rope;
use crate::ops::{self, Attention, Fused, Gelu};
use crate::param::{Adapted, LayerPart, Marked, Marks, Style, suits_fp8};
use candle_core::{DType, Module, Result, Tensor, bail};
use candle_nn::VarBuilder;
use std::sync::Arc;

/// `x · weightᵀ + bias`: `candle_nn::Linear` that also runs in bf16 on the CPU, sums the bias's
/// gradient in f32, and computes no gradient for a frozen weight.
///
/// If its map has given the weight an [adapter](crate::lora), keeps it in NF4, or has
/// [split it](crate::amp::MixedVarMap::split_layers) over ranks, it applies that too.
#[derive(Clone, Debug)]
pub struct Linear {
    /// What this rank computes by itself.
    layer: Layer,
    /// Under tensor parallelism, the slice of the layer that this rank has.
    part: Option<Arc<LayerPart>>,
    /// The bias of a layer that is split by rows, which is added once, to the ranks' sum.
    late_bias: Option<Tensor>,
    /// A fused loss takes the bare weight, and must still find how that is split.
    _marks: Option<Arc<Marked>>,
}

impl Linear {
    /// From a weight of shape `[out, in]` and a bias of shape `[out]`.
    pub fn new(weight: Tensor, mut bias: Option<Tensor>) -> Self {
        let Marks {
            is_fp8,
            is_sharded,
            part,
        } = Marks::of(&weight);
        let mut late_bias = None;
        if let Some(part) = &part {
            part.claim();
            if part.style == Style::Rows {
                late_bias = bias.take();
            }
        }
        let marks = Marks::hold(&weight);
        let layer = Layer {
            adapted: Adapted::claim(&weight),
            weight,
            bias,
            is_fp8: false,
            is_sharded,
        };
        Self {
            layer,
            part,
            late_bias,
            _marks: marks,
        }
        .fp8(is_fp8)
    }

    /// Sets whether its three products take their operands in FP8, each with a scale from its amax:
    /// e4m3 for the input and the weight, and e5m2 for the gradient. A layer stays as it is unless
    /// both of its widths are multiples of 16.
    ///
    /// It needs a GPU of sm_89 or newer. The CPU rounds alike, and is no faster for it.
    #[must_use]
    pub fn fp8(self, is_on: bool) -> Self {
        let is_fp8 = is_on && suits_fp8(self.weight());
        Self {
            layer: Layer {
                is_fp8,
                ..self.layer
            },
            ..self
        }
    }

    /// Whether it multiplies in FP8.
    pub fn is_fp8(&self) -> bool {
        self.layer.is_fp8
    }

    /// The weight, of shape `[out, in]`, without any adapter.
    pub fn weight(&self) -> &Tensor {
        &self.layer.weight
    }

    /// The width of its result. That differs from the weight's rows if the layer is split by
    /// vocabulary, since it then gathers all ranks' results.
    pub fn out_dim(&self) -> Result<usize> {
        match &self.part {
            Some(part) if part.style == Style::Vocabulary => Ok(part.total()),
            _ => self.weight().dim(0),
        }
    }

    /// The weight's name in its map, if the layer has a low-rank [adapter](crate::lora).
    pub fn adapted_name(&self) -> Option<&str> {
        let adapted = self.layer.adapted.as_ref()?;
        let is_low_rank = adapted.adapter.is_some() && adapted.token_rows().is_none();
        is_low_rank.then_some(&adapted.name)
    }

    /// The bias, if there is one.
    pub fn bias(&self) -> Option<&Tensor> {
        self.layer.bias.as_ref().or(self.late_bias.as_ref())
    }

    /// The layer and a GELU after it. One kernel gives the gradients of the GELU and the bias.
    pub fn forward_gelu(&self, xs: &Tensor, gelu: Gelu) -> Result<Tensor> {
        // With a split by rows, the GELU must wait for the ranks' sum.
        if !self.is_plain() || self.style() == Some(Style::Rows) {
            return ops::gelu(&self.forward(xs)?, gelu);
        }
        let xs = self.input(xs)?;
        self.finish(plain_linear(&xs, self.weight(), self.bias(), Some(gelu))?)
    }

    /// The results of layers that take the same input, such as q, k and v. They share their passes
    /// over the input, and the products themselves sum its gradient. In FP8 they share their scales
    /// too.
    ///
    /// ```
    /// # use candle_apex::{Linear, amp::{MixedVarMap, Precision}, linear};
    /// # use candle_core::{DType, Device, Tensor};
    /// # let vb = MixedVarMap::new(Precision::F32).var_builder(&Device::Cpu);
    /// # let xs = Tensor::ones((5, 8), DType::F32, &Device::Cpu)?;
    /// let q = linear(8, 8, vb.pp("q"))?;
    /// let k = linear(8, 4, vb.pp("k"))?;
    /// let v = linear(8, 4, vb.pp("v"))?;
    /// let [q, k, v] = Linear::forward_all([&q, &k, &v], &xs)?;
    /// assert_eq!([q.dims(), k.dims()], [[5, 8], [5, 4]]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn forward_all<const N: usize>(layers: [&Self; N], xs: &Tensor) -> Result<[Tensor; N]> {
        let mut results = Vec::new();
        if N > 1 && all_equal(layers.map(Self::is_split_by_outputs)) {
            let products = Self::own_products(layers, &layers[0].input(xs)?)?;
            for (layer, product) in layers.iter().zip(products) {
                results.push(layer.finish(product)?);
            }
        } else {
            for layer in layers {
                results.push(layer.forward(xs)?);
            }
        }
        Ok(std::array::from_fn(|index| results[index].clone()))
    }

    /// `attention` on `rope(q(xs))`, `rope(k(xs))` and `v(xs)`, from `[batch, time, width]` to
    /// `[batch, time, heads·size]`.
    ///
    /// On a GPU, rope is fused into attention's backward, and on Hopper into the forward product
    /// too. That takes f32 tables, and whole heads of 64, 128 or 256 that are not interleaved.
    pub fn forward_attention(
        qkv: [&Self; 3],
        xs: &Tensor,
        rope: &Rope,
        attention: &Attention,
    ) -> Result<Tensor> {
        let are_alike = all_equal(qkv.map(Self::style)) && all_equal(qkv.map(Self::is_fp8));
        let needs_collective = matches!(qkv[0].style(), Some(Style::Rows | Style::Vocabulary));
        if are_alike && !needs_collective && !attention.has_own_weights() {
            let plan =
                |shape: &[usize], heads| rope.plan_flat("forward_attention", xs, shape, heads);
            let layers = qkv.map(|layer| &layer.layer);
            return forward_attention(layers, &qkv[0].input(xs)?, plan, attention);
        }
        let [q, k, v] = Self::forward_all(qkv, xs)?;
        let [heads, kv_heads] = attention.heads();
        let q = rope.forward_flat(&q, heads)?;
        let k = rope.forward_flat(&k, kv_heads)?;
        attention.forward(&q, &k, &v)
    }

    /// `down(gelu(up(xs)))`, the MLP of a GPT-2 or a BERT. On Hopper, the GELU is fused into the
    /// products in both passes.
    pub fn forward_mlp([up, down]: [&Self; 2], xs: &Tensor, gelu: Gelu) -> Result<Tensor> {
        let can_fuse = |layer: &Self| layer.is_plain() && layer.part.is_none();
        if can_fuse(up)
            && can_fuse(down)
            && let Some(ys) = forward_mlp([&up.layer, &down.layer], xs, gelu)?
        {
            return Ok(ys);
        }
        down.forward(&up.forward_gelu(xs, gelu)?)
    }

    /// `down(silu(gate(xs)) · up(xs))`, the MLP of a Llama. It keeps a third less memory for
    /// backward than the separate calls do, and on Hopper the SwiGLU is fused into the products.
    pub fn forward_swiglu(gate_up_down: [&Self; 3], xs: &Tensor) -> Result<Tensor> {
        Self::forward_gated("forward_swiglu", Glu::Swiglu, gate_up_down, xs)
    }

    /// [`forward_swiglu`](Self::forward_swiglu) with GELU in its tanh form for SiLU, as Gemma has it.
    pub fn forward_geglu(gate_up_down: [&Self; 3], xs: &Tensor) -> Result<Tensor> {
        Self::forward_gated("forward_geglu", Glu::Geglu, gate_up_down, xs)
    }

    fn forward_gated(
        op: &str,
        kind: Glu,
        [gate, up, down]: [&Self; 3],
        xs: &Tensor,
    ) -> Result<Tensor> {
        let styles = [gate, up, down].map(Self::style);
        let split_styles = [Style::Columns, Style::Columns, Style::Rows].map(Some);
        if styles != [None; 3] && styles != split_styles {
            bail!(
                "{op}: gate, up and down are split as {styles:?}; split the first two by \
                 columns, and down by rows"
            );
        }
        let xs = gate.input(xs)?;
        let product = if gate.is_fp8() == up.is_fp8() {
            forward_glu(op, kind, [&gate.layer, &up.layer, &down.layer], &xs)?
        } else {
            let gate = gate.own_product(&xs)?;
            let up = up.own_product(&xs)?;
            let hidden = match kind {
                Glu::Swiglu => ops::silu_mul(&gate, &up)?,
                Glu::Geglu => ops::gelu(&gate, Gelu::Tanh)?.fused_mul(&up)?,
            };
            down.own_product(&hidden)?
        };
        down.finish(product)
    }

    /// The layer's result in f32. A plain layer computes it from operands in f32.
    pub(crate) fn forward_in_f32(&self, xs: &Tensor) -> Result<Tensor> {
        if !self.is_plain() || self.part.is_some() {
            return self.forward(xs)?.fused_to_dtype(DType::F32);
        }
        let wide = |tensor: &Tensor| tensor.fused_to_dtype(DType::F32);
        let bias = self.bias().map(wide).transpose()?;
        plain_linear(&wide(xs)?, &wide(self.weight())?, bias.as_ref(), None)
    }

    /// Whether it is an ordinary product: with no adapter, and in neither NF4 nor FP8.
    fn is_plain(&self) -> bool {
        self.layer.adapted.is_none() && !self.layer.is_fp8
    }

    fn style(&self) -> Option<Style> {
        self.part.as_ref().map(|part| part.style)
    }

    fn is_split_by_outputs(&self) -> bool {
        self.style().is_some_and(|style| style != Style::Rows)
    }

    /// What this rank multiplies. A layer that is split by its outputs needs all ranks' tokens.
    fn input(&self, xs: &Tensor) -> Result<Tensor> {
        match &self.part {
            Some(part) if self.is_split_by_outputs() => part.whole_input(xs),
            _ => Ok(xs.clone()),
        }
    }

    /// The product with the weight, or with this rank's slice of it.
    fn own_product(&self, xs: &Tensor) -> Result<Tensor> {
        if self.is_plain() {
            plain_linear(xs, self.weight(), self.layer.bias.as_ref(), None)
        } else {
            Ok(forward_all(&[&self.layer], xs)?.remove(0))
        }
    }

    /// The [`own_product`](Self::own_product) of each layer, in one op if their precisions agree.
    fn own_products<const N: usize>(layers: [&Self; N], xs: &Tensor) -> Result<Vec<Tensor>> {
        if all_equal(layers.map(Self::is_fp8)) {
            forward_all(&layers.map(|layer| &layer.layer), xs)
        } else {
            layers.iter().map(|layer| layer.own_product(xs)).collect()
        }
    }

    /// The layer's result, from this rank's product.
    fn finish(&self, product: Tensor) -> Result<Tensor> {
        let Some(part) = &self.part else {
            return Ok(product);
        };
        match part.style {
            Style::Rows => {
                let sum = part.sum(&product)?;
                match &self.late_bias {
                    Some(bias) => sum.fused_add(bias),
                    None => Ok(sum),
                }
            }
            Style::Vocabulary => {
                let last_dim = product.rank() - 1;
                part.peers().gather_parts(&product, last_dim, &part.sizes)
            }
            Style::Columns | Style::Heads { .. } => Ok(product),
        }
    }
}

fn all_equal<T: PartialEq, const N: usize>(values: [T; N]) -> bool {
    values.iter().all(|value| *value == values[0])
}

impl Module for Linear {
    fn forward(&self, xs: &Tensor) -> Result<Tensor> {
        let xs = self.input(xs)?;
        self.finish(self.own_product(&xs)?)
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
