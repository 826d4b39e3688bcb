//! Checks of arguments, with messages that name the value and the fix.

use crate::device;
use candle_core::{Result, Tensor, bail};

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

/// Two tensors that an op needs to agree, each with the words that name it.
pub struct Pair<'a, A, B> {
    pub op: &'a str,
    pub given: (A, &'a Tensor),
    pub like: (B, &'a Tensor),
}

impl<A: std::fmt::Display, B: std::fmt::Display> Pair<'_, A, B> {
    pub fn same_device(&self) -> Result<&Self> {
        let (Self { op, given, like }, here, there) = (self, self.given.1.device(), self.like.1.device());
        if crate::kernels::device::same_queue(here, there) {
            return Ok(self);
        }
        let stream = if here.location() == there.location() { "another stream of " } else { "" };
        let (here, there) = (device::name(here), device::name(there));
        bail!("{op}: {} is on {here} but {} is on {stream}{there}; put both on one device", given.0, like.0)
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
