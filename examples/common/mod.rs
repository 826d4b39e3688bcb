//! The model and the training loop that the examples share.

pub mod data;
pub mod gpt2;
pub mod metrics;
pub mod sample;
pub mod trainer;
