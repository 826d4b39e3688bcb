//! Matrix products, and the FP8 and NF4 formats of their operands.
//!
//! `product` is the plain product, on which `batched` and `fused` build.

pub mod batched;
pub mod fp8;
pub mod fused;
pub mod nf4;
pub mod operand;
pub mod product;
pub mod scale;
pub mod thin;
