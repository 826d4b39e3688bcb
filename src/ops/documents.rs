//! Where the documents of packed rows begin.

use candle_core::{DType, Result, Tensor, bail};

/// For document ids `[batch, time]`, a u8 tensor of that shape with a 1 wherever the id differs from
/// the one before it. A row's first token has a 0.
pub fn boundaries(op: &str, ids: &Tensor, batch: usize, time: usize) -> Result<Tensor> {
    if !ids.dtype().is_int() || ids.dims() != [batch, time] {
        bail!(
            "{op}: the documents are {} of shape {:?}; they must be integers [{batch}, {time}]",
            ids.dtype().as_str(),
            ids.dims()
        );
    }
    if time == 0 {
        return Tensor::zeros((batch, time), DType::U8, ids.device());
    }
    let ids = ids.to_dtype(DType::I64)?;
    let previous = Tensor::cat(&[ids.narrow(1, 0, 1)?, ids.narrow(1, 0, time - 1)?], 1)?;
    ids.ne(&previous)
}
