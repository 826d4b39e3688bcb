//! A decoder in parts.

use super::attention::SHARED_KEYS_AND_VALUES;
use super::block::Block;
use super::config::{DecoderConfig, FeedForwardKind, KeySource, LayerConfig, QkNorms};
use super::embedding::TokenEmbedding;
use super::feed_forward::{TOKEN_MASK, token_mask};
use super::norm::Norm;
use super::per_layer_inputs::{PER_LAYER_INPUTS, PerLayerEmbedding};
use super::positions::PositionTables;
use crate::distributed::TensorParallel;
use crate::models::init::{INIT_STDEV, normal};
use crate::models::{Architecture, OutputLayer, Part, Stream};
use crate::moe::balance_loss;
use crate::ops::Fused;
use candle_core::Result;
use candle_nn::VarBuilder;

impl Architecture for DecoderConfig {
    fn block_count(&self) -> usize {
        self.sizes.layers
    }

    fn max_length(&self) -> usize {
        self.sizes.context
    }

    fn embeddings(&self, vb: &VarBuilder) -> Result<Part> {
        let embedding = TokenEmbedding::of_tokens(self, vb)?;
        let per_layer = PerLayerEmbedding::new(self, vb)?;
        let tables = PositionTables::new(self, vb.device())?;
        let has_experts = self.mixture.is_some();
        Ok(Part::new(move |stream, context| {
            let tokens = stream.get(Stream::TOKENS)?.clone();
            tables.look_up(stream)?;
            let hidden = embedding.forward(&tokens)?;
            if let Some(per_layer) = &per_layer {
                stream.set(PER_LAYER_INPUTS, per_layer.forward(&tokens, &hidden)?);
            }
            if has_experts && context.documents().is_some() {
                stream.set(TOKEN_MASK, token_mask(stream.get(Stream::POSITIONS)?)?);
            }
            stream.set_hidden(hidden);
            Ok(())
        }))
    }

    fn block(&self, index: usize, vb: &VarBuilder) -> Result<Part> {
        let block = Block::new(self, index, vb.pp(self.body_name()).pp("layers").pp(index))?;
        Ok(Part::new(move |stream, context| {
            block.forward(stream, context)
        }))
    }

    fn final_norm(&self, vb: &VarBuilder) -> Result<Part> {
        let norm = Norm::new(self, self.sizes.width, vb.pp(self.body_name()).pp("norm"))?;
        let balance_factor = self.mixture.map_or(0.0, |mixture| mixture.balance_loss);
        Ok(Part::new(move |stream, _| {
            let hidden = stream.normalize(&norm.op()?)?;
            stream.set_hidden(hidden);
            if balance_factor > 0.0
                && let Some(totals) = stream.find(Self::ROUTER_TOTALS)
            {
                stream.add_loss(&balance_loss(totals)?.fused_affine(balance_factor, 0.0)?)?;
            }
            Ok(())
        }))
    }

    fn output_layer(&self, vb: &VarBuilder) -> Result<OutputLayer> {
        let sizes = self.sizes;
        let module = if sizes.tied {
            vb.pp(self.embeddings_name())
        } else {
            vb.pp("lm_head")
        };
        let weight = normal((sizes.vocabulary, sizes.width), INIT_STDEV, &module)?;
        let layer = OutputLayer::new(weight).scale(self.logit_scale);
        match self.logit_cap {
            Some(cap) => layer.soft_cap(cap),
            None => Ok(layer),
        }
    }

    fn check(&self) -> Result<()> {
        self.validate()
    }

    fn tied_weight(&self) -> Option<String> {
        let name = format!("{}.weight", self.embeddings_name());
        self.sizes.tied.then_some(name)
    }

    fn stream_names(&self) -> Vec<&'static str> {
        let mut names = PositionTables::stream_names();
        names.extend([Self::ROUTER_TOTALS, TOKEN_MASK, PER_LAYER_INPUTS]);
        names.extend(SHARED_KEYS_AND_VALUES.full);
        names.extend(SHARED_KEYS_AND_VALUES.sliding);
        names
    }

    /// The projections' multiplications for one token, divided by the width.
    fn block_cost(&self, index: usize) -> f64 {
        let layer = self.layer(index);
        let mut cost = match layer.delta_net {
            Some(net) => 2 * net.key_heads * net.key_size + 3 * net.value_heads * net.value_size,
            None => 2 * (self.sizes.heads + layer.kv_heads) * layer.head_size,
        };
        if layer.feed_forward != FeedForwardKind::Experts {
            cost += 3 * layer.mlp_width;
        }
        if layer.feed_forward != FeedForwardKind::Dense
            && let Some(experts) = self.experts()
        {
            cost += 3 * experts.picks * experts.expert_width;
        }
        cost as f64
    }

    fn output_cost(&self) -> f64 {
        self.sizes.vocabulary as f64
    }

    fn tensor_parallel(&self) -> TensorParallel {
        if let Some(obstacle) = self.obstacle_to_tensor_parallelism() {
            return TensorParallel::unsupported(obstacle);
        }
        let head_size = self.sizes.head_size;
        TensorParallel::new()
            .heads("q_proj", head_size, 1)
            .heads("k_proj", head_size, 1)
            .heads("v_proj", head_size, 1)
            .rows("o_proj")
            .columns("gate_proj")
            .columns("up_proj")
            .rows("down_proj")
            .vocabulary(&self.embeddings_name())
            .vocabulary("lm_head")
    }

    fn cache_limit(&self) -> Option<usize> {
        self.long_rope.as_ref().map(|rope| rope.short_context)
    }
}

impl DecoderConfig {
    fn obstacle_to_tensor_parallelism(&self) -> Option<&'static str> {
        let is_unusual = |layer: &LayerConfig| {
            layer.keys != KeySource::Own
                || layer.values_from_keys
                || layer.head_size != self.sizes.head_size
        };
        if self.mixture.is_some() {
            Some("a mixture of experts")
        } else if self.layers.iter().any(|layer| layer.delta_net.is_some()) {
            Some("Gated DeltaNet")
        } else if self.attention.has_output_gate || self.attention.has_sinks {
            Some("attention with an output gate or sinks")
        } else if self.joins_projections {
            Some("one projection for q, k and v")
        } else if self.attention.qk_norms == QkNorms::AllHeadsTogether {
            Some("a norm over all heads together")
        } else if self.per_layer_inputs.is_some() || self.layers.iter().any(is_unusual) {
            Some("blocks that share keys, differ in their heads, or have embeddings of their own")
        } else {
            None
        }
    }
}
