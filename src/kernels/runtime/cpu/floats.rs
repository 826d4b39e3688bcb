//! Slices of any float dtype, read and written as f32.

use crate::kernels::runtime::storage::Output;
use candle_core::{CpuStorage, Result, Storage};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use std::ops::Range;

/// The elements that are converted at a time. It is small so that all of a kernel's tiles stay in
/// L1.
pub const TILE: usize = 512;

/// The ranges of at most [`TILE`] elements that cover `len`.
#[inline(always)]
pub fn tiles(len: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len)
        .step_by(TILE)
        .map(move |start| start..len.min(start + TILE))
}

/// The values of a tensor that a kernel reads.
#[derive(Clone, Copy)]
pub enum Floats<'a> {
    F32(&'a [f32]),
    F16(&'a [f16]),
    Bf16(&'a [bf16]),
}

/// The values of a tensor that a kernel writes.
pub enum FloatsMut<'a> {
    F32(&'a mut [f32]),
    F16(&'a mut [f16]),
    Bf16(&'a mut [bf16]),
}

fn not_floats<T>() -> Result<T> {
    candle_core::bail!("a CPU kernel was given storage that is not f32, f16 or bf16 on the CPU")
}

impl<'a> Floats<'a> {
    pub fn new(storage: &'a Storage, range: Range<usize>) -> Result<Self> {
        match storage {
            Storage::Cpu(CpuStorage::F32(data)) => Ok(Self::F32(&data[range])),
            Storage::Cpu(CpuStorage::F16(data)) => Ok(Self::F16(&data[range])),
            Storage::Cpu(CpuStorage::BF16(data)) => Ok(Self::Bf16(&data[range])),
            _ => not_floats(),
        }
    }

    #[inline(always)]
    pub fn slice(self, range: Range<usize>) -> Self {
        match self {
            Self::F32(data) => Self::F32(&data[range]),
            Self::F16(data) => Self::F16(&data[range]),
            Self::Bf16(data) => Self::Bf16(&data[range]),
        }
    }

    /// The values in `range`. They are lent in place if they are f32, and else widened into
    /// `buffer`.
    #[inline(always)]
    pub fn read<'b>(self, range: Range<usize>, buffer: &'b mut [f32]) -> &'b [f32]
    where
        'a: 'b,
    {
        let len = range.len();
        match self {
            Self::F32(data) => return &data[range],
            Self::F16(data) => data[range].convert_to_f32_slice(&mut buffer[..len]),
            Self::Bf16(data) => {
                for (wide, narrow) in buffer[..len].iter_mut().zip(&data[range]) {
                    *wide = f32::from_bits(u32::from(narrow.to_bits()) << 16);
                }
            }
        }
        &buffer[..len]
    }

    #[inline(always)]
    pub fn at(self, index: usize) -> f32 {
        match self {
            Self::F32(data) => data[index],
            Self::F16(data) => data[index].to_f32(),
            Self::Bf16(data) => f32::from_bits(u32::from(data[index].to_bits()) << 16),
        }
    }

    /// [`read`](Self::read) of as many values as `buffer` holds, `stride` apart from `start` on.
    #[inline(always)]
    pub fn read_strided<'b>(self, start: usize, stride: usize, buffer: &'b mut [f32]) -> &'b [f32]
    where
        'a: 'b,
    {
        if stride == 1 {
            return self.read(start..start + buffer.len(), buffer);
        }
        if stride == 0 {
            buffer.fill(self.at(start));
            return buffer;
        }
        for (index, value) in buffer.iter_mut().enumerate() {
            *value = self.at(start + index * stride);
        }
        buffer
    }

    /// Puts the values in `range` at the start of `buffer`, whatever their dtype.
    #[inline(always)]
    pub fn read_into(self, range: Range<usize>, buffer: &mut [f32]) {
        if let Self::F32(data) = self {
            buffer[..range.len()].copy_from_slice(&data[range]);
        } else {
            self.read(range, buffer);
        }
    }
}

impl<'a> FloatsMut<'a> {
    pub fn new(storage: &'a mut CpuStorage, range: Range<usize>) -> Result<Self> {
        match storage {
            CpuStorage::F32(data) => Ok(Self::F32(&mut data[range])),
            CpuStorage::F16(data) => Ok(Self::F16(&mut data[range])),
            CpuStorage::BF16(data) => Ok(Self::Bf16(&mut data[range])),
            _ => not_floats(),
        }
    }

    /// All the values of a result that a kernel is about to fill.
    pub fn of_output(output: &'a mut Output) -> Result<Self> {
        match &mut output.storage {
            Storage::Cpu(storage) => Self::new(storage, 0..output.shape.elem_count()),
            _ => not_floats(),
        }
    }

    /// The plain slice, for a tensor that is known to be f32.
    #[inline(always)]
    pub fn into_f32(self) -> Result<&'a mut [f32]> {
        match self {
            Self::F32(data) => Ok(data),
            _ => not_floats(),
        }
    }

    /// Cuts the slice into parts of `len` elements, the last of which may be shorter.
    pub fn split(self, len: usize) -> Vec<FloatsMut<'a>> {
        match self {
            Self::F32(data) => data.chunks_mut(len).map(Self::F32).collect(),
            Self::F16(data) => data.chunks_mut(len).map(Self::F16).collect(),
            Self::Bf16(data) => data.chunks_mut(len).map(Self::Bf16).collect(),
        }
    }

    #[inline(always)]
    pub fn as_floats(&self) -> Floats<'_> {
        match self {
            Self::F32(data) => Floats::F32(data),
            Self::F16(data) => Floats::F16(data),
            Self::Bf16(data) => Floats::Bf16(data),
        }
    }

    /// Stores `values` from `start` on, rounding to nearest.
    #[inline(always)]
    pub fn write(&mut self, start: usize, values: &[f32]) {
        let range = start..start + values.len();
        match self {
            Self::F32(data) => data[range].copy_from_slice(values),
            Self::F16(data) => data[range].convert_from_f32_slice(values),
            Self::Bf16(data) => {
                for (narrow, &wide) in data[range].iter_mut().zip(values) {
                    *narrow = round_to_bf16(wide);
                }
            }
        }
    }

    /// Has `fill` produce the values of `range`: in place if they are f32, else in `buffer`.
    #[inline(always)]
    pub fn fill(&mut self, range: Range<usize>, buffer: &mut [f32], fill: impl FnOnce(&mut [f32])) {
        let start = range.start;
        let len = range.len();
        let in_place = matches!(self, Self::F32(_));
        let values = match self {
            Self::F32(data) => &mut data[range],
            _ => &mut buffer[..len],
        };
        // There is only one call, so that the caller's loop is inlined only once.
        fill(values);
        if !in_place {
            self.write(start, &buffer[..len]);
        }
    }
}

/// `bf16::from_f32` without its branches, so that it vectorises.
#[inline(always)]
fn round_to_bf16(value: f32) -> bf16 {
    let bits = value.to_bits();
    // Adding the lowest kept bit sends a tie to the even neighbour.
    let lowest_kept_bit = (bits >> 16) & 1;
    let rounded = bits.wrapping_add(0x7fff + lowest_kept_bit);
    // A NaN gets a mantissa bit in its upper half, or it could be cut to infinity.
    let quiet_nan = bits | 0x0040_0000;
    let result = if value.is_nan() { quiet_nan } else { rounded };
    bf16::from_bits((result >> 16) as u16)
}
