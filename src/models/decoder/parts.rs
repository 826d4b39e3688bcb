//! A decoder in parts, for pipelines and tensor parallelism.

use super::attention::AttentionInputs;
use super::block::Block;
use super::config::{DecoderConfig, EMBEDDINGS_WEIGHT};
use super::embedding::{EMBEDDINGS, TokenEmbedding};
use super::head::Head;
use super::norm::Norm;
use super::rope::PerLayerType;
use crate::distributed::TensorParallel;
use crate::models::chain::{self, Part, Parts};
use crate::models::check;
use crate::models::dropout::DropoutMode;
use crate::ops::rope::Rope;
use candle_core::{Result, Tensor, bail};
use candle_nn::VarBuilder;
use std::ops::Range;
use std::sync::Arc;

impl Parts for DecoderConfig {
    fn check(&self) -> Result<()> {
        self.validate()
    }

    /// The projections' multiplications for one token, divided by the width.
    fn costs(&self) -> Vec<f64> {
        let sizes = self.sizes;
        let attention = 2 * (sizes.heads + sizes.kv_heads) * sizes.head_size;
        let mlp = 3 * sizes.mlp_width;
        chain::costs(sizes.layers, attention + mlp, sizes.vocabulary)
    }

    fn parts(&self, indices: Range<usize>, vb: &VarBuilder) -> Result<Vec<Part>> {
        if let Some(cap) = self.logit_cap {
            bail!(
                "the config has final_logit_softcapping {cap}, which a Split's loss lacks; use a \
                 whole Decoder"
            );
        }
        let sizes = self.sizes;
        let tables = self
            .frequencies
            .tables(sizes.context, sizes.head_size, vb.device())?;

        let mut parts = Vec::new();
        for index in indices {
            let part = if index == 0 {
                embedding_part(self, vb)?
            } else if index <= sizes.layers {
                block_part(self, index - 1, tables.ropes(), vb)?
            } else {
                norm_part(self, vb)?
            };
            parts.push(part);
        }
        Ok(parts)
    }

    fn head(&self, vb: &VarBuilder) -> Result<Tensor> {
        Ok(Head::new(self, vb)?.weight)
    }

    fn tied_weight(&self) -> Option<&'static str> {
        self.sizes.tied.then_some(EMBEDDINGS_WEIGHT)
    }

    fn tensor_parallel(&self) -> TensorParallel {
        let head_size = self.sizes.head_size;
        TensorParallel::new()
            .heads("q_proj", head_size, 1)
            .heads("k_proj", head_size, 1)
            .heads("v_proj", head_size, 1)
            .rows("o_proj")
            .columns("gate_proj")
            .columns("up_proj")
            .rows("down_proj")
            .vocabulary(EMBEDDINGS)
            .vocabulary("lm_head")
    }
}

fn embedding_part(config: &DecoderConfig, vb: &VarBuilder) -> Result<Part> {
    let context = config.sizes.context;
    let embedding = TokenEmbedding::new(config, vb)?;
    chain::unsharded(Arc::new(move |inputs, _| {
        let tokens = check::only_tokens(inputs, context)?;
        Ok(vec![embedding.forward(tokens)?])
    }))
}

fn block_part(
    config: &DecoderConfig,
    layer: usize,
    ropes: PerLayerType<Rope>,
    vb: &VarBuilder,
) -> Result<Part> {
    Part::new(|| {
        let block = Block::new(config, layer, vb)?;
        Ok(Arc::new(move |inputs: &[Tensor], dropout: &DropoutMode| {
            let attention_inputs = AttentionInputs {
                ropes: ropes.clone(),
                documents: None,
                dropout: dropout.clone(),
            };
            block.forward(inputs, &attention_inputs, None)
        }))
    })
}

fn norm_part(config: &DecoderConfig, vb: &VarBuilder) -> Result<Part> {
    let norm = Norm::last(config, vb)?;
    chain::unsharded(Arc::new(move |inputs, _| {
        let (hidden, _) = norm.forward_stream(inputs)?;
        Ok(vec![hidden])
    }))
}
