//! One decoder for Llama, Mistral, Qwen and Gemma.

mod attention;
mod block;
pub(crate) mod config;
mod embedding;
mod generate;
mod head;
mod json;
mod norm;
mod parts;
pub(crate) mod rope;
mod sizes;

pub use config::DecoderConfig;
pub use generate::DecoderCache;
pub use sizes::LlamaConfig;

use super::dropout::DropoutMode;
use super::{LanguageModel, Packed, check};
use crate::Generator;
use crate::autograd::{Offload, recompute};
use crate::distributed;
use crate::ops::add;
use crate::ops::rope::Rope;
use attention::AttentionInputs;
use block::Block;
use candle_core::{Result, Tensor};
use candle_nn::VarBuilder;
use embedding::TokenEmbedding;
use head::Head;
use norm::Norm;
use rope::{PerLayerType, Tables};
use std::sync::Arc;

/// A causal language model of any family that [`DecoderConfig`] reads, with transformers' names
/// for its weights.
///
/// Its losses leave out a target of [`Packed::IGNORED`]. Clones share the weights.
///
/// ```no_run
/// use candle_apex::amp::{MixedVarMap, Precision};
/// use candle_apex::models::{Decoder, DecoderConfig};
///
/// let config = DecoderConfig::from_json(&std::fs::read_to_string("Qwen3-0.6B/config.json")?)?;
/// let vars = MixedVarMap::new(Precision::Bf16);
/// let vb = vars.var_builder(&candle_core::Device::Cpu);
/// let (model, _) = config.import().build("Qwen3-0.6B", &vars, || Decoder::new(&config, vb))?;
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone)]
pub struct Decoder {
    context: usize,
    embedding: TokenEmbedding,
    tables: PerLayerType<Tables>,
    /// A `distributed::Block` gathers a block's weights while it runs, if they are sharded.
    blocks: Vec<distributed::Block<Arc<Block>>>,
    norm: Norm,
    head: Head,
    /// The tensors that cached keys and values are computed from.
    cache_sources: Arc<[Tensor]>,
    dropout: DropoutMode,
    activations: Activations,
}

/// What a forward pass keeps of each block for backward.
#[derive(Clone, Copy, PartialEq)]
enum Activations {
    All,
    Input,
    InputOnHost,
}

impl Decoder {
    /// Builds the model with the weights of `vb`. Dropout is off.
    pub fn new(config: &DecoderConfig, vb: VarBuilder) -> Result<Self> {
        config.validate()?;
        let sizes = config.sizes;
        let embedding = TokenEmbedding::new(config, &vb)?;
        let tables = config
            .frequencies
            .tables(sizes.context, sizes.head_size, vb.device())?;
        // Each model makes its own tables, so one of them tells it from another config's model on
        // the same weights.
        let mut cache_sources = vec![tables.full.cos.clone(), embedding.weight().clone()];
        let mut blocks = Vec::new();
        for layer in 0..sizes.layers {
            blocks.push(distributed::Block::new(|| {
                let block = Block::new(config, layer, &vb)?;
                cache_sources.extend(block.weights().into_iter().cloned());
                Ok(Arc::new(block))
            })?);
        }
        Ok(Self {
            context: sizes.context,
            embedding,
            tables,
            blocks,
            norm: Norm::last(config, &vb)?,
            head: Head::new(config, &vb)?,
            cache_sources: cache_sources.into(),
            dropout: DropoutMode::Off,
            activations: Activations::All,
        })
    }

    /// A model on the same weights that applies the config's `attention_dropout`, for training.
    #[must_use]
    pub fn with_dropout(&self, generator: &Generator) -> Self {
        Self {
            dropout: DropoutMode::On(generator.clone()),
            ..self.clone()
        }
    }

    /// A model on the same weights that keeps only each block's input, and
    /// [runs the block again](recompute) in backward.
    #[must_use]
    pub fn with_recomputation(&self) -> Self {
        Self {
            activations: Activations::Input,
            ..self.clone()
        }
    }

    /// [`with_recomputation`](Self::with_recomputation) for very long rows. Each block's input
    /// [waits in host memory](Offload), and the MLP takes a long row in parts.
    #[must_use]
    pub fn with_offloading(&self) -> Self {
        Self {
            activations: Activations::InputOnHost,
            ..self.clone()
        }
    }

    /// The mean cross-entropy of packed rows. A token attends only to its own document.
    pub fn packed_loss(&self, packed: &Packed) -> Result<Tensor> {
        let ropes = self.tables.ropes_at(&packed.positions)?;
        let hidden = self.hidden(&packed.tokens, ropes, Some(&packed.documents))?;
        self.head.loss(&hidden, &packed.targets)
    }

    /// The final hidden states of rows that are one document each.
    fn unpacked_hidden(&self, tokens: &Tensor) -> Result<Tensor> {
        check::tokens(tokens, self.context)?;
        self.hidden(tokens, self.tables.ropes(), None)
    }

    /// The final hidden states, `[batch, time, width]`.
    fn hidden(
        &self,
        tokens: &Tensor,
        ropes: PerLayerType<Rope>,
        documents: Option<&Tensor>,
    ) -> Result<Tensor> {
        let attention_inputs = AttentionInputs {
            ropes,
            documents: documents.cloned(),
            dropout: self.dropout.clone(),
        };
        let mut xs = vec![self.embedding.forward(tokens)?];
        let mut offload = Offload::default();
        for block in &self.blocks {
            xs = block.forward(&xs, |block, xs| {
                let whole_block =
                    || to_one_output(block.clone(), attention_inputs.clone(), self.activations);
                match self.activations {
                    Activations::All => block.forward(xs, &attention_inputs, None),
                    Activations::Input => recompute(xs, whole_block()),
                    Activations::InputOnHost => offload.recompute(xs, whole_block()),
                }
            })?;
        }
        let (hidden, _) = self.norm.forward_stream(&xs)?;
        Ok(hidden)
    }
}

/// A block's forward pass as a closure to recompute. The branch joins the stream in it, so that the
/// next block saves one tensor and not two.
fn to_one_output(
    block: Arc<Block>,
    attention_inputs: AttentionInputs,
    activations: Activations,
) -> impl Fn(&[Tensor]) -> Result<Vec<Tensor>> {
    move |inputs| {
        let outputs = if activations == Activations::InputOnHost {
            block.forward_in_parts(inputs, &attention_inputs)?
        } else {
            block.forward(inputs, &attention_inputs, None)?
        };
        Ok(vec![add(&outputs[0], &outputs[1])?])
    }
}

impl LanguageModel for Decoder {
    fn logits(&self, tokens: &Tensor) -> Result<Tensor> {
        let hidden = self.unpacked_hidden(tokens)?;
        self.head.logits(&hidden)
    }

    fn loss(&self, tokens: &Tensor, targets: &Tensor) -> Result<Tensor> {
        let hidden = self.unpacked_hidden(tokens)?;
        self.head.loss(&hidden, targets)
    }
}

impl std::fmt::Debug for Decoder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Decoder({} blocks)", self.blocks.len())
    }
}
