//! Checks of arguments, with messages that name the value and the fix.

use crate::device;
use candle_core::{Device, Result, Tensor, bail};
use std::fmt::Display;

/// Refuses a number unless it is finite as an f32, which is how kernels see it, and `valid`.
/// `expected` completes "it must be".
pub fn number(name: &str, value: f64, expected: &str, valid: bool) -> Result<()> {
    if valid && (value as f32).is_finite() {
        return Ok(());
    }
    bail!("{name} is {value:?}; it must be {expected}")
}

pub fn finite(name: &str, value: f64) -> Result<()> {
    number(name, value, "finite in f32", true)
}

pub fn non_negative(name: &str, value: f64) -> Result<()> {
    number(name, value, "at least 0, and finite in f32", value >= 0.0)
}

pub fn positive(name: &str, value: f64) -> Result<()> {
    number(name, value, "above 0 and finite in f32", value as f32 > 0.0)
}

/// Each device comes with the words that name what is on it.
pub fn same_device(op: &str, given: (impl Display, &Device), like: (impl Display, &Device)) -> Result<()> {
    if crate::kernels::device::same_queue(given.1, like.1) {
        return Ok(());
    }
    let stream = if given.1.location() == like.1.location() { "another stream of " } else { "" };
    let (here, there) = (device::name(given.1), device::name(like.1));
    bail!("{op}: {} is on {here} but {} is on {stream}{there}; put both on one device", given.0, like.0)
}

/// Two tensors that an op needs to agree, each with the words that name it.
pub struct Pair<'a, A, B> {
    pub op: &'a str,
    pub given: (A, &'a Tensor),
    pub like: (B, &'a Tensor),
}

impl<A: Display, B: Display> Pair<'_, A, B> {
    pub fn same_device(&self) -> Result<&Self> {
        let Self { op, given, like } = self;
        same_device(op, (&given.0, given.1.device()), (&like.0, like.1.device())).map(|()| self)
    }

    pub fn same_shape(&self) -> Result<&Self> {
        let (Self { op, given, like }, has, wanted) = (self, self.given.1.dims(), self.like.1.dims());
        if has == wanted {
            return Ok(self);
        }
        bail!("{op}: {} has shape {has:?} but {} has {wanted:?}; they must be equal", given.0, like.0)
    }

    pub fn same_dtype(&self) -> Result<&Self> {
        self.dtype("")
    }

    pub fn same_dtype_or_f32(&self) -> Result<&Self> {
        if self.given.1.dtype() == candle_core::DType::F32 {
            return Ok(self);
        }
        self.dtype(if self.like.1.dtype() == candle_core::DType::F32 { "" } else { " or f32" })
    }

    fn dtype(&self, alternative: &str) -> Result<&Self> {
        let (Self { op, given, like }, has, wanted) = (self, self.given.1.dtype(), self.like.1.dtype());
        if has == wanted {
            return Ok(self);
        }
        let (has, wanted) = (has.as_str(), wanted.as_str());
        bail!("{op}: {} is {has} but {} is {wanted}; convert it to {wanted}{alternative}", given.0, like.0)
    }
}
