//! The models and the training loop that the examples share.

#![allow(dead_code, reason = "each example uses a part")]

pub mod args;
pub mod byte_job;
pub mod data;
pub mod gpt2;
pub mod interrupt;
pub mod launch;
pub mod llama;
pub mod metrics;
pub mod model;
pub mod optimizers;
pub mod plot;
pub mod resume;
pub mod sample;
pub mod trainer;
