//! The kinds of activation, and their values and derivatives on the CPU.
//! `cuda/elementwise/activation.cuh` has the same for the GPU.

use crate::kernels::runtime::cpu::math::{exp, sigmoid, tanh};

/// The two forms of GELU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Gelu {
    /// The approximation of GPT-2 and of candle's `gelu`.
    Tanh,
    /// The exact form, candle's `gelu_erf`.
    Erf,
}

/// The activation of a gated unit, which computes `activation(gate) · up`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Glu {
    Swiglu,
    /// With GELU in its tanh form.
    Geglu,
}

/// The activations that a norm's kernels can apply too.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    Identity,
    /// A ReLU with this slope below zero.
    Relu(f32),
    Silu,
    Sigmoid,
    Tanh,
}

/// A ReLU below zero. A slope of 0 gives 0 even for an infinity.
#[inline(always)]
fn leak(value: f32, slope: f32) -> f32 {
    if slope == 0.0 { 0.0 } else { value * slope }
}

/// Replaces each value by its activation. A NaN stays NaN.
///
/// Each kind has a loop of its own, since a `match` within one loop would not vectorise.
#[inline(always)]
pub fn activate(kind: Activation, values: &mut [f32]) {
    match kind {
        Activation::Identity => {}
        Activation::Relu(slope) => {
            for x in values {
                *x = if *x < 0.0 { leak(*x, slope) } else { *x };
            }
        }
        Activation::Silu => {
            for x in values {
                *x *= sigmoid(*x);
            }
        }
        Activation::Sigmoid => {
            for x in values {
                *x = sigmoid(*x);
            }
        }
        Activation::Tanh => {
            for x in values {
                *x = tanh(*x);
            }
        }
    }
}

/// Multiplies each gradient by the activation's derivative at its input.
#[inline(always)]
pub fn activate_backward(kind: Activation, inputs: &[f32], grads: &mut [f32]) {
    let pairs = inputs.iter().zip(grads);
    match kind {
        Activation::Identity => {}
        Activation::Relu(slope) => {
            for (&x, dy) in pairs {
                *dy = if x <= 0.0 { leak(*dy, slope) } else { *dy };
            }
        }
        Activation::Silu => {
            for (&x, dy) in pairs {
                let gate = sigmoid(x);
                *dy = *dy * gate * (1.0 + x * (1.0 - gate));
            }
        }
        Activation::Sigmoid => {
            for (&x, dy) in pairs {
                *dy *= sigmoid_derivative(x);
            }
        }
        Activation::Tanh => {
            for (&x, dy) in pairs {
                *dy = *dy * 4.0 * sigmoid_derivative(2.0 * x);
            }
        }
    }
}

/// The derivative is even, and at `−|x|` the subtraction loses no digits.
#[inline(always)]
fn sigmoid_derivative(x: f32) -> f32 {
    let tail = sigmoid(-x.abs());
    tail * (1.0 - tail)
}

/// The `[a, b]` of GELU's tanh form. Its gate (1 + tanh u) / 2 is the sigmoid of 2u = x·(a + b·x²).
const TANH_TERMS: [f32; 2] = [1.595_769_2, 0.071_354_814];

/// The standard normal distribution function, by Abramowitz and Stegun's 7.1.26, good to 1e-7.
#[inline(always)]
fn normal_cdf(x: f32) -> f32 {
    let t = 1.0 / (1.0 + 0.231_641_9 * x.abs());
    let series = t
        * (0.127_414_8
            + t * (-0.142_248_37 + t * (0.710_706_9 + t * (-0.726_576 + t * 0.530_702_7))));
    let tail = series * exp(-0.5 * x * x);
    if x < 0.0 { tail } else { 1.0 - tail }
}

/// Replaces each value by its GELU.
#[inline(always)]
pub fn gelu(kind: Gelu, values: &mut [f32]) {
    let [a, b] = TANH_TERMS;
    if kind == Gelu::Tanh {
        for x in values {
            *x *= sigmoid(*x * (a + b * *x * *x));
        }
    } else {
        for x in values {
            *x *= normal_cdf(*x);
        }
    }
}

/// Multiplies each gradient by GELU's derivative at its input. Inputs are clamped to ±20, past
/// which the derivative is 0 or 1, since a cube that overflowed would make it NaN.
#[inline(always)]
pub fn gelu_backward(kind: Gelu, inputs: &[f32], grads: &mut [f32]) {
    let [a, b] = TANH_TERMS;
    if kind == Gelu::Tanh {
        for (x, grad) in inputs.iter().zip(grads) {
            let x = x.clamp(-20.0, 20.0);
            let gate = sigmoid(x * (a + b * x * x));
            *grad *= gate + x * gate * (1.0 - gate) * (a + 3.0 * b * x * x);
        }
    } else {
        for (x, grad) in inputs.iter().zip(grads) {
            let x = x.clamp(-20.0, 20.0);
            *grad *= normal_cdf(x) + x * 0.398_942_3 * exp(-0.5 * x * x);
        }
    }
}
