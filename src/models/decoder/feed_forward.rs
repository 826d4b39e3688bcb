//! The second branch of a decoder's block: a gated MLP, a mixture of experts, or both.

use super::config::{DecoderConfig, FeedForwardKind, LayerConfig, Mixture};
use super::norm::Norm;
use crate::models::init::linear_b;
use crate::models::{PartContext, Stream};
use crate::moe::{Experts, MixtureOfExperts, MoeConfig, Routing};
use crate::ops::{self, Fused};
use crate::{GatedMlp, Linear};
use candle_core::{DType, Module, Result, Tensor};
use candle_nn::{Init, VarBuilder};

/// The stream's name for a mask of packed rows that is 0 for padding, which routers do not count.
pub const TOKEN_MASK: &str = "token_mask";

impl DecoderConfig {
    /// The stream's name for the [totals](crate::moe::Routing::totals) of all routers. A model with
    /// experts has them in the stream that [`Decoder::forward`](crate::models::Decoder::forward)
    /// returns, and [`moe::loads`](crate::moe::loads) takes them.
    pub const ROUTER_TOTALS: &str = "router_totals";
}

pub enum FeedForward {
    Dense(GatedMlp),
    Experts {
        layer: Box<MixtureOfExperts>,
        jitter: f64,
    },
    DenseAndExperts(GatedMlp, Box<SideExperts>),
}

impl FeedForward {
    /// `vb` is the block's.
    pub fn new(config: &DecoderConfig, layer: LayerConfig, vb: &VarBuilder) -> Result<Self> {
        let dense = || dense_mlp(config, layer.mlp_width, vb.pp("mlp"));
        match (layer.feed_forward, config.mixture) {
            (FeedForwardKind::Experts, Some(Mixture { layer, jitter, .. })) => Ok(Self::Experts {
                layer: Box::new(MixtureOfExperts::new(layer, vb.pp("mlp"))?),
                jitter,
            }),
            (FeedForwardKind::DenseAndExperts, Some(mixture)) => {
                let mlp = dense()?;
                let experts = SideExperts::new(config, mixture.layer, vb)?;
                Ok(Self::DenseAndExperts(mlp, Box::new(experts)))
            }
            _ => Ok(Self::Dense(dense()?)),
        }
    }

    pub fn forward(
        &self,
        xs: &Tensor,
        stream: &mut Stream,
        context: &PartContext,
    ) -> Result<Tensor> {
        match self {
            Self::Dense(mlp) => run_dense(mlp, xs, context),
            Self::Experts { layer, jitter } => {
                let (ys, routing) = layer.forward(&with_jitter(xs, *jitter, context)?)?;
                count_routing(&routing, stream, context)?;
                Ok(ys)
            }
            Self::DenseAndExperts(mlp, experts) => {
                experts.add_to(&run_dense(mlp, xs, context)?, stream, context)
            }
        }
    }
}

fn dense_mlp(config: &DecoderConfig, mlp_width: usize, vb: VarBuilder) -> Result<GatedMlp> {
    let width = config.sizes.width;
    let linear = |inputs, outputs, name| linear_b(inputs, outputs, config.biases.mlp, vb.pp(name));
    if config.joins_projections {
        let gate_up = linear(width, 2 * mlp_width, "gate_up_proj")?;
        let down = linear(mlp_width, width, "down_proj")?;
        return Ok(GatedMlp::joined(gate_up, down, config.activation));
    }
    let gate = linear(width, mlp_width, "gate_proj")?;
    let up = linear(width, mlp_width, "up_proj")?;
    let down = linear(mlp_width, width, "down_proj")?;
    Ok(GatedMlp::new(gate, up, down, config.activation))
}

/// Backward has three more tensors of the MLP's width. To save memory, this keeps each of them small
/// by taking the row in parts.
fn run_dense(mlp: &GatedMlp, xs: &Tensor, context: &PartContext) -> Result<Tensor> {
    const MAX_PART_ELEMENTS: usize = 1 << 28;
    let (batch, time, _) = xs.dims3()?;
    let parts = (batch * time * mlp.hidden_width()?).div_ceil(MAX_PART_ELEMENTS);
    if !context.saves_memory() || parts <= 1 {
        return mlp.forward(xs);
    }
    let part_time = time.div_ceil(parts);
    let mut results = Vec::new();
    for start in (0..time).step_by(part_time) {
        let part = xs.narrow(1, start, part_time.min(time - start))?;
        results.push(mlp.forward(&part)?);
    }
    Tensor::fused_cat(&results, 1)
}

