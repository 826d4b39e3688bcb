//! Launchers for the kernels in the crate's `cuda/` folder.
//!
//! Every kernel takes one `#[repr(C)]` struct, which mirrors the one in its `.cu` file. Tensors go
//! in as raw addresses. That is sound because all work on a tensor, its release included, is queued
//! on its device's stream, and callers keep the tensor alive until the launch is queued there too.

/// The compiled `cuda/<stem>.cu`.
macro_rules! module {
    ($stem:literal) => {
        super::Module { stem: $stem, image: include_bytes!(concat!(env!("OUT_DIR"), "/", $stem, ".fatbin")) }
    };
}

pub mod adam;
pub mod axpby;
pub mod bytes;
pub mod device;
pub mod l2norm;
pub mod lamb;
pub mod norm;
pub mod scaler;
pub mod step;
pub mod table;

mod gpu;
mod pinned;

pub use gpu::Gpu;
use gpu::{Launch, Module};

use candle_core::DType;

/// The values of `DType` in `cuda/pack.cuh`.
fn dtype_code(dtype: DType) -> u32 {
    match dtype {
        DType::F16 => 1,
        DType::BF16 => 2,
        _ => 0,
    }
}
