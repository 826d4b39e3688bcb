//! What a language model must say of itself to be trained, split and sampled.

use super::output_layer::OutputLayer;
use super::part::Part;
use crate::distributed::TensorParallel;
use candle_core::Result;
use candle_nn::VarBuilder;

/// The config of a causal language model, which builds the model part by part: the embeddings, each
/// block, the final norm, and the output layer.
///
/// [`Decoder::from_architecture`](super::Decoder::from_architecture) makes the whole model of it,
/// with recomputation, sharded weights, packed rows and generation. A [`Split`](super::Split) makes a
/// pipeline's stages. `examples/own_language_model.rs` has a complete implementation.
pub trait Architecture {
    /// The number of blocks.
    fn block_count(&self) -> usize;

    /// The most tokens that a document may have.
    fn max_length(&self) -> usize;

    /// The first part. It reads [`Stream::TOKENS`](super::Stream::TOKENS), and sets the hidden states.
    fn embeddings(&self, vb: &VarBuilder) -> Result<Part>;

    /// One block. Its weights are sharded together, if their map shards weights.
    fn block(&self, index: usize, vb: &VarBuilder) -> Result<Part>;

    /// The last part. It sets the hidden states that the output layer takes.
    fn final_norm(&self, vb: &VarBuilder) -> Result<Part>;

    /// The layer that turns hidden states into logits. It is no part, since its product is fused
    /// into the loss.
    fn output_layer(&self, vb: &VarBuilder) -> Result<OutputLayer>;

    /// Refuses a config that describes no model. It is called before anything is built.
    fn check(&self) -> Result<()> {
        Ok(())
    }

    /// The name of the output layer's weight, if the embeddings use it too.
    fn tied_weight(&self) -> Option<String> {
        None
    }

    /// The names of the tensors that the parts [`set`](super::Stream::set) in the stream. A pipeline
    /// sends them in this order, and any other name is an error.
    fn stream_names(&self) -> Vec<&'static str> {
        Vec::new()
    }

    /// The work of one block, in any unit that [`output_cost`](Self::output_cost) has too. A
    /// pipeline's stages are balanced by it.
    fn block_cost(&self, _index: usize) -> f64 {
        1.0
    }

    /// The work of the output layer.
    fn output_cost(&self) -> f64 {
        1.0
    }

    /// How tensor parallelism splits each layer.
    fn tensor_parallel(&self) -> TensorParallel {
        TensorParallel::unsupported("an Architecture that has no `tensor_parallel` plan")
    }

    /// A length past which a document's earlier tokens are computed in another way, as longrope has
    /// one. Generation fills its cache again when a row grows past it.
    fn cache_limit(&self) -> Option<usize> {
        None
    }
}
