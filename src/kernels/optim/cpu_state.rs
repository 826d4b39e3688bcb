//! What the optimizers' CPU kernels share: a weight with its master, and Adam's moments.

use super::remainder;
use super::step::{Coefficients, MAX_SQUARABLE};
use crate::kernels::runtime::cpu::floats::{Floats, FloatsMut, TILE};
use crate::kernels::runtime::cpu::table::required;
use candle_core::Result;
use half::{bf16, f16};
use std::ops::Range;

/// A chunk of a parameter: an f32 weight, or a half weight with its f32 master.
pub struct Param<'a> {
    /// The f32 values that the rule updates.
    pub exact: &'a mut [f32],
    /// The half weight, if `exact` is a master.
    rounded: Option<FloatsMut<'a>>,
}

impl<'a> Param<'a> {
    #[inline(always)]
    pub fn new(weight: Option<FloatsMut<'a>>, master: Option<FloatsMut<'a>>) -> Result<Self> {
        let (exact, rounded) = match master {
            Some(master) => (master, weight),
            None => (required(weight)?, None),
        };
        let exact = exact.into_f32()?;
        Ok(Self { exact, rounded })
    }

    /// Resets the master wherever the weight was set from outside. The tile has at most `N` elements.
    #[inline(always)]
    pub fn adopt_outside_changes<const N: usize>(&mut self, tile: Range<usize>) {
        if let Some(rounded) = &self.rounded {
            adopt_changes::<N>(
                &mut self.exact[tile.clone()],
                rounded.as_floats().slice(tile),
            );
        }
    }

    /// Writes the updated master to the half weight, if there is one.
    #[inline(always)]
    pub fn round_to_weight(&mut self, tile: Range<usize>) {
        if let Some(rounded) = &mut self.rounded {
            rounded.write(tile.start, &self.exact[tile]);
        }
    }
}

/// Puts the f32 values of a parameter at the start of `exact`, whatever the format of its master.
#[inline(always)]
pub fn read_exact(
    weight: Floats,
    master: Option<Floats>,
    tile: Range<usize>,
    exact: &mut [f32; TILE],
) {
    if let (Floats::Bf16(weights), Some(Floats::Bf16(remainders))) = (weight, master) {
        let pairs = weights[tile.clone()].iter().zip(&remainders[tile]);
        for (exact, (&high, &low)) in exact.iter_mut().zip(pairs) {
            *exact = remainder::join(high, low);
        }
        return;
    }
    master.unwrap_or(weight).read_into(tile.clone(), exact);
    if master.is_some() {
        adopt_changes::<TILE>(&mut exact[..tile.len()], weight.slice(tile));
    }
}

/// Resets `exact` wherever a half weight no longer equals it, rounded, since the weight was then set
/// from outside. There are at most `N` elements.
#[inline(always)]
fn adopt_changes<const N: usize>(exact: &mut [f32], weights: Floats) {
    match weights {
        Floats::F16(weights) => {
            let mut expected = [f16::ZERO; N];
            FloatsMut::F16(&mut expected).write(0, exact);
            adopt(exact, weights, &expected, f16::to_bits);
        }
        Floats::Bf16(weights) => {
            let mut expected = [bf16::ZERO; N];
            FloatsMut::Bf16(&mut expected).write(0, exact);
            adopt(exact, weights, &expected, bf16::to_bits);
        }
        Floats::F32(_) => {}
    }
}

/// Copies to `exact` the `weights` that differ from the `expected` ones.
#[inline(always)]
fn adopt<T: Copy + PartialEq + Into<f32>>(
    exact: &mut [f32],
    weights: &[T],
    expected: &[T],
    bits: impl Fn(T) -> u16,
) {
    // Almost always nothing differs, and this loop finds that out without a branch.
    let mut difference = 0;
    for (&weight, &expected) in weights.iter().zip(expected) {
        difference |= bits(weight) ^ bits(expected);
    }
    if difference != 0 {
        for ((exact, &weight), &expected) in exact.iter_mut().zip(weights).zip(expected) {
            if weight != expected {
                *exact = weight.into();
            }
        }
    }
}

/// Whether a gradient is finite but its square is not. A step that has no overflow check ignores
/// such a gradient, since an infinite second moment would stop its weight for good.
#[inline(always)]
pub fn overflows_squared(g: f32) -> bool {
    (g.abs() > MAX_SQUARABLE) & (g.abs() < f32::INFINITY)
}

impl Coefficients {
    /// Adds a gradient to Adam's running averages.
    #[inline(always)]
    pub fn advance_moments(&self, g: f32, m: &mut f32, v: &mut f32) {
        *m = self.beta1 * *m + self.grad_weight * g;
        *v = self.beta2 * *v + self.square_weight * g * g;
    }

    /// Adam's direction, with bias correction and decoupled weight decay.
    #[inline(always)]
    pub fn direction(&self, m: f32, v: f32, decay: f32, p: f32) -> f32 {
        m * self.unbias1 / ((v * self.unbias2).sqrt() + self.eps) + decay * p
    }
}
