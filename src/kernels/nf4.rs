//! NF4: 4-bit codes for blocks of 64 weights, each block with its largest magnitude.
//!
//! The layout is that of bitsandbytes: blocks run through the flat tensor, and a byte has its first code in its upper half.

use super::cpu;
use super::matmul::narrowed;
use candle_core::{DType, Device, Result, Shape, Tensor};

pub const BLOCK: usize = 64;

/// The quantiles of a normal distribution that the QLoRA paper gives.
pub const LEVELS: [f32; 16] = [
    -1.0,
    -0.696_192_8,
    -0.525_073_05,
    -0.394_917_5,
    -0.284_441_38,
    -0.184_773_43,
    -0.091_050_036,
    0.0,
    0.079_580_3,
    0.160_930_2,
    0.246_112_3,
    0.337_915_24,
    0.440_709_83,
    0.562_617,
    0.722_956_84,
    1.0,
];

/// A weight in NF4. The last block is filled up with zeros.
pub struct Nf4 {
    /// u8 `[blocks, 32]`.
    pub codes: Tensor,
    /// f32 `[blocks, 1]`.
    pub absmax: Tensor,
}

/// From contiguous floats on the host, and to the host. A block with a value that is not finite gets such an `absmax`.
pub fn quantize(values: &Tensor) -> Result<Nf4> {
    let blocks = values.elem_count().div_ceil(BLOCK);
    let (codes, absmax) = cpu::nf4::quantize(values, blocks)?;
    Ok(Nf4 {
        codes: Tensor::from_vec(codes, (blocks, BLOCK / 2), &Device::Cpu)?,
        absmax: Tensor::from_vec(absmax, (blocks, 1), &Device::Cpu)?,
    })
}

/// The two levels that each byte stands for.
pub fn pairs(device: &Device) -> Result<Tensor> {
    let levels = (0..256).flat_map(|byte| [LEVELS[byte >> 4], LEVELS[byte & 15]]);
    Tensor::from_vec(levels.collect(), (256, 2), device)
}

impl Nf4 {
    /// Each level times its block's `absmax`, rounded once to `dtype`. `table` is from [`pairs`].
    pub fn dequantize(&self, table: &Tensor, shape: &Shape, dtype: DType) -> Result<Tensor> {
        let blocks = match self.codes.device() {
            Device::Cpu => cpu::nf4::dequantize(self)?,
            _ => self.by_stock_ops(table)?,
        };
        narrowed(blocks.flatten_all()?.narrow(0, 0, shape.elem_count())?, dtype)?.reshape(shape)
    }

    fn by_stock_ops(&self, table: &Tensor) -> Result<Tensor> {
        // candle takes an index's largest value for padding, and 255 is a code.
        let levels = table.index_select(&self.codes.flatten_all()?.to_dtype(DType::U32)?, 0)?;
        levels.reshape(((), BLOCK))?.broadcast_mul(&self.absmax)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stock_ops_dequantize_as_the_cpu_kernel_does() -> Result<()> {
        let codes = Tensor::from_iter(0..=255u8, &Device::Cpu)?.reshape((8, 32))?;
        let weight = Nf4 { codes, absmax: (Tensor::arange(0f32, 8.0, &Device::Cpu)? * 0.37)?.unsqueeze(1)? };
        let expected = cpu::nf4::dequantize(&weight)?.to_vec2::<f32>()?;
        assert_eq!(weight.by_stock_ops(&pairs(&Device::Cpu)?)?.to_vec2::<f32>()?, expected);
        Ok(())
    }
}
