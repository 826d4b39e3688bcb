//! Modules with the signatures and tensor names of their `candle_nn` namesakes.
//!
//! Each with weights wraps the stock module, which holds the tensors and decides their names and initial values.

pub mod dropout;
pub mod embedding;
pub mod linear;
pub mod norm;
