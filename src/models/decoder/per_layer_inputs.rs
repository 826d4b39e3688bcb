//! A second embedding of each token for each block, which gates a third branch of that block.

use super::config::DecoderConfig;
use super::embedding::TokenEmbedding;
use super::norm::Norm;
use crate::Linear;
use crate::models::Stream;
use crate::models::init::{INIT_STDEV, linear_b, normal};
use crate::ops::{Fused, GatedActivation};
use candle_core::{Module, Result, Tensor};
use candle_nn::VarBuilder;
use std::f64::consts::FRAC_1_SQRT_2;

/// The stream's name for the inputs of all blocks, side by side in `[batch, time, layers·width]`.
pub const PER_LAYER_INPUTS: &str = "per_layer_inputs";

/// Makes the inputs from a table and from a projection of the main embeddings.
pub struct PerLayerEmbedding {
    table: TokenEmbedding,
    projection: Linear,
    norm: Norm,
}

impl PerLayerEmbedding {
    /// `None` if the config has no such inputs.
    pub fn new(config: &DecoderConfig, vb: &VarBuilder) -> Result<Option<Self>> {
        let Some(inputs) = config.per_layer_inputs else {
            return Ok(None);
        };
        let vb = vb.pp(config.body_name());
        let all_widths = config.sizes.layers * inputs.width;
        let shape = (inputs.vocabulary, all_widths);
        let weight = normal(shape, INIT_STDEV, &vb.pp("embed_tokens_per_layer"))?;
        let projection_vb = vb.pp("per_layer_model_projection");
        Ok(Some(Self {
            table: TokenEmbedding::new(config, weight, inputs.width)?,
            projection: linear_b(config.sizes.width, all_widths, false, projection_vb)?,
            norm: Norm::new(config, inputs.width, vb.pp("per_layer_projection_norm"))?,
        }))
    }

    pub fn forward(&self, tokens: &Tensor, embedded: &Tensor) -> Result<Tensor> {
        let scale = (embedded.dim(2)? as f64).sqrt().recip();
        let projected = self
            .projection
            .forward(embedded)?
            .fused_affine(scale, 0.0)?;
        let normalized = self.norm.forward_runs(&projected)?;
        let sum = normalized.fused_add(&self.table.forward(tokens)?)?;
        sum.fused_affine(FRAC_1_SQRT_2, 0.0)
    }
}

/// One block's third branch.
pub struct PerLayerBranch {
    /// The block's index.
    index: usize,
    gate: Linear,
    activation: GatedActivation,
    projection: Linear,
    norm: Norm,
}

impl PerLayerBranch {
    /// `None` if the config has no such inputs.
    pub fn new(config: &DecoderConfig, index: usize, vb: &VarBuilder) -> Result<Option<Self>> {
        let Some(inputs) = config.per_layer_inputs else {
            return Ok(None);
        };
        let width = config.sizes.width;
        Ok(Some(Self {
            index,
            gate: linear_b(width, inputs.width, false, vb.pp("per_layer_input_gate"))?,
            activation: config.activation,
            projection: linear_b(inputs.width, width, false, vb.pp("per_layer_projection"))?,
            norm: Norm::new(config, width, vb.pp("post_per_layer_input_norm"))?,
        }))
    }

    pub fn forward(&self, stream: &mut Stream) -> Result<Tensor> {
        let gate = self.gate.forward(&stream.hidden()?)?;
        let width = gate.dim(2)?;
        let input = stream
            .get(PER_LAYER_INPUTS)?
            .narrow(2, self.index * width, width)?;
        let gated = self.activation.apply(&gate, &input)?;
        self.norm.forward(&self.projection.forward(&gated)?)
    }
}
