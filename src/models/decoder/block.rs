//! A decoder's block. One branch of the residual stream mixes the tokens, and the next works on each
//! token alone.

use super::attention::SelfAttention;
use super::config::{DecoderConfig, NormPlacement};
use super::feed_forward::FeedForward;
use super::norm::Norm;
use super::per_layer_inputs::PerLayerBranch;
use crate::GatedDeltaNet;
use crate::models::{PartContext, Stream};
use crate::ops::Fused;
use candle_core::{DType, Result, Tensor};
use candle_nn::{Init, VarBuilder};

pub struct Block {
    mixer: Mixer,
    mixer_norms: BranchNorms,
    feed_forward: FeedForward,
    feed_forward_norms: BranchNorms,
    per_layer_branch: Option<PerLayerBranch>,
    /// A fixed factor of the whole stream, as f32 `[1]`.
    layer_scalar: Option<Tensor>,
    branch_scale: f64,
    branch_dropout: f32,
}

enum Mixer {
    Attention(Box<SelfAttention>),
    DeltaNet(Box<GatedDeltaNet>),
}

/// The norms of a branch's input and of its result.
struct BranchNorms {
    input: Option<Norm>,
    result: Option<Norm>,
}

impl Block {
    pub fn new(config: &DecoderConfig, index: usize, vb: VarBuilder) -> Result<Self> {
        let layer = config.layer(index);
        let norm = |name: &str| Norm::new(config, config.sizes.width, vb.pp(name));
        let placement = config.norm_placement;

        let mixer_input_norm = match placement {
            NormPlacement::Pre | NormPlacement::Sandwich => Some(norm("input_layernorm")?),
            NormPlacement::Post => None,
        };
        let mixer = match layer.delta_net {
            Some(sizes) => Mixer::DeltaNet(GatedDeltaNet::new(sizes, vb.pp("linear_attn"))?.into()),
            None => Mixer::Attention(SelfAttention::new(config, layer, vb.pp("self_attn"))?.into()),
        };
        // transformers gives the name `post_attention_layernorm` to another norm in each placement.
        let feed_forward_input_norm = match placement {
            NormPlacement::Pre => Some(norm("post_attention_layernorm")?),
            NormPlacement::Sandwich => Some(norm("pre_feedforward_layernorm")?),
            NormPlacement::Post => None,
        };
        let feed_forward = FeedForward::new(config, layer, &vb)?;
        let result_norm = |name: &str| match placement {
            NormPlacement::Pre => Ok(None),
            NormPlacement::Post | NormPlacement::Sandwich => norm(name).map(Some),
        };

        let mut layer_scalar = None;
        if config.has_layer_scalar {
            let exact = vb.to_dtype(DType::F32);
            layer_scalar = Some(exact.get_with_hints(1, "layer_scalar", Init::Const(1.0))?);
        }
        Ok(Self {
            mixer,
            mixer_norms: BranchNorms {
                input: mixer_input_norm,
                result: result_norm("post_attention_layernorm")?,
            },
            feed_forward,
            feed_forward_norms: BranchNorms {
                input: feed_forward_input_norm,
                result: result_norm("post_feedforward_layernorm")?,
            },
            per_layer_branch: PerLayerBranch::new(config, index, &vb)?,
            layer_scalar,
            branch_scale: config.branch_scale,
            branch_dropout: config.branch_dropout,
        })
    }

    pub fn forward(&self, stream: &mut Stream, context: &mut PartContext) -> Result<()> {
        let xs = self.mixer_norms.input_from(stream)?;
        let branch = self.mixer.forward(&xs, stream, context)?;
        stream.add_branch(self.finish(branch, &self.mixer_norms, context)?)?;

        let xs = self.feed_forward_norms.input_from(stream)?;
        let branch = self.feed_forward.forward(&xs, stream, context)?;
        stream.add_branch(self.finish(branch, &self.feed_forward_norms, context)?)?;

        if let Some(per_layer_branch) = &self.per_layer_branch {
            let branch = per_layer_branch.forward(stream)?;
            stream.add_branch(branch)?;
        }
        if let Some(scalar) = &self.layer_scalar {
            let hidden = stream.hidden()?;
            let factor = scalar.detach().fused_to_dtype(hidden.dtype())?;
            stream.set_hidden(hidden.fused_mul(&factor)?);
        }
        Ok(())
    }

    /// Takes a branch's result through any norm, factor and dropout.
    fn finish(
        &self,
        mut branch: Tensor,
        norms: &BranchNorms,
        context: &PartContext,
    ) -> Result<Tensor> {
        if let Some(norm) = &norms.result {
            branch = norm.forward(&branch)?;
        }
        if self.branch_scale != 1.0 {
            branch = branch.fused_affine(self.branch_scale, 0.0)?;
        }
        // Even a rate of 0 would take a draw from the generator.
        if self.branch_dropout > 0.0 {
            branch = context.dropout(branch, self.branch_dropout)?;
        }
        Ok(branch)
    }
}

impl Mixer {
    fn forward(
        &self,
        xs: &Tensor,
        stream: &mut Stream,
        context: &mut PartContext,
    ) -> Result<Tensor> {
        match self {
            Self::Attention(attention) => attention.forward(xs, stream, context),
            Self::DeltaNet(layer) => {
                let (ys, state) = layer.forward_from(xs, context.documents(), context.state())?;
                context.keep_state(state);
                Ok(ys)
            }
        }
    }
}

impl BranchNorms {
    fn input_from(&self, stream: &mut Stream) -> Result<Tensor> {
        match &self.input {
            Some(norm) => stream.normalize(&norm.op()?),
            None => stream.hidden(),
        }
    }
}
