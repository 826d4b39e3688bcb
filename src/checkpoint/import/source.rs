//! One tensor of a pretrained model's file: whether it fits a weight, and its values.

use super::weight_file::WeightFile;
use crate::device::check;
use crate::state::Layout;
use candle_core::{DType, Device, Error, Result, Tensor};
use half::f16;
use safetensors::Dtype;
use safetensors::tensor::TensorInfo;
use std::sync::Arc;

#[derive(Clone)]
pub struct Source {
    pub file: Arc<WeightFile>,
    /// The tensor's name in the file.
    pub name: String,
    /// Whether the model has the transpose of the file's matrix.
    pub transposed: bool,
    /// A matrix that has fewer rows gets more.
    pub min_rows: usize,
}

impl Source {
    fn info(&self) -> &TensorInfo {
        &self.file.tensors()[&self.name]
    }

    /// The number of rows that the model's matrix has more than the file's.
    fn added_rows(&self) -> usize {
        match self.info().shape[..] {
            [rows, _] if rows > 0 && !self.transposed => self.min_rows.saturating_sub(rows),
            _ => 0,
        }
    }

    pub fn is_8_bit_float(&self) -> bool {
        matches!(self.info().dtype, Dtype::F8_E4M3 | Dtype::F8_E5M2)
    }

    /// The layout of a tensor that can take the file's bytes as they are, if there is one.
    pub fn raw_layout(&self) -> Option<Layout> {
        if self.transposed || self.added_rows() > 0 || !self.file.is_contiguous(&self.name) {
            return None;
        }
        let dtype = self.stored_dtype()?;
        let shape = self.info().shape.clone();
        Some(Layout { dtype, shape })
    }

    /// `None` if candle has no such dtype.
    fn stored_dtype(&self) -> Option<DType> {
        let stored = self.info().dtype;
        let dtype = DType::try_from(stored).ok()?;
        // candle maps several of safetensors' dtypes to one of its own.
        (stored == dtype.into()).then_some(dtype)
    }

    /// The dtype in which a float's bytes are read. `None` if it is no float of 8 bits or more.
    fn float_dtype(&self) -> Option<DType> {
        match self.info().dtype {
            Dtype::F64 => Some(DType::F64),
            Dtype::F32 => Some(DType::F32),
            Dtype::F16 => Some(DType::F16),
            Dtype::BF16 => Some(DType::BF16),
            Dtype::F8_E4M3 => Some(DType::F8E4M3),
            // candle lacks E5M2.
            Dtype::F8_E5M2 => Some(DType::U8),
            _ => None,
        }
    }

    /// Why the tensor cannot be loaded into `weight`, or `None` if it can. `twins` are the file's
    /// other tensors that map to the same weight.
    pub fn conflict(&self, twins: &[Self], weight: &Layout) -> Result<Option<String>> {
        if weight.dtype.is_int() {
            return Ok(self.conflict_with_integers(weight));
        }
        for source in std::iter::once(self).chain(twins) {
            if let Some(conflict) = source.conflict_with_floats(&weight.shape) {
                return Ok(Some(conflict));
            }
        }

        let name = &self.name;
        for twin in twins {
            if !are_equal(&self.read()?, &twin.read()?)? {
                let twin = &twin.name;
                return Ok(Some(format!(
                    "{name:?} and {twin:?} differ there but are one weight here"
                )));
            }
        }
        let stored = self.info().dtype;
        let may_overflow =
            stored == Dtype::F64 || (weight.dtype == DType::F16 && stored != Dtype::F16);
        if may_overflow && check::too_large(&self.read()?, weight.dtype)?.is_some() {
            let dtype = weight.dtype.as_str();
            return Ok(Some(format!("{name:?} has values too large for {dtype}")));
        }
        Ok(None)
    }

    /// Integers are never converted or transposed.
    fn conflict_with_integers(&self, weight: &Layout) -> Option<String> {
        let info = self.info();
        if info.dtype == weight.dtype.into() && info.shape == weight.shape && !self.transposed {
            return None;
        }
        Some(format!(
            "{:?} is {} {:?} there but {weight} here",
            self.name, info.dtype, info.shape
        ))
    }

    fn conflict_with_floats(&self, wanted_shape: &[usize]) -> Option<String> {
        let name = &self.name;
        if self.float_dtype().is_none() {
            let dtype = self.info().dtype;
            return Some(format!(
                "{name:?} is {dtype} there, which is not a float of 8 bits or more"
            ));
        }
        let mut shape = self.info().shape.clone();
        if self.transposed {
            if shape.len() != 2 {
                return Some(format!(
                    "{name:?} has shape {shape:?}, so it cannot be transposed"
                ));
            }
            shape.reverse();
        }
        if self.added_rows() > 0 {
            shape[0] = self.min_rows;
        }
        if shape != wanted_shape {
            return Some(format!(
                "{name:?} has shape {shape:?} there but {wanted_shape:?} here"
            ));
        }
        None
    }

    /// The values on the host, in the model's shape. An 8-bit float is widened.
    fn read(&self) -> Result<Tensor> {
        let Some(dtype) = self.float_dtype().or(self.stored_dtype()) else {
            return Err(Error::msg(format!("{:?} cannot be read", self.name)));
        };
        let raw = self.file.read(&self.name, dtype)?;
        let values = match self.info().dtype {
            Dtype::F8_E4M3 => raw.to_dtype(DType::F32)?,
            Dtype::F8_E5M2 => e5m2_to_f16(&raw)?,
            _ => raw,
        };
        if self.transposed {
            return values.t()?.contiguous();
        }
        if self.added_rows() > 0 {
            let mean = values.to_dtype(DType::F32)?.mean_keepdim(0)?;
            let new_rows = mean
                .to_dtype(values.dtype())?
                .repeat((self.added_rows(), 1))?;
            return Tensor::cat(&[values, new_rows], 0);
        }
        Ok(values)
    }

    /// The values on the host as a parameter takes them, which is with f64 rounded to f32.
    pub fn read_for_parameter(&self) -> Result<Tensor> {
        let values = self.read()?;
        if values.dtype() == DType::F64 {
            return values.to_dtype(DType::F32);
        }
        Ok(values)
    }
}

/// An E5M2 float is the upper byte of an f16.
fn e5m2_to_f16(bytes: &Tensor) -> Result<Tensor> {
    let elements: Vec<u8> = bytes.flatten_all()?.to_vec1()?;
    let widen = |byte: u8| f16::from_bits(u16::from(byte) << 8);
    let halves = elements.into_iter().map(widen).collect();
    Tensor::from_vec(halves, bytes.shape(), &Device::Cpu)
}

/// Whether two tensors of one shape on the host have the same values, bit for bit in f64. It
/// converts a chunk at a time, since a tied embedding table may be large.
fn are_equal(a: &Tensor, b: &Tensor) -> Result<bool> {
    const CHUNK: usize = 1 << 20;
    for start in (0..a.elem_count()).step_by(CHUNK) {
        let len = CHUNK.min(a.elem_count() - start);
        let bits_of = |tensor: &Tensor| -> Result<Vec<u64>> {
            let chunk = tensor.flatten_all()?.narrow(0, start, len)?;
            let values: Vec<f64> = chunk.to_dtype(DType::F64)?.to_vec1()?;
            Ok(values.into_iter().map(f64::to_bits).collect())
        };
        if bits_of(a)? != bits_of(b)? {
            return Ok(false);
        }
    }
    Ok(true)
}
