//! One weight of a pretrained model's files: whether it fits the model's, and its values.

use super::stored::{Stored, exact_dtype};
use crate::device::check;
use crate::state::Layout;
use candle_core::{DType, Result, Tensor};
use safetensors::Dtype;

#[derive(Clone)]
pub struct Source {
    pub stored: Stored,
    /// Whether the model has the transpose of the file's matrix, or of each matrix of its stack.
    pub transposed: bool,
    /// A matrix that has fewer rows gets more.
    pub min_rows: usize,
}

impl Source {
    /// The name in the file.
    pub fn name(&self) -> &String {
        &self.stored.first().name
    }

    /// The number of rows that the model's matrix has more than the file's.
    fn added_rows(&self) -> usize {
        match self.stored.shape()[..] {
            [rows, _] if rows > 0 && !self.transposed => self.min_rows.saturating_sub(rows),
            _ => 0,
        }
    }

    pub fn is_8_bit_float(&self) -> bool {
        matches!(self.stored.dtype(), Dtype::F8_E4M3 | Dtype::F8_E5M2)
    }

    fn is_float(&self) -> bool {
        let dtype = self.stored.dtype();
        matches!(dtype, Dtype::F64 | Dtype::F32 | Dtype::F16 | Dtype::BF16) || self.is_8_bit_float()
    }

    /// The layout of a tensor that can take the file's bytes as they are, if there is one.
    pub fn raw_layout(&self) -> Option<Layout> {
        let Stored::Whole(tensor) = &self.stored else {
            return None;
        };
        if self.transposed || self.added_rows() > 0 || !tensor.file.is_contiguous(&tensor.name) {
            return None;
        }
        let dtype = exact_dtype(self.stored.dtype())?;
        let shape = self.stored.shape();
        Some(Layout { dtype, shape })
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

        let name = self.name();
        for twin in twins {
            if !are_equal(&self.read()?, &twin.read()?)? {
                let twin = twin.name();
                return Ok(Some(format!(
                    "{name:?} and {twin:?} differ there but are one weight here"
                )));
            }
        }
        let stored = self.stored.dtype();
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
        let dtype = self.stored.dtype();
        let shape = self.stored.shape();
        if dtype == weight.dtype.into() && shape == weight.shape && !self.transposed {
            return None;
        }
        Some(format!(
            "{:?} is {dtype} {shape:?} there but {weight} here",
            self.name()
        ))
    }

    fn conflict_with_floats(&self, wanted_shape: &[usize]) -> Option<String> {
        let name = self.name();
        if !self.is_float() {
            let dtype = self.stored.dtype();
            return Some(format!(
                "{name:?} is {dtype} there, which is not a float of 8 bits or more"
            ));
        }
        let mut shape = self.stored.shape();
        if self.transposed {
            let ([rows, columns] | [_, rows, columns]) = &mut shape[..] else {
                return Some(format!(
                    "{name:?} has shape {shape:?}, so it cannot be transposed"
                ));
            };
            std::mem::swap(rows, columns);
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
        let values = self.stored.read()?;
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
