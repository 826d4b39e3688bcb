//! What CPU kernels share: rayon over chunks, and plain f32 loops that the compiler vectorises.
//!
//! Half types are widened a tile at a time, so each loop is written once. Neither the instruction
//! set nor the thread count fuses or reorders any arithmetic, so every CPU gives the same bits.
//! Matrix products are the exception: the `gemm` crate uses fused multiply-adds where the CPU has
//! them.

pub mod bands;
pub mod floats;
pub mod math;
pub mod pool;
pub mod rows;
pub mod simd;
pub mod table;
