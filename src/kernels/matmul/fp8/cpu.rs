//! Rounds f32 values to those that FP8 has, so that the CPU trains as a GPU does.

use super::{Cast, Join, SwigluBackward, SwigluCasts, Usage};
use crate::kernels::Output;
use crate::kernels::elementwise::axpby;
use crate::kernels::elementwise::pointwise::{Glu, Op, map};
use crate::kernels::matmul::fused;
use crate::kernels::matmul::operand::Operand;
use crate::kernels::matmul::scale::Format;
use crate::kernels::runtime::cpu::rows::{for_each_row_of, reading_f32, writing_f32};
use candle_core::{DType, Result, Tensor};

pub fn cast(matrices: &[Tensor], join: Join, format: Format, usage: Usage) -> Result<Cast> {
    // This is a copy even for f32, so it may be overwritten.
    let whole = axpby::cast(&Tensor::cat(matrices, join.axis())?, DType::F32)?;
    let amax = reading_f32([Some(&whole)], |[values]| Ok(amax_of(values)))?;
    let (scale, inverse) = format.scale_and_inverse(amax);
    let width = whole.dim(1)?;
    writing_f32(&whole, |values| {
        for_each_row_of(
            values,
            width,
            1,
            #[inline(always)]
            |_, row| {
                for value in row {
                    *value = round(*value * scale, format) * inverse;
                }
            },
        )
    })?;
    let columnwise = usage.columnwise.then_some(Operand::unscaled(whole.t()?));
    let rowwise = usage.rowwise.then_some(Operand::unscaled(whole));
    Cast::new(rowwise, columnwise, join, &join.sizes(matrices))
}

pub fn swiglu(gate_up: &[Tensor; 2]) -> Result<Cast> {
    let value = fused::glu(Glu::Swiglu, gate_up)?;
    cast(&[value], Join::SideBySide, Format::E4m3, Usage::ROWWISE)
}

pub fn swiglu_backward(call: &SwigluBackward) -> Result<SwigluCasts> {
    let [gate, up] = call.gate_up;
    let grads =
        map::<2>(Op::GluBackward(Glu::Swiglu), &[gate, up, call.grad])?.map(Output::into_tensor);
    let value = fused::glu(Glu::Swiglu, call.gate_up)?;
    Ok(SwigluCasts {
        value: cast(&[value], Join::SideBySide, Format::E4m3, call.value_usage)?,
        grads: cast(&grads, Join::SideBySide, Format::E5m2, call.grad_usage)?,
    })
}

/// The largest magnitude, or NaN if a value is NaN.
fn amax_of(values: &[f32]) -> f32 {
    // Magnitudes are ordered as their bits are, with NaN above all.
    let mut bits = 0;
    for value in values {
        bits = bits.max(value.abs().to_bits());
    }
    f32::from_bits(bits)
}

/// Rounds to nearest, with ties to even. The value must be within the format's range, apart from
/// the scale's own rounding.
#[inline(always)]
fn round(value: f32, format: Format) -> f32 {
    const EXPONENT_BITS: u32 = 0x7f80_0000;
    let (smallest_normal, dropped_bits) = match format {
        Format::E4m3 => (1.0 / 64.0, 20),
        Format::E5m2 => (1.0 / 16384.0, 21),
    };
    let power_of_two = f32::from_bits(value.to_bits() & EXPONENT_BITS).max(smallest_normal);
    // The last bit of a sum with this is worth the format's last bit, so the addition rounds.
    let large = power_of_two * (1 << dropped_bits) as f32;
    (value.abs() + large - large).copysign(value)
}
