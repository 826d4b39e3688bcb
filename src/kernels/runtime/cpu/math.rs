//! The exponential and its relatives for the CPU's kernels. They have no branches or calls, so that
//! loops over them vectorise.

use crate::kernels::runtime::cpu::simd::{largest, sum};

/// The exponential, good to 2 ulp. Results too small to be normal become 0, and those above e^88
/// stop there.
///
/// It writes x as n·ln 2 + r, and multiplies a series for e^r by 2^n.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    // Adding this leaves a small number's nearest integer in the low bits.
    const ROUND: f32 = 12_582_912.0;
    // ln 2 in two parts, the first with few enough bits for its multiples to be exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    let bounded = x.clamp(-87.0, 88.0);
    let shifted = bounded * std::f32::consts::LOG2_E + ROUND;
    let n = shifted - ROUND;
    let r = bounded - n * LN_2[0] - n * LN_2[1];
    let series =
        1.0 / 6.0 + r * (1.0 / 24.0 + r * (1.0 / 120.0 + r * (1.0 / 720.0 + r * (1.0 / 5040.0))));
    let exp_r = 1.0 + r * (1.0 + r * (0.5 + r * series));
    let two_to_n = f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    let value = exp_r * two_to_n;
    if x < -87.0 { 0.0 } else { value }
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    let small = exp(-x.abs());
    let numerator = if x < 0.0 { small } else { 1.0 };
    numerator / (1.0 + small)
}

/// `ln(1 + eˣ)`. It takes `ln(1 + u)`, for a `u` of at most 1, as the series of `2·atanh(u / (2 + u))`.
#[inline(always)]
pub fn softplus(x: f32) -> f32 {
    let small = exp(-x.abs());
    let ratio = small / (2.0 + small);
    let square = ratio * ratio;
    let mut series = 0.0;
    for odd in [15.0, 13.0, 11.0, 9.0, 7.0, 5.0, 3.0, 1.0] {
        series = series * square + 2.0 / odd;
    }
    let positive_part = if x < 0.0 { 0.0 } else { x };
    positive_part + ratio * series
}

/// The hyperbolic tangent. Near zero the quotient would lose its digits, so a series takes over.
#[inline(always)]
pub fn tanh(x: f32) -> f32 {
    let small = exp(-2.0 * x.abs());
    let square = x * x;
    let series =
        x * (1.0 + square * (-1.0 / 3.0 + square * (2.0 / 15.0 - square * (17.0 / 315.0))));
    if x.abs() < 0.15 {
        series
    } else {
        ((1.0 - small) / (1.0 + small)).copysign(x)
    }
}

/// The first half of a softmax: replaces each value by `exp(value − largest)`. Returns that largest
/// value, or 0 if all are minus infinity, and the sum of the exponentials.
#[inline(always)]
pub fn exponentiate(values: &mut [f32]) -> (f32, f32) {
    let mut largest = largest(values);
    if largest == f32::NEG_INFINITY {
        largest = 0.0;
    }
    for value in values.iter_mut() {
        *value = exp(*value - largest);
    }
    let total = sum([values], |[x]| f64::from(x));
    (largest, total as f32)
}
