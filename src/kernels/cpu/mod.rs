//! CPU kernels: rayon over chunks, and plain f32 loops that the compiler vectorises.
//!
//! Half types are widened a tile at a time, so each loop is written once. Nothing is fused or
//! reordered by the instruction set or the thread count, so every CPU gives the same bits.

pub mod adam;
pub mod axpby;
pub mod bytes;
pub mod device;
pub mod l2norm;
pub mod lamb;
pub mod norm;
pub mod scaler;
pub mod step;

mod floats;
mod optimizer;
mod simd;
mod table;
