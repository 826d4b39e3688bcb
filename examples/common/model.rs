//! What training and sampling need of a model.

use candle_core::{Result, Tensor};

pub trait LanguageModel {
    /// f32 logits `[batch, time, vocabulary]` for tokens `[batch, time]`.
    fn logits(&self, tokens: &Tensor) -> Result<Tensor>;

    /// The mean cross-entropy of `targets`, which are shaped like `tokens`.
    fn loss(&self, tokens: &Tensor, targets: &Tensor) -> Result<Tensor>;
}
