//! Attention, with its softmax, masks and rotary embedding.

pub mod flash;
pub mod one_query;
pub mod rope;
pub mod softmax;
pub mod spans;
