#![doc = include_str!("../README.md")]
#![deny(unsafe_code)]
#![warn(missing_docs)]

/// Builder methods that each set the config field of their name.
macro_rules! setters {
    ($($(#[$doc:meta])* $field:ident: $type:ty),* $(,)?) => {$(
        $(#[$doc])*
        #[must_use]
        pub fn $field(self, $field: $type) -> Self {
            Self { $field, ..self }
        }
    )*};
}

// These follow the table in docs/architecture.md: a module imports only from the groups above it.
mod error;

mod kernels;

pub mod device;

mod state;

mod param;

pub mod autograd;

pub mod multi_tensor;
pub mod ops;

mod layers;
pub mod loss;

mod inspect;
pub mod moe;
pub mod optim;

pub mod amp;
pub mod checkpoint;
pub mod nn;

mod comm;

mod capture;
pub mod distributed;

pub mod pipeline;

pub mod lora;

pub mod models;

pub mod data;

#[cfg(feature = "hub")]
pub mod hub;

#[cfg(feature = "hub")]
pub mod gguf;
pub mod train;

/// A whole training step as one CUDA graph, for models so small that launching kernels takes
/// longer than running them.
pub mod graph {
    pub use crate::capture::{CapturedPass, CapturedStep};
}

/// Rotary position embeddings with a backward, under the signatures of `candle_nn::rotary_emb`.
///
/// `cos` and `sin` are `[time, size/2]` or `[batch, time, size/2]`, with at least the input's times.
/// They have the input's dtype or are f32, and get no gradient.
pub mod rotary_emb {
    pub use crate::ops::rope::{Rope, rope, rope_flat, rope_i, rope_thd};
}

pub use candle_nn::LayerNormConfig;
pub use layers::delta_net::{GatedDeltaNet, GatedDeltaNetConfig};
pub use layers::dropout::Dropout;
pub use layers::embedding::{Embedding, embedding};
pub use layers::gated_mlp::GatedMlp;
pub use layers::linear::{Linear, linear, linear_b, linear_no_bias};
pub use layers::norm::{LayerNorm, RmsNorm, layer_norm, layer_norm_no_bias, rms_norm};
pub use state::random::Generator;

/// Compiles the manual's examples.
#[cfg(doctest)]
#[doc = include_str!("../docs/checkpoints.md")]
#[doc = include_str!("../docs/datasets.md")]
#[doc = include_str!("../docs/distributed.md")]
#[doc = include_str!("../docs/experts.md")]
#[doc = include_str!("../docs/extending.md")]
#[doc = include_str!("../docs/finetuning.md")]
#[doc = include_str!("../docs/large-models.md")]
#[doc = include_str!("../docs/migrating.md")]
#[doc = include_str!("../docs/models.md")]
#[doc = include_str!("../docs/ops.md")]
#[doc = include_str!("../docs/optimizers.md")]
#[doc = include_str!("../docs/pipelines.md")]
#[doc = include_str!("../docs/post-training.md")]
#[doc = include_str!("../docs/precision.md")]
#[doc = include_str!("../docs/trainer.md")]
#[doc = include_str!("../docs/transformers.md")]
#[doc = include_str!("../docs/vision.md")]
#[doc = include_str!("../docs/your-model.md")]
mod manual {}
