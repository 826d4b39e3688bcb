//! CPU kernels: rayon over chunks, and plain f32 loops that the compiler vectorises.
//!
//! Half types are widened a tile at a time, so each loop is written once. Nothing is fused or
//! reordered by the instruction set or the thread count, so every CPU gives the same bits. Matrix
//! products are the exception: the `gemm` crate uses fused multiply-adds where the CPU has them.

pub mod adagrad;
pub mod adam;
pub mod axpby;
pub mod bytes;
pub mod channel_norm;
pub mod channels;
pub mod columns;
pub mod conv;
pub mod cross_entropy;
pub mod device;
pub mod embedding;
pub mod fp8;
pub mod indices;
pub mod l2norm;
pub mod lamb;
pub mod matmul;
pub mod muon;
pub mod nf4;
pub mod norm;
pub mod novograd;
pub mod pair_loss;
pub mod pointwise;
pub mod resample;
pub mod rope;
pub mod scaler;
pub mod sgd;
pub mod softmax;
pub mod spans;
pub mod step;
pub mod winograd;

mod bands;
mod elementwise;
mod floats;
mod math;
mod optimizer;
mod pool;
mod rows;
mod simd;
pub mod table;
