use candle_core::{Module, Result, Tensor};
use candle_nn::VarBuilder;

/// A table lookup: `candle_nn::Embedding` whose gradient is summed in f32, in a fixed order. A token
/// that is out of range is an error.
#[derive(Clone, Debug)]
pub struct Embedding {
    stock: candle_nn::Embedding,
    padding_idx: Option<usize>,
}

impl Embedding {
    /// From a table of shape `[entries, hidden_size]`.
    pub fn new(embeddings: Tensor, hidden_size: usize) -> Self {
        Self { stock: candle_nn::Embedding::new(embeddings, hidden_size), padding_idx: None }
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
        let (shape, width) = (self.embeddings().dims(), self.hidden_size());
        if !matches!(shape, &[_, columns] if columns == width) {
            candle_core::bail!(
                "embedding: the table has shape {shape:?}, but a hidden size of {width} needs [entries, {width}]"
            );
        }
        if let Some(padding) = self.padding_idx.filter(|&padding| padding >= shape[0]) {
            candle_core::bail!(
                "embedding: padding_idx is {padding}; it must be below the {} entries",
                shape[0]
            );
        }
        crate::ops::embedding::embedding(self.embeddings(), indexes, self.padding_idx)
    }
}

/// An [`Embedding`] of `in_size` entries of width `out_size`, with the tensor `weight`.
pub fn embedding(in_size: usize, out_size: usize, vb: VarBuilder) -> Result<Embedding> {
    candle_nn::embedding(in_size, out_size, vb).map(|stock| Embedding { stock, padding_idx: None })
}
