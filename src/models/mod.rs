//! Trainable language and vision models, with the tensor names of their usual checkpoints.
//!
//! They are built from this crate's public API alone, so each can be copied and changed. A
//! language model is an [`Architecture`], which knows nothing of devices or ranks: a [`Decoder`] runs
//! it whole, and a [`Split`] cuts it into a pipeline's stages.
//!
//! ```
//! use candle_apex::amp::{MixedVarMap, Precision};
//! use candle_apex::models::{Gpt2, Gpt2Config, LanguageModel};
//! # use candle_core::{Device, Tensor};
//!
//! let vars = MixedVarMap::new(Precision::Bf16);
//! let model = Gpt2::new(Gpt2Config::TINY.layers(4), vars.var_builder(&Device::Cpu))?;
//! # let tokens = Tensor::new(&[[1u32, 2]], &Device::Cpu)?;
//! # let targets = Tensor::new(&[[2u32, 3]], &Device::Cpu)?;
//! let loss = model.loss(&tokens, &targets)?;
//! # Ok::<(), candle_core::Error>(())
//! ```

mod architecture;
mod bert;
mod cache;
mod chain;
mod check;
mod classifier;
pub(crate) mod decoder;
mod dropout;
mod generation;
mod gpt2;
mod init;
mod llama;
mod output_layer;
mod packing;
mod part;
mod recorder;
mod resnet;
mod split;
mod stream;
mod unet;
mod vit;
mod whole;

pub use architecture::Architecture;
pub use bert::{Bert, BertClassifier, BertConfig, BertInput, BertMaskedLm};
pub use classifier::DecoderClassifier;
pub use decoder::{DecoderConfig, LlamaConfig};
pub use generation::{Completion, DecoderCache, Prompt, SamplingConfig};
pub use gpt2::{Gpt2, Gpt2Config};
pub use llama::Llama;
pub use output_layer::{LogProbConfig, LogProbs, OutputLayer};
pub use packing::{Documents, Packed};
pub use part::{Part, PartContext};
pub use resnet::{ResNet, ResNetConfig};
pub use split::Split;
pub use stream::Stream;
pub use unet::{UNet, UNetConfig};
pub use vit::{Vit, VitConfig};
pub use whole::Decoder;

use candle_core::{Result, Tensor};

/// A model that predicts each next token.
pub trait LanguageModel {
    /// The f32 logits `[batch, time, vocabulary]` of tokens `[batch, time]`.
    fn logits(&self, tokens: &Tensor) -> Result<Tensor>;

    /// The mean cross-entropy of `targets`, which are shaped like `tokens`. This crate's models leave
    /// out a target of [`Packed::IGNORED`].
    fn loss(&self, tokens: &Tensor, targets: &Tensor) -> Result<Tensor>;
}

/// The plan that splits a model over ranks: its attention by heads, its MLPs by hidden units, and
/// its embeddings and output layer by vocabulary.
pub fn tensor_parallel(config: &impl Architecture) -> crate::distributed::TensorParallel {
    config.tensor_parallel()
}
