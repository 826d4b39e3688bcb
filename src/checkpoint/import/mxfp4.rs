//! Expands MXFP4, in which blocks of 4-bit floats share a power of two.

use candle_core::{Device, Result, Tensor, bail};
use half::bf16;

/// The values in a block. They take half as many bytes, and the low half of a byte comes first.
pub const BLOCK: usize = 32;

/// The magnitude of each code's low three bits. Its high bit is the sign.
const MAGNITUDES: [f64; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
/// A block's factor is 2 to the power of its scale's byte minus this.
const EXPONENT_BIAS: i32 = 127;
/// From this byte on, a block's largest value is not finite.
const FIRST_OVERFLOW: u8 = 253;

/// The values of all `blocks` in turn, as a bf16 vector, which holds them exactly. Both tensors are
/// u8, and `scales` has a byte for each block.
pub fn expand(blocks: &Tensor, scales: &Tensor) -> Result<Tensor> {
    let codes: Vec<u8> = blocks.flatten_all()?.to_vec1()?;
    let scales: Vec<u8> = scales.flatten_all()?.to_vec1()?;
    let mut values = Vec::with_capacity(scales.len() * BLOCK);
    for (block, &scale) in codes.chunks(BLOCK / 2).zip(&scales) {
        if scale >= FIRST_OVERFLOW {
            bail!(
                "a block in MXFP4 has the scale {scale}, which is too large; the file is damaged"
            );
        }
        let factor = 2f64.powi(i32::from(scale) - EXPONENT_BIAS);
        let magnitudes = MAGNITUDES.map(|magnitude| bf16::from_f64(magnitude * factor));
        for code in block.iter().flat_map(|byte| [byte & 15, byte >> 4]) {
            let magnitude = magnitudes[usize::from(code & 7)];
            values.push(if code < 8 { magnitude } else { -magnitude });
        }
    }
    Tensor::new(values, &Device::Cpu)
}
