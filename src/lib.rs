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

// In the order of the table in docs/architecture.md: a module imports only from the groups above it.
mod error;
mod nvcc;

mod kernels;

mod devices;

mod access;
mod check;
mod state;
mod version;

mod random;

mod param;

pub mod autograd;
mod stateful;

pub mod multi_tensor;
pub mod ops;

mod layers;
pub mod loss;
pub mod rotary_emb;

mod diagnosis;
pub mod nn;
pub mod optim;

pub mod amp;
pub mod checkpoint;

mod comm;

pub mod distributed;
pub mod graph;

pub mod pipeline;

pub mod lora;

pub mod models;

#[cfg(feature = "hub")]
pub mod hub;

/// Opening and diagnosing devices, and their memory figures.
pub mod device {
    pub use crate::devices::{Memory, memory, name, open, open_default, reset_peak_memory};
    pub use crate::diagnosis::{Diagnosis, diagnose};
    pub use crate::error::OutOfMemory;
}

pub use candle_nn::LayerNormConfig;
pub use layers::dropout::Dropout;
pub use layers::embedding::{Embedding, embedding};
pub use layers::linear::{Linear, linear, linear_b, linear_no_bias};
pub use layers::norm::{LayerNorm, RmsNorm, layer_norm, layer_norm_no_bias, rms_norm};
pub use random::Generator;

/// Compiles the manual's examples.
#[cfg(doctest)]
#[doc = include_str!("../docs/checkpoints.md")]
#[doc = include_str!("../docs/distributed.md")]
#[doc = include_str!("../docs/extending.md")]
#[doc = include_str!("../docs/finetuning.md")]
#[doc = include_str!("../docs/large-models.md")]
#[doc = include_str!("../docs/migrating.md")]
#[doc = include_str!("../docs/optimizers.md")]
#[doc = include_str!("../docs/pipelines.md")]
#[doc = include_str!("../docs/precision.md")]
#[doc = include_str!("../docs/transformers.md")]
#[doc = include_str!("../docs/vision.md")]
#[doc = include_str!("../docs/your-model.md")]
mod manual {}
