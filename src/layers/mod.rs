//! Modules. Those that `candle_nn` has too keep its signatures and tensor names.
//!
//! Most wrap the stock module, which holds the tensors and decides their names and initial values.

pub mod activation;
pub mod batch_norm;
pub mod conv;
pub mod delta_net;
pub mod dropout;
pub mod embedding;
pub mod gated_mlp;
pub mod group_norm;
pub mod linear;
pub mod norm;
