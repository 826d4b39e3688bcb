use candle_core::{Module, Result, Tensor};
use candle_nn::VarBuilder;

/// A table lookup: `candle_nn::Embedding` whose gradient is summed in f32, in a fixed order. A token
/// that is out of range is an error.
#[derive(Clone, Debug)]
pub struct Embedding(candle_nn::Embedding);

impl Embedding {
    /// From a table of shape `[entries, hidden_size]`.
    pub fn new(embeddings: Tensor, hidden_size: usize) -> Self {
        Self(candle_nn::Embedding::new(embeddings, hidden_size))
    }

    /// The table.
    pub fn embeddings(&self) -> &Tensor {
        self.0.embeddings()
    }

    /// The width of an entry.
    pub fn hidden_size(&self) -> usize {
        self.0.hidden_size()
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
        crate::ops::embedding::embedding(self.embeddings(), indexes)
    }
}

/// An [`Embedding`] of `in_size` entries of width `out_size`, with the tensor `weight`.
pub fn embedding(in_size: usize, out_size: usize, vb: VarBuilder) -> Result<Embedding> {
    candle_nn::embedding(in_size, out_size, vb).map(Embedding)
}
