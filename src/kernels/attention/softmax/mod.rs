//! Softmax over the last dimension, and its backward, with attention's scale, soft cap, masks and
//! dropout.

pub mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;

use super::flash::Scoring;
use super::spans::Spans;
use candle_core::{Result, Tensor};

/// One call, forward or backward. A row in which every score is hidden gives zeros.
pub struct Softmax<'a> {
    /// The input, as `[matrices, rows, width]`.
    pub x: &'a Tensor,
    /// In backward, the gradient of `y`, in the shape and dtype of `x`.
    pub dy: Option<&'a Tensor>,
    /// Where to write the probabilities after dropout.
    pub y: Option<&'a Tensor>,
    /// Where to write the gradient of `x`, in the dtype of `y`. It needs `dy`.
    pub dx: Option<&'a Tensor>,
    /// `None` for an ordinary softmax.
    pub scores: Option<Scores<'a>>,
}

/// Where `x` lies among all of attention's scores, and what applies to it.
#[derive(Clone, Copy)]
pub struct Scores<'a> {
    pub scoring: &'a Scoring,
    pub spans: &'a Spans<'a>,
    /// The mask as f32 to add, with the shape of all scores and any strides.
    pub bias: Option<&'a Tensor>,
    /// Where to write this block of the bias's gradient, as f32 in the shape of `x`. It needs `dx`.
    pub dbias: Option<&'a Tensor>,
    /// The number of heads that share a matrix of `x`. Its rows have those of one query together.
    pub group: usize,
    /// The block's first matrix, counting the heads of all batches.
    pub first_matrix: usize,
    pub first_query: usize,
    pub first_key: usize,
}

pub fn softmax(call: &Softmax) -> Result<()> {
    if call.x.elem_count() == 0 {
        return Ok(());
    }
    on_device!(call.x.device(), softmax(call))
}
