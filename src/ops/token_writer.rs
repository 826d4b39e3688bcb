//! Writes new tokens into caches of keys and values.

use crate::autograd::is_training;
use crate::device::check::Pair;
use crate::kernels::index::indices::{Range, with_checked};
use crate::kernels::index::write_tokens::{Write, write_tokens};
use crate::kernels::{check_supported, dense};
use candle_core::{Result, Tensor, bail};

const OP: &str = "TokenWriter";

/// Writes one token into each row of a cache of keys and values, in place and at a position for each
/// row. Make it once in a step of generation, and use it in every layer.
///
/// ```
/// # use candle_apex::ops::TokenWriter;
/// # use candle_core::{DType, Device, Tensor};
/// # let keys = Tensor::zeros((2, 3, 1), DType::F32, &Device::Cpu)?;
/// # let values = keys.zeros_like()?;
/// # let ones = Tensor::ones((2, 1, 1), DType::F32, &Device::Cpu)?;
/// let writer = TokenWriter::new(&Tensor::new(&[2u32, 0], &Device::Cpu)?, 3)?;
/// writer.write([&keys, &values], [&ones, &ones])?;
/// assert_eq!(keys.squeeze(2)?.to_vec2::<f32>()?, [[0., 0., 1.], [1., 0., 0.]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct TokenWriter {
    positions: Tensor,
    limit: usize,
}

impl TokenWriter {
    /// The `positions` are integers below `limit`, one for each row.
    pub fn new(positions: &Tensor, limit: usize) -> Result<Self> {
        let range = Range {
            what: "TokenWriter: the position",
            limit,
            ignored: None,
            is_comparison: false,
        };
        let positions = with_checked(positions, range, |checked| Ok(checked.indices))?;
        Ok(Self { positions, limit })
    }

    /// Each cache is contiguous `[rows, capacity, width]`, with a capacity of at least the limit. Its
    /// new tokens are `[rows, 1, width]`. The write gives them no gradient.
    pub fn write(&self, caches: [&Tensor; 2], tokens: [&Tensor; 2]) -> Result<()> {
        let writes = [
            self.checked(caches[0], tokens[0])?,
            self.checked(caches[1], tokens[1])?,
        ];
        write_tokens(&writes, &self.positions)
    }

    fn checked<'a>(&self, cache: &'a Tensor, tokens: &Tensor) -> Result<Write<'a>> {
        check_supported(cache, "TokenWriter: a cache")?;
        let like = ("its cache", cache);
        Pair {
            op: OP,
            given: ("a new token", tokens),
            like,
        }
        .same_dtype()?
        .same_device()?;
        Pair {
            op: OP,
            given: ("a position", &self.positions),
            like,
        }
        .same_device()?;
        let rows = self.positions.elem_count();
        let fits = match *cache.dims() {
            [own_rows, capacity, width] => {
                own_rows == rows && capacity >= self.limit && tokens.dims() == [rows, 1, width]
            }
            _ => false,
        };
        if !fits || !cache.is_contiguous() {
            bail!(
                "{OP}: a cache has shape {:?} and its new tokens {:?}; they must be contiguous \
                 [{rows}, {} or more, width], and [{rows}, 1, width]",
                cache.dims(),
                tokens.dims(),
                self.limit
            );
        }
        if is_training(cache) || is_training(tokens) {
            bail!("{OP}: a cache or its new tokens want a gradient; write within `no_grad`");
        }
        Ok(Write {
            cache,
            tokens: dense(tokens)?,
        })
    }
}
