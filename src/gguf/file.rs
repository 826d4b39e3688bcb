//! The container format GGUF, in its version 3.
//!
//! candle's writer needs all tensors in memory at once. This one takes them one at a time.

use candle_core::quantized::GgmlDType;
use candle_core::{Result, bail};
use std::io::Write;

const VERSION: u32 = 3;
/// The data of each tensor starts at a multiple of this many bytes.
const ALIGNMENT: usize = 32;

/// The codes of the metadata's types.
const U32: u32 = 4;
const I32: u32 = 5;
const F32: u32 = 6;
const BOOL: u32 = 7;
const STRING: u32 = 8;
const ARRAY: u32 = 9;

/// A value that the metadata can hold.
pub trait Value {
    fn type_code(&self) -> u32;
    fn write(&self, out: &mut Vec<u8>);
}

macro_rules! numbers {
    ($($type:ty: $code:expr),*) => {$(
        impl Value for $type {
            fn type_code(&self) -> u32 {
                $code
            }

            fn write(&self, out: &mut Vec<u8>) {
                out.extend(self.to_le_bytes());
            }
        }
    )*};
}

numbers!(u32: U32, i32: I32, f32: F32);

impl Value for bool {
    fn type_code(&self) -> u32 {
        BOOL
    }

    fn write(&self, out: &mut Vec<u8>) {
        out.push(u8::from(*self));
    }
}

impl Value for &str {
    fn type_code(&self) -> u32 {
        STRING
    }

    fn write(&self, out: &mut Vec<u8>) {
        write_len(self.len(), out);
        out.extend(self.as_bytes());
    }
}

impl<T: Value + Default> Value for Vec<T> {
    fn type_code(&self) -> u32 {
        ARRAY
    }

    fn write(&self, out: &mut Vec<u8>) {
        T::default().type_code().write(out);
        write_len(self.len(), out);
        for item in self {
            item.write(out);
        }
    }
}

fn write_len(len: usize, out: &mut Vec<u8>) {
    out.extend((len as u64).to_le_bytes());
}

/// Keys and values, as the file has them.
#[derive(Clone, Default)]
pub struct Metadata {
    count: usize,
    bytes: Vec<u8>,
}

impl Metadata {
    pub fn add(&mut self, key: &str, value: impl Value) {
        self.count += 1;
        key.write(&mut self.bytes);
        value.type_code().write(&mut self.bytes);
        value.write(&mut self.bytes);
    }
}

pub struct TensorInfo {
    pub name: String,
    /// The last dimension is the contiguous one.
    pub shape: Vec<usize>,
    pub dtype: GgmlDType,
}

impl TensorInfo {
    fn size_in_bytes(&self) -> usize {
        self.shape.iter().product::<usize>() / self.dtype.block_size() * self.dtype.type_size()
    }

    fn type_code(&self) -> Result<u32> {
        Ok(match self.dtype {
            GgmlDType::F32 => 0,
            GgmlDType::F16 => 1,
            GgmlDType::Q5_0 => 6,
            GgmlDType::Q8_0 => 8,
            GgmlDType::Q4K => 12,
            GgmlDType::Q6K => 14,
            GgmlDType::BF16 => 30,
            other => bail!("{other:?} is no type of this writer"),
        })
    }
}

/// Writes a whole file. `data_of` gives the bytes of the tensor with an index.
pub fn write(
    mut out: impl Write,
    metadata: &Metadata,
    tensors: &[TensorInfo],
    data_of: impl Fn(usize) -> Result<Vec<u8>>,
) -> Result<()> {
    let mut header = b"GGUF".to_vec();
    VERSION.write(&mut header);
    write_len(tensors.len(), &mut header);
    write_len(metadata.count, &mut header);
    header.extend(&metadata.bytes);
    let mut offset = 0;
    for tensor in tensors {
        tensor.name.as_str().write(&mut header);
        (tensor.shape.len() as u32).write(&mut header);
        for &size in tensor.shape.iter().rev() {
            write_len(size, &mut header);
        }
        tensor.type_code()?.write(&mut header);
        write_len(offset, &mut header);
        offset += tensor.size_in_bytes().next_multiple_of(ALIGNMENT);
    }

    let mut write_aligned = |mut bytes: Vec<u8>| {
        bytes.resize(bytes.len().next_multiple_of(ALIGNMENT), 0);
        out.write_all(&bytes)
    };
    write_aligned(header)?;
    for index in 0..tensors.len() {
        write_aligned(data_of(index)?)?;
    }
    Ok(())
}
