//! Chooses each tensor's type, and rounds its values to it.

use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{Error, Result, Tensor};
use rayon::prelude::*;

/// How a GGUF file holds a model's matrices. Norms and biases are always in f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GgufType {
    /// 32 bits a weight.
    F32,
    /// 16 bits a weight, as most models are published.
    Bf16,
    /// 16 bits a weight, with more precision and less range.
    F16,
    /// 8.5 bits a weight.
    Q8_0,
    /// About 5 bits a weight: 4.5 for most matrices, and 6.6 for those that matter most.
    Q4KM,
}

const NAMES: [(&str, GgufType); 5] = [
    ("f32", GgufType::F32),
    ("bf16", GgufType::Bf16),
    ("f16", GgufType::F16),
    ("q8_0", GgufType::Q8_0),
    ("q4_k_m", GgufType::Q4KM),
];

/// It reads llama.cpp's names, such as `q4_k_m`, in either case.
impl std::str::FromStr for GgufType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match NAMES
            .iter()
            .find(|(name, _)| name.eq_ignore_ascii_case(text))
        {
            Some(&(_, kind)) => Ok(kind),
            None => Err(Error::Msg(format!(
                "{text:?} is no GGUF type; use one of {}",
                NAMES.map(|(name, _)| name).join(", ")
            ))),
        }
    }
}

/// How much a tensor's rounding matters.
#[derive(Clone, Copy, PartialEq)]
pub enum Sensitivity {
    Usual,
    High,
    /// llama.cpp needs the tensor in f32.
    Exact,
}

impl GgufType {
    /// llama.cpp's number for the mixture.
    pub(super) fn file_type(self) -> u32 {
        match self {
            Self::F32 => 0,
            Self::F16 => 1,
            Self::Q8_0 => 7,
            Self::Q4KM => 15,
            Self::Bf16 => 32,
        }
    }

    /// The best suited type whose blocks divide a row of the tensor.
    pub(super) fn dtype_for(self, shape: &[usize], sensitivity: Sensitivity) -> GgmlDType {
        use GgmlDType::{BF16, F16, F32, Q4K, Q5_0, Q6K, Q8_0};
        let &[_, columns] = shape else {
            return F32;
        };
        let choices: &[GgmlDType] = match (self, sensitivity) {
            (Self::F32, _) | (_, Sensitivity::Exact) => &[F32],
            (Self::Bf16, _) => &[BF16],
            (Self::F16, _) => &[F16],
            (Self::Q8_0, _) => &[Q8_0],
            (Self::Q4KM, Sensitivity::High) => &[Q6K, Q8_0],
            (Self::Q4KM, Sensitivity::Usual) => &[Q4K, Q5_0],
        };
        let mut fitting = choices
            .iter()
            .filter(|dtype| columns.is_multiple_of(dtype.block_size()));
        fitting.next().copied().unwrap_or(F16)
    }
}

/// The bytes of an f32 tensor on the host in `dtype`. A large one is rounded on all cores.
pub fn encode(tensor: &Tensor, dtype: GgmlDType) -> Result<Vec<u8>> {
    const CHUNK_ROWS: usize = 256;
    let matrix = tensor.reshape(((), tensor.dim(tensor.rank() - 1)?))?;
    let rows = matrix.dim(0)?;
    let encode_from = |start: usize| -> Result<Vec<u8>> {
        // candle's quantizers read a tensor's whole storage, so each chunk is a copy.
        let chunk = matrix
            .narrow(0, start, CHUNK_ROWS.min(rows - start))?
            .force_contiguous()?;
        Ok(QTensor::quantize(&chunk, dtype)?.data()?.into_owned())
    };
    let starts = (0..rows).into_par_iter().step_by(CHUNK_ROWS);
    Ok(starts
        .map(encode_from)
        .collect::<Result<Vec<_>>>()?
        .concat())
}
