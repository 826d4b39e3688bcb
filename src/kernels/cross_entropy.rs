//! Cross-entropy row by row, and the mean of the rows.

use super::device::empty;
use candle_core::{DType, Result, Tensor};

pub enum Grads<'a> {
    None,
    /// Overwrites the logits with the gradient of the rows' sum, times this.
    InPlace(f32),
    /// Writes the gradient of the mean, given that of the loss and the count of rows, both f32 scalars.
    Into {
        out: &'a Tensor,
        upstream: &'a Tensor,
        counted: &'a Tensor,
    },
}

pub struct Rows<'a> {
    /// `[rows, stride]`, of which the first `classes` columns count.
    pub logits: &'a Tensor,
    pub classes: usize,
    /// `[rows]`, checked.
    pub targets: &'a Tensor,
    pub smoothing: f32,
    /// f32 `[rows]`, written.
    pub losses: Option<&'a Tensor>,
    pub grads: Grads<'a>,
}

pub fn rows(call: &Rows) -> Result<()> {
    if call.logits.elem_count() == 0 {
        return Ok(());
    }
    on_device!(call.logits.device(), cross_entropy::rows(call))
}

pub fn mean(losses: &Tensor, counted: &Tensor) -> Result<Tensor> {
    let mean = empty((), DType::F32, losses.device())?;
    on_device!(losses.device(), cross_entropy::mean(losses, counted, &mean)).map(|()| mean)
}
