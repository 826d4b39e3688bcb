//! A generator's tensors of random numbers.

use super::{Generator, live};
use crate::kernels;
use crate::kernels::elementwise::noise::{self, Floats, Integers};
use crate::kernels::elementwise::random::Key;
use candle_core::{DType, Device, Result, Shape, Tensor, bail};
use std::ops::Range;

/// Each of these methods makes one draw, on the device that it is given. So on a GPU it may be
/// called in a captured step, and every replay draws anew.
impl Generator {
    /// Uniform f32 values above 0 and below 1.
    pub fn uniform(&self, shape: impl Into<Shape>, device: &Device) -> Result<Tensor> {
        self.uniform_as(shape, DType::F32, device)
    }

    /// [`uniform`](Self::uniform) in any float dtype. No value is rounded to 0 or to 1.
    pub fn uniform_as(
        &self,
        shape: impl Into<Shape>,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        self.floats(Floats::Uniform, shape.into(), dtype, device)
    }

    /// Standard normal f32 values.
    pub fn normal(&self, shape: impl Into<Shape>, device: &Device) -> Result<Tensor> {
        self.normal_as(shape, DType::F32, device)
    }

    /// The values of [`normal`](Self::normal), converted to any float dtype.
    pub fn normal_as(
        &self,
        shape: impl Into<Shape>,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        self.floats(Floats::Normal, shape.into(), dtype, device)
    }

    /// Standard normal values with the shape, the dtype and the device of `like`.
    pub fn normal_like(&self, like: &Tensor) -> Result<Tensor> {
        self.normal_as(like.shape(), like.dtype(), like.device())
    }

    /// Integers within `range`, all equally likely, in any integer dtype that holds them.
    pub fn integers(
        &self,
        range: Range<i64>,
        shape: impl Into<Shape>,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        if range.is_empty() {
            bail!("integers: the range {range:?} is empty; its end must be above its start");
        }
        check_holds("integers", dtype, &range)?;
        let key = self.key_for(device)?;
        noise::integers(&key, Integers::Within(range), shape.into(), dtype, device)
    }

    /// The u32 numbers below `len`, in a random order.
    pub fn permutation(&self, len: usize, device: &Device) -> Result<Tensor> {
        let end = i64::try_from(len).unwrap_or(i64::MAX);
        check_holds("permutation", DType::U32, &(0..end))?;
        let key = self.key_for(device)?;
        noise::integers(&key, Integers::Permutation, len.into(), DType::U32, device)
    }

    fn floats(&self, kind: Floats, shape: Shape, dtype: DType, device: &Device) -> Result<Tensor> {
        if dtype == DType::F64 {
            return self
                .floats(kind, shape, DType::F32, device)?
                .to_dtype(dtype);
        }
        if kernels::check_dtype(dtype, "").is_err() {
            bail!(
                "random floats cannot be {}; ask for f32, f16, bf16 or f64, or call `integers`",
                dtype.as_str()
            );
        }
        noise::floats(&self.key_for(device)?, kind, shape, dtype, device)
    }

    /// Makes one draw, whose numbers `device` works out.
    fn key_for(&self, device: &Device) -> Result<Key> {
        kernels::check_device(device)?;
        if device.is_cpu() {
            live::refuse_host_draw();
        }
        Ok(self.key())
    }
}

/// Refuses a dtype that lacks some integer of the range.
fn check_holds(call: &str, dtype: DType, range: &Range<i64>) -> Result<()> {
    let (lowest, highest) = match dtype {
        DType::U8 => (0, u8::MAX.into()),
        DType::U32 => (0, u32::MAX.into()),
        DType::I16 => (i16::MIN.into(), i16::MAX.into()),
        DType::I32 => (i32::MIN.into(), i32::MAX.into()),
        DType::I64 => (i64::MIN, i64::MAX),
        _ => bail!(
            "{call}: the dtype is {}; ask for an integer type",
            dtype.as_str()
        ),
    };
    if range.start < lowest || range.end - 1 > highest {
        bail!(
            "{call}: {} holds {lowest}..={highest}, and not all of {range:?}; ask for less, or for a wider type",
            dtype.as_str()
        );
    }
    Ok(())
}
