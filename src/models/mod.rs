//! Trainable language and vision models, with the tensor names of their usual checkpoints.
//!
//! They are built from this crate's public API alone, so each can be copied and changed. A model
//! knows nothing of devices or ranks: a [`Split`] cuts a language model into a pipeline's stages
//! from outside.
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

mod bert;
mod chain;
mod check;
pub(crate) mod decoder;
mod dropout;
mod gpt2;
mod init;
mod llama;
mod packing;
mod resnet;
mod split;
mod unet;
mod vit;

pub use bert::{Bert, BertClassifier, BertConfig, BertInput, BertMaskedLm};
pub use decoder::{Decoder, DecoderCache, DecoderConfig, LlamaConfig};
pub use gpt2::{Gpt2, Gpt2Config};
pub use llama::Llama;
pub use packing::{Documents, Packed};
pub use resnet::{ResNet, ResNetConfig};
pub use split::Split;
pub use unet::{UNet, UNetConfig};
pub use vit::{Vit, VitConfig};

use candle_core::{Result, Tensor};

/// A model that predicts each next token.
pub trait LanguageModel {
    /// The f32 logits `[batch, time, vocabulary]` of tokens `[batch, time]`.
    fn logits(&self, tokens: &Tensor) -> Result<Tensor>;

    /// The mean cross-entropy of `targets`, which are shaped like `tokens`. This crate's models leave
    /// out a target of [`Packed::IGNORED`].
    fn loss(&self, tokens: &Tensor, targets: &Tensor) -> Result<Tensor>;
}

/// The config of one of these language models. It cannot be implemented elsewhere.
pub trait Architecture: chain::Parts {}

impl<T: chain::Parts> Architecture for T {}

/// The plan that splits a model over ranks: its attention by heads, its MLPs by hidden units, and
/// its embeddings and output layer by vocabulary.
pub fn tensor_parallel(config: &impl Architecture) -> crate::distributed::TensorParallel {
    config.tensor_parallel()
}
