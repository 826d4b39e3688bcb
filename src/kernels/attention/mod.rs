//! Attention, with its softmax, masks and rotary embedding.

pub mod flash;
pub mod normed_rope;
pub mod one_query;
pub mod rope;
pub mod softmax;
pub mod spans;
