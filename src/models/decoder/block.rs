//! A decoder's block: self-attention and a gated MLP, each on a branch of the residual stream.

use super::attention::{AttentionInputs, KeysAndValues, SelfAttention};
use super::config::{Activation, DecoderConfig, NormPlacement};
use super::norm::Norm;
use crate::Linear;
use crate::models::init::linear_b;
use crate::ops::{self, Fused, Gelu};
use candle_core::{Module, Result, Tensor};
use candle_nn::VarBuilder;

pub struct Block {
    attention_norm: Norm,
    attention: SelfAttention,
    mlp_norm: Norm,
    mlp: Mlp,
    post_norms: Option<PostNorms>,
}

/// The norms of the branches' results, under [`NormPlacement::Sandwich`].
struct PostNorms {
    attention: Norm,
    mlp: Norm,
}

impl Block {
    pub fn new(config: &DecoderConfig, layer: usize, vb: &VarBuilder) -> Result<Self> {
        let vb = vb.pp("model.layers").pp(layer);
        let norm = |name: &str| Norm::new(config, config.sizes.width, vb.pp(name));

        let attention_norm = norm("input_layernorm")?;
        let attention = SelfAttention::new(config, layer, vb.pp("self_attn"))?;
        // transformers gives the name `post_attention_layernorm` to another norm in each placement.
        let mlp_norm = match config.norm_placement {
            NormPlacement::Pre => norm("post_attention_layernorm")?,
            NormPlacement::Sandwich => norm("pre_feedforward_layernorm")?,
        };
        let mlp = Mlp::new(config, vb.pp("mlp"))?;
        let post_norms = match config.norm_placement {
            NormPlacement::Pre => None,
            NormPlacement::Sandwich => Some(PostNorms {
                attention: norm("post_attention_layernorm")?,
                mlp: norm("post_feedforward_layernorm")?,
            }),
        };
        Ok(Self {
            attention_norm,
            attention,
            mlp_norm,
            mlp,
            post_norms,
        })
    }

    pub fn weights(&self) -> Vec<&Tensor> {
        let mut weights = self.attention.weights();
        for layer in [&self.mlp.gate, &self.mlp.up, &self.mlp.down] {
            weights.push(layer.weight());
            weights.extend(layer.bias());
        }
        weights.extend([self.attention_norm.weight(), self.mlp_norm.weight()]);
        if let Some(norms) = &self.post_norms {
            weights.extend([norms.attention.weight(), norms.mlp.weight()]);
        }
        weights
    }

    /// Takes what [`Norm::forward_stream`] takes, and returns `[branch, stream]`.
    pub fn forward(
        &self,
        inputs: &[Tensor],
        attention_inputs: &AttentionInputs,
        cache: Option<&mut Option<KeysAndValues>>,
    ) -> Result<Vec<Tensor>> {
        self.forward_with(inputs, attention_inputs, cache, Mlp::forward)
    }

    /// [`forward`](Self::forward) in which the MLP takes long rows in parts.
    pub fn forward_in_parts(
        &self,
        inputs: &[Tensor],
        attention_inputs: &AttentionInputs,
    ) -> Result<Vec<Tensor>> {
        self.forward_with(inputs, attention_inputs, None, Mlp::forward_in_parts)
    }

    fn forward_with(
        &self,
        inputs: &[Tensor],
        attention_inputs: &AttentionInputs,
        cache: Option<&mut Option<KeysAndValues>>,
        run_mlp: fn(&Mlp, &Tensor) -> Result<Tensor>,
    ) -> Result<Vec<Tensor>> {
        let (xs, stream) = self.attention_norm.forward_stream(inputs)?;
        let mut branch = self.attention.forward(&xs, attention_inputs, cache)?;
        if let Some(norms) = &self.post_norms {
            branch = norms.attention.forward(&branch)?;
        }

        let (xs, stream) = self.mlp_norm.forward_stream(&[branch, stream])?;
        let mut branch = run_mlp(&self.mlp, &xs)?;
        if let Some(norms) = &self.post_norms {
            branch = norms.mlp.forward(&branch)?;
        }
        Ok(vec![branch, stream])
    }
}

/// `down(activation(gate(xs)) · up(xs))`.
struct Mlp {
    gate: Linear,
    up: Linear,
    down: Linear,
    activation: Activation,
}

impl Mlp {
    fn new(config: &DecoderConfig, vb: VarBuilder) -> Result<Self> {
        let width = config.sizes.width;
        let mlp_width = config.sizes.mlp_width;
        let has_bias = config.biases.mlp;
        Ok(Self {
            gate: linear_b(width, mlp_width, has_bias, vb.pp("gate_proj"))?,
            up: linear_b(width, mlp_width, has_bias, vb.pp("up_proj"))?,
            down: linear_b(mlp_width, width, has_bias, vb.pp("down_proj"))?,
            activation: config.activation,
        })
    }

    fn forward(&self, xs: &Tensor) -> Result<Tensor> {
        let layers = [&self.gate, &self.up, &self.down];
        match self.activation {
            Activation::Silu => Linear::forward_swiglu(layers, xs),
            Activation::Gelu(Gelu::Tanh) => Linear::forward_geglu(layers, xs),
            Activation::Gelu(form) => self.forward_unfused(xs, |gate| ops::gelu(gate, form)),
            Activation::Relu => self.forward_unfused(xs, ops::relu),
        }
    }

    /// Backward has three more tensors of the MLP's width, and this keeps each of them small.
    fn forward_in_parts(&self, xs: &Tensor) -> Result<Tensor> {
        const MAX_PART_ELEMENTS: usize = 1 << 28;
        let (batch, time, _) = xs.dims3()?;
        let elements = batch * time * self.up.weight().dim(0)?;
        let parts = elements.div_ceil(MAX_PART_ELEMENTS);
        if parts <= 1 {
            return self.forward(xs);
        }
        let part_time = time.div_ceil(parts);
        let mut results = Vec::new();
        for start in (0..time).step_by(part_time) {
            let part = xs.narrow(1, start, part_time.min(time - start))?;
            results.push(self.forward(&part)?);
        }
        Tensor::fused_cat(&results, 1)
    }

    fn forward_unfused(
        &self,
        xs: &Tensor,
        activation: impl Fn(&Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let [gate, up] = Linear::forward_all([&self.gate, &self.up], xs)?;
        let hidden = activation(&gate)?.fused_mul(&up)?;
        self.down.forward(&hidden)
    }
}
