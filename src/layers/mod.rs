//! Modules with the signatures and tensor names of their `candle_nn` namesakes.
//!
//! Most wrap the stock module, which holds the tensors and decides their names and initial values.

pub mod activation;
pub mod batch_norm;
pub mod conv;
pub mod dropout;
pub mod embedding;
pub mod group_norm;
pub mod linear;
pub mod norm;
