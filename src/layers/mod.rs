//! Modules with the signatures and tensor names of their `candle_nn` namesakes.
//!
//! Each wraps the stock module, which holds the tensors and decides their names and initial values.

pub mod embedding;
pub mod linear;
pub mod norm;
