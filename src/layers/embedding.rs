//! The embedding layer.

use crate::ops::Fused;
use crate::ops::embedding::{embedding as look_up, split_embedding};
use crate::param::{Adapted, LayerPart, Marks};
use candle_core::{Module, Result, Tensor, bail};
use candle_nn::VarBuilder;
use std::sync::Arc;

/// A table lookup: `candle_nn::Embedding` whose gradient is summed in f32, in a fixed order. A
/// token that is out of range is an error.
#[derive(Clone, Debug)]
pub struct Embedding {
    stock: candle_nn::Embedding,
    padding_idx: Option<usize>,
    /// This rank's part of the vocabulary, under tensor parallelism.
    part: Option<Arc<LayerPart>>,
    /// Set if a [`Lora`](crate::lora::Lora) trains some of the table's rows.
    adapted: Option<Arc<Adapted>>,
}

impl Embedding {
    /// A layer with a table of shape `[entries, hidden_size]`.
    pub fn new(embeddings: Tensor, hidden_size: usize) -> Self {
        let part = Marks::of(&embeddings).part;
        Self {
            adapted: Adapted::claim_table(&embeddings),
            stock: candle_nn::Embedding::new(embeddings, hidden_size),
            padding_idx: None,
            part,
        }
    }

    setters! {
        /// The token whose row gets no gradient from a lookup, as in PyTorch.
        padding_idx: Option<usize>,
    }

    /// The table.
    pub fn embeddings(&self) -> &Tensor {
        self.stock.embeddings()
    }

    /// The width of an entry.
    pub fn hidden_size(&self) -> usize {
        self.stock.hidden_size()
    }
}

impl Module for Embedding {
    fn forward(&self, indexes: &Tensor) -> Result<Tensor> {
        let shape = self.embeddings().dims();
        let width = self.hidden_size();
        if !matches!(shape, &[_, columns] if columns == width) {
            bail!(
                "embedding: the table has shape {shape:?}, but a hidden size of {width} needs \
                 [entries, {width}]"
            );
        }
        let entries = match &self.part {
            Some(part) => part.total(),
            None => shape[0],
        };
        if let Some(padding) = self.padding_idx
            && padding >= entries
        {
            bail!("embedding: padding_idx is {padding}; it must be below the {entries} entries");
        }
        if let Some((adapter, rows)) = self.adapted.as_deref().and_then(Adapted::token_rows) {
            let selected = look_up(&adapter.b.hand_out(), indexes, None)?;
            let changes = selected.fused_matmul(&adapter.a.hand_out())?;
            return look_up(&rows.table, indexes, None)?.fused_add(&changes);
        }
        match &self.part {
            Some(part) => split_embedding(self.embeddings(), part, indexes, self.padding_idx),
            None => look_up(self.embeddings(), indexes, self.padding_idx),
        }
    }
}

/// An [`Embedding`] of `in_size` entries of width `out_size`, with the tensor `weight`.
pub fn embedding(in_size: usize, out_size: usize, vb: VarBuilder) -> Result<Embedding> {
    let stock = candle_nn::embedding(in_size, out_size, vb)?;
    Ok(Embedding::new(stock.embeddings().clone(), out_size))
}
