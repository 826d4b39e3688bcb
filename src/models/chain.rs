//! A language model as a chain of parts, which a pipeline can cut between any two.
//!
//! The first part is the embeddings, each transformer block is a part, and the last part is the
//! final norm. The output layer is no part, since its product is fused into the loss.

use super::dropout::DropoutMode;
use crate::autograd::recompute;
use crate::distributed::{Block, TensorParallel};
use crate::loss::CrossEntropy;
use crate::{Generator, Linear};
use candle_core::{DType, Module, Result, Tensor};
use candle_nn::VarBuilder;
use std::ops::Range;
use std::sync::Arc;

/// A part's forward pass, from the outputs of the part before it. The first part takes the tokens,
/// and the last returns the hidden states.
pub type Forward = Arc<dyn Fn(&[Tensor], &DropoutMode) -> Result<Vec<Tensor>> + Send + Sync>;

/// The weights that are made within `Part::new` are sharded together, if their map shards weights.
pub type Part = Block<Forward>;

/// A part whose weights were made beforehand, and so are never sharded. The embeddings need that,
/// since they may be the output layer too.
pub fn unsharded(forward: Forward) -> Result<Part> {
    Block::new(|| Ok(forward))
}

/// A config that can build its model part by part.
pub trait Parts {
    /// Refuses a config that describes no model.
    fn check(&self) -> Result<()>;

    /// The work of each part, in any one unit. The last part's includes the output layer's.
    fn costs(&self) -> Vec<f64>;

    /// Builds the parts that have these indices.
    fn parts(&self, indices: Range<usize>, vb: &VarBuilder) -> Result<Vec<Part>>;

    /// The output layer's weight, of shape `[vocabulary, width]`.
    fn head(&self, vb: &VarBuilder) -> Result<Tensor>;

    /// The name of the output layer's weight, if it is also the first part's embeddings.
    fn tied_weight(&self) -> Option<&'static str>;

    /// How tensor parallelism splits each layer.
    fn tensor_parallel(&self) -> TensorParallel;
}

/// The [`Parts::costs`] of a model with `layers` equal blocks. A lookup costs next to nothing.
pub fn costs(layers: usize, block_cost: usize, head_cost: usize) -> Vec<f64> {
    let mut costs = vec![0.0];
    costs.extend(vec![block_cost as f64; layers]);
    costs.push(head_cost as f64);
    costs
}

/// Consecutive parts of a model, on one device.
#[derive(Clone)]
pub struct Chain {
    parts: Arc<[Part]>,
    dropout: DropoutMode,
    recomputes: bool,
}

impl Chain {
    pub fn new(config: &impl Parts, indices: Range<usize>, vb: &VarBuilder) -> Result<Self> {
        Ok(Self {
            parts: config.parts(indices, vb)?.into(),
            dropout: DropoutMode::Off,
            recomputes: false,
        })
    }

    #[must_use]
    pub fn with_dropout(&self, generator: &Generator) -> Self {
        Self {
            dropout: DropoutMode::On(generator.clone()),
            ..self.clone()
        }
    }

    #[must_use]
    pub fn with_recomputation(&self) -> Self {
        Self {
            recomputes: true,
            ..self.clone()
        }
    }

    pub fn forward(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let mut xs = inputs.to_vec();
        for (index, part) in self.parts.iter().enumerate() {
            // The embeddings and the final norm save too little to be worth recomputing.
            let is_block = index > 0 && index + 1 < self.parts.len();
            xs = part.forward(&xs, |forward, xs| {
                if self.recomputes && is_block {
                    let forward = forward.clone();
                    let dropout = self.dropout.clone();
                    recompute(xs, move |xs| forward(xs, &dropout))
                } else {
                    forward(xs, &self.dropout)
                }
            })?;
        }
        Ok(xs)
    }
}

impl std::fmt::Debug for Chain {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} parts", self.parts.len())
    }
}

/// The f32 logits of the output layer whose weight is `head`.
pub fn logits(hidden: &Tensor, head: &Tensor) -> Result<Tensor> {
    let output_layer = Linear::new(head.clone(), None).fp8(false);
    output_layer.forward(hidden)?.to_dtype(DType::F32)
}

/// The mean cross-entropy of those [`logits`], which never all exist at once.
pub fn loss(hidden: &Tensor, head: &Tensor, targets: &Tensor) -> Result<Tensor> {
    CrossEntropy::new()
        .ignore_index(super::Packed::IGNORED)
        .forward_linear(hidden, head, None, targets)
}
