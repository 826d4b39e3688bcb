//! Ops whose results depend on one element of each input.

pub mod activation;
pub mod axpby;
pub mod noise;
pub mod pointwise;
pub mod random;
