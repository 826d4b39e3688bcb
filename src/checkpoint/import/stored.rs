//! Where a pretrained model's files keep the values of one weight.

use super::mxfp4;
use super::weight_file::WeightFile;
use candle_core::{DType, Device, Error, Result, Tensor};
use half::f16;
use safetensors::Dtype;
use safetensors::tensor::TensorInfo;
use std::sync::Arc;

/// One tensor of a file.
#[derive(Clone)]
pub struct FileTensor {
    pub file: Arc<WeightFile>,
    /// The tensor's name in the file.
    pub name: String,
}

#[derive(Clone)]
pub enum Stored {
    Whole(FileTensor),
    /// Matrices of one shape and dtype, whose rows in turn make up a stack of `experts`.
    Pieces {
        pieces: Vec<FileTensor>,
        experts: usize,
    },
    /// A stack of experts in MXFP4.
    Mxfp4 {
        blocks: FileTensor,
        scales: FileTensor,
    },
}

impl Stored {
    /// The tensor by which errors name the weight.
    pub fn first(&self) -> &FileTensor {
        match self {
            Self::Whole(tensor) => tensor,
            Self::Pieces { pieces, .. } => &pieces[0],
            Self::Mxfp4 { blocks, .. } => blocks,
        }
    }

    pub fn dtype(&self) -> Dtype {
        match self {
            Self::Whole(_) | Self::Pieces { .. } => self.first().info().dtype,
            Self::Mxfp4 { .. } => Dtype::BF16,
        }
    }

    pub fn shape(&self) -> Vec<usize> {
        let shape = &self.first().info().shape;
        match self {
            Self::Whole(_) => shape.clone(),
            Self::Pieces { pieces, experts } => {
                vec![*experts, pieces.len() / experts * shape[0], shape[1]]
            }
            Self::Mxfp4 { .. } => vec![shape[0], shape[1], shape[2] * mxfp4::BLOCK],
        }
    }

    /// The values on the host. An 8-bit float is widened.
    pub fn read(&self) -> Result<Tensor> {
        match self {
            Self::Whole(tensor) => tensor.read(),
            Self::Pieces { pieces, .. } => {
                let matrices: Result<Vec<_>> = pieces.iter().map(FileTensor::read).collect();
                Tensor::cat(&matrices?, 0)?.reshape(self.shape())
            }
            Self::Mxfp4 { blocks, scales } => {
                mxfp4::expand(&blocks.read()?, &scales.read()?)?.reshape(self.shape())
            }
        }
    }
}

impl FileTensor {
    pub fn info(&self) -> &TensorInfo {
        &self.file.tensors()[&self.name]
    }

    /// The values on the host, bit for bit. It is an error if candle lacks their dtype.
    pub fn read_exactly(&self) -> Result<Tensor> {
        match exact_dtype(self.info().dtype) {
            Some(dtype) => self.file.read(&self.name, dtype),
            None => Err(Error::msg(format!("{:?} cannot be read", self.name))),
        }
    }

    fn read(&self) -> Result<Tensor> {
        match self.info().dtype {
            Dtype::F8_E4M3 => self.read_exactly()?.to_dtype(DType::F32),
            // candle lacks E5M2.
            Dtype::F8_E5M2 => e5m2_to_f16(&self.file.read(&self.name, DType::U8)?),
            _ => self.read_exactly(),
        }
    }
}

/// `None` if candle has no such dtype.
pub fn exact_dtype(stored: Dtype) -> Option<DType> {
    let dtype = DType::try_from(stored).ok()?;
    // candle maps several of safetensors' dtypes to one of its own.
    (stored == dtype.into()).then_some(dtype)
}

/// An E5M2 float is the upper byte of an f16.
fn e5m2_to_f16(bytes: &Tensor) -> Result<Tensor> {
    let elements: Vec<u8> = bytes.flatten_all()?.to_vec1()?;
    let widen = |byte: u8| f16::from_bits(u16::from(byte) << 8);
    let halves = elements.into_iter().map(widen).collect();
    Tensor::from_vec(halves, bytes.shape(), &Device::Cpu)
}
