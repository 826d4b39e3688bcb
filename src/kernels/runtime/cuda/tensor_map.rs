//! The driver's description of a tensor for Hopper's TMA, the unit that copies tiles between global
//! and shared memory.

use candle_core::Result;
use candle_core::cuda::WrapErr;
use cudarc::driver::sys;

/// The columns of a tile. As halves they fill the 128 bytes that are swizzled together.
pub const TILE: usize = 64;

/// The size of a square tile of halves.
pub const TILE_BYTES: usize = TILE * TILE * 2;

/// The driver's `CUtensorMap`.
#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
pub struct TensorMap([u64; 16]);

impl TensorMap {
    /// Describes a tensor of halves that is copied in tiles of `height` rows.
    ///
    /// `sizes` go from the contiguous axis outwards, and `strides` are those of the other axes, in
    /// bytes. The GPU must be current on this thread.
    pub fn new(address: u64, sizes: &[u64], strides: &[u64], height: usize) -> Result<Self> {
        assert!(sizes.len() <= 4 && strides.len() + 1 == sizes.len());
        let mut map = Self::default();
        let tile_sizes = [TILE as u32, height as u32, 1, 1];
        let element_strides = [1; 4];
        // SAFETY: the map has the driver's size and alignment, and each list is as long as the axes
        // need. Nothing is read at the address.
        let status = unsafe {
            sys::cuTensorMapEncodeTiled(
                (&raw mut map).cast(),
                sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
                sizes.len() as u32,
                std::ptr::without_provenance_mut(address as usize),
                sizes.as_ptr(),
                strides.as_ptr(),
                tile_sizes.as_ptr(),
                element_strides.as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        };
        status.result().w()?;
        Ok(map)
    }
}