fn with_jitter(xs: &Tensor, jitter: f64, context: &PartContext) -> Result<Tensor> {
    let Some(generator) = context.generator().filter(|_| jitter > 0.0) else {
        return Ok(xs.clone());
    };
    let uniform = generator.uniform(xs.shape(), xs.device())?;
    let factors = uniform.fused_affine(2.0 * jitter, 1.0 - jitter)?;
    xs.fused_mul(&factors.fused_to_dtype(xs.dtype())?)
}

/// Adds one router's totals to those of the earlier blocks.
fn count_routing(routing: &Routing, stream: &mut Stream, context: &PartContext) -> Result<()> {
    if context.is_generating() {
        return Ok(());
    }
    let totals = routing.totals(stream.find(TOKEN_MASK))?;
    stream.accumulate(DecoderConfig::ROUTER_TOTALS, &totals)
}

/// The [`TOKEN_MASK`] for the `positions` of packed rows. Each padding token is a document by
/// itself, so its position is 0 and so is the next token's.
pub fn token_mask(positions: &Tensor) -> Result<Tensor> {
    let continues = positions.to_dtype(DType::I64)?.gt(0i64)?;
    let time = continues.dim(1)?;
    let is_continued = continues.pad_with_zeros(1, 0, 1)?.narrow(1, 1, time)?;
    continues.maximum(&is_continued)
}

/// Experts beside a dense MLP. They and their router read the residual stream through norms of their
/// own.
pub struct SideExperts {
    config: MoeConfig,
    router_norm_eps: f64,
    router_norm_weight: Tensor,
    router: Linear,
    /// A factor of each expert's weight in the sum.
    expert_scales: Tensor,
    input_norm: Norm,
    experts: Experts,
    dense_result_norm: Norm,
    experts_result_norm: Norm,
}

impl SideExperts {
    fn new(decoder: &DecoderConfig, config: MoeConfig, vb: &VarBuilder) -> Result<Self> {
        let width = config.width;
        let norm = |name: &str| Norm::new(decoder, width, vb.pp(name));
        let ones = |len: usize, name: &str| vb.get_with_hints(len, name, Init::Const(1.0));
        Ok(Self {
            config,
            router_norm_eps: decoder.sizes.norm_eps,
            router_norm_weight: ones(width, "router.scale")?,
            router: linear_b(width, config.experts, false, vb.pp("router.proj"))?.fp8(false),
            expert_scales: ones(config.experts, "router.per_expert_scale")?,
            input_norm: norm("pre_feedforward_layernorm_2")?,
            experts: Experts::new(config, vb.pp("experts"))?,
            dense_result_norm: norm("post_feedforward_layernorm_1")?,
            experts_result_norm: norm("post_feedforward_layernorm_2")?,
        })
    }

    fn add_to(&self, dense: &Tensor, stream: &mut Stream, context: &PartContext) -> Result<Tensor> {
        let hidden = stream.hidden()?;
        let routing = self.route(&hidden)?;
        count_routing(&routing, stream, context)?;
        let mixed = self
            .experts
            .forward(&self.input_norm.forward(&hidden)?, &routing)?;
        let dense = self.dense_result_norm.forward(dense)?;
        ops::add(&dense, &self.experts_result_norm.forward(&mixed)?)
    }

    fn route(&self, hidden: &Tensor) -> Result<Routing> {
        let scale = (self.config.width as f64).sqrt().recip();
        let weight = self.router_norm_weight.fused_to_dtype(DType::F32)?;
        let weight = weight.fused_affine(scale, 0.0)?;
        let norm = ops::Norm::rms(self.router_norm_eps).affine(&weight, None);
        let logits = self.router.forward(&norm.forward(hidden)?)?;

        Routing::new(&self.config, &logits, None)?.scale_experts(&self.expert_scales)
    }
}
