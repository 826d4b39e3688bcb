//! Tensors of random numbers, which are the same on every device.

pub mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;

use super::random::Key;
use candle_core::{DType, Device, Result, Shape, Tensor};
use half::{bf16, f16};
use std::ops::Range;

/// The rounds of the swap-or-not shuffle. In each, every index has a partner, with which it swaps or
/// not. Two indexes need about as many rounds as they have bits to become independent.
const SHUFFLE_ROUNDS: u32 = 64;

#[derive(Clone, Copy, PartialEq)]
pub enum Floats {
    /// Above 0 and below 1.
    Uniform,
    Normal,
}

impl Floats {
    /// The lowest and the highest value. They keep a uniform number from being rounded to 0 or 1.
    fn bounds(self, dtype: DType) -> [f32; 2] {
        match (self, dtype) {
            (Self::Normal, _) => [f32::MIN, f32::MAX],
            (_, DType::F16) => [
                f16::MIN_POSITIVE_SUBNORMAL.into(),
                1.0 - f16::EPSILON.to_f32() / 2.0,
            ],
            (_, DType::BF16) => [0.0, 1.0 - bf16::EPSILON.to_f32() / 2.0],
            _ => [0.0, 1f32.next_down()],
        }
    }
}

pub enum Integers {
    /// Each value of a range that is not empty is equally likely.
    Within(Range<i64>),
    /// The indexes of the elements, in a random order.
    Permutation,
}

/// `dtype` is f32, f16 or bf16. The half types get the f32 values, rounded.
pub fn floats(
    key: &Key,
    kind: Floats,
    shape: Shape,
    dtype: DType,
    device: &Device,
) -> Result<Tensor> {
    on_device!(device, floats(key, kind, shape, dtype))
}

/// `dtype` is an integer type that holds all the values.
pub fn integers(
    key: &Key,
    kind: Integers,
    shape: Shape,
    dtype: DType,
    device: &Device,
) -> Result<Tensor> {
    on_device!(device, integers(key, kind, shape, dtype))
}
