//! Sums the rows of each token's picks, in f32 and in the order of the picks.

pub mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;

use super::dispatch::Dispatch;
use crate::kernels::runtime::device::empty;
use candle_core::{Result, Tensor};

/// Takes a dense matrix with the rows of `dispatch`, and gives one with a row for each token.
pub fn sum_picks(values: &Tensor, dispatch: &Dispatch) -> Result<Tensor> {
    let shape = (dispatch.rows.dim(0)?, values.dim(1)?);
    let sums = empty(shape, values.dtype(), values.device())?;
    if sums.elem_count() != 0 {
        on_device!(values.device(), sum_picks(values, &dispatch.rows, &sums))?;
    }
    Ok(sums)
}
