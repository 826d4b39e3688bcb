//! A decoder's token embeddings.

use super::config::{DecoderConfig, EmbeddingScale};
use crate::Embedding;
use crate::models::init::{INIT_STDEV, normal};
use crate::ops::Fused;
use candle_core::{DType, Device, Module, Result, Tensor};
use candle_nn::VarBuilder;

pub struct TokenEmbedding {
    table: Embedding,
    scale: f64,
}

impl TokenEmbedding {
    /// The model's main table.
    pub fn of_tokens(config: &DecoderConfig, vb: &VarBuilder) -> Result<Self> {
        let sizes = config.sizes;
        let module = vb.pp(config.embeddings_name());
        let weight = normal((sizes.vocabulary, sizes.width), INIT_STDEV, &module)?;
        Self::new(config, weight, sizes.width)
    }

    /// `width` is the one whose root may scale the embeddings.
    pub fn new(config: &DecoderConfig, weight: Tensor, width: usize) -> Result<Self> {
        let scale = match config.embedding_scale {
            EmbeddingScale::Factor(factor) => factor,
            EmbeddingScale::RootOfWidth => round_to(weight.dtype(), (width as f32).sqrt())?,
        };
        let row_width = weight.dim(1)?;
        let table = Embedding::new(weight, row_width).padding_idx(config.pad_token);
        Ok(Self { table, scale })
    }

    pub fn forward(&self, tokens: &Tensor) -> Result<Tensor> {
        let xs = self.table.forward(tokens)?;
        if self.scale == 1.0 {
            return Ok(xs);
        }
        xs.fused_affine(self.scale, 0.0)
    }
}

fn round_to(dtype: DType, value: f32) -> Result<f64> {
    let rounded = Tensor::new(value, &Device::Cpu)?.to_dtype(dtype)?;
    rounded.to_dtype(DType::F64)?.to_scalar()
}
