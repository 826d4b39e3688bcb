//! Cross-entropy row by row, and the mean of the rows.

pub mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;

use crate::kernels::runtime::device::empty;
use candle_core::{DType, Result, Tensor};

/// Which gradient a call computes, and where it goes.
pub enum Grads<'a> {
    None,
    /// Overwrites the logits with the gradient of the sum of the losses, times this factor.
    InPlace(f32),
    /// Writes the gradient of the mean loss to `out`. `upstream` is the mean's own gradient, and
    /// `counted` the number of rows that are not ignored. Both are f32 scalars. Without
    /// `counted`, `upstream` has the gradient of each row's loss.
    Into {
        out: &'a Tensor,
        upstream: &'a Tensor,
        counted: Option<&'a Tensor>,
    },
}

/// The arguments of a cross-entropy over some rows.
pub struct Rows<'a> {
    /// `[rows, stride]`, of which the first `classes` columns count.
    pub logits: &'a Tensor,
    pub classes: usize,
    /// The class of each row, as a checked index.
    pub targets: &'a Tensor,
    pub smoothing: f32,
    /// Where each row's loss is written, in f32.
    pub losses: Option<&'a Tensor>,
    pub grads: Grads<'a>,
}

/// Writes the losses and the gradients that the call asks for.
pub fn rows(call: &Rows) -> Result<()> {
    if call.logits.elem_count() == 0 {
        return Ok(());
    }
    on_device!(call.logits.device(), rows(call))
}

/// The number of values that summarize one row of a rank's share of the classes. They are the
/// largest logit, the sum of `exp(logit − largest)`, the target's logit or else 0, and the sum of
/// the logits.
pub const SUMMARY: usize = 4;

/// Rows whose classes are split over ranks. This rank has those from `first` on, out of
/// `all_classes`. Targets are indices among all classes.
pub struct Share<'a> {
    pub rows: &'a Rows<'a>,
    pub first: usize,
    pub all_classes: usize,
}

/// The summaries of this rank's share, as f32 `[rows, SUMMARY]`.
pub fn summarize(share: &Share) -> Result<Tensor> {
    let logits = share.rows.logits;
    let summaries = empty((logits.dim(0)?, SUMMARY), DType::F32, logits.device())?;
    on_device!(logits.device(), summarize(share, &summaries))?;
    Ok(summaries)
}

/// [`rows`] for a share. `summaries` has those of all ranks, one rank after another. The gradients
/// must be `InPlace` or `None`.
pub fn shared_rows(share: &Share, summaries: &Tensor) -> Result<()> {
    on_device!(summaries.device(), shared_rows(share, summaries))
}

/// The sum of the `losses` divided by the scalar `counted`.
pub fn mean(losses: &Tensor, counted: &Tensor) -> Result<Tensor> {
    let mean = empty((), DType::F32, losses.device())?;
    on_device!(losses.device(), mean(losses, counted, &mean))?;
    Ok(mean)
}
