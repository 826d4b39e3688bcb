//! The language models of transformers' families, as one [`Architecture`](super::Architecture).
//!
//! A family is a file in `families/` that turns a `config.json` into the named choices of a
//! [`DecoderConfig`]. The other files build the parts from those choices, and know no family.

mod architecture;
mod attention;
mod block;
pub(crate) mod config;
mod embedding;
mod families;
mod feed_forward;
pub(crate) mod frequencies;
mod json;
mod names;
mod norm;
mod per_layer_inputs;
mod positions;
mod sizes;

pub use config::DecoderConfig;
pub use sizes::LlamaConfig;
