//! Generation from a [`Decoder`](super::Decoder), with the weights and adapters that it has now.

mod batch;
mod config;
mod next_logits;
mod prefill;
mod sampling;
mod slots;

pub use config::{Completion, Prompt, SamplingConfig};
pub use next_logits::DecoderCache;
