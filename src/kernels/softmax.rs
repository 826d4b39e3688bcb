//! Softmax over the last dimension, with what attention does around it.

use super::random::Dropout;
use candle_core::{Result, Tensor};

/// What is done to attention scores of shape `[batch, heads, queries, keys]`.
#[derive(Clone)]
pub struct Scoring {
    pub shape: [usize; 4],
    pub scale: f32,
    /// Query `i` then sees the keys up to `i + keys − queries`.
    pub causal: bool,
    /// Contiguous u8 `[batch, keys]`: 0 hides a key.
    pub key_mask: Option<Tensor>,
    /// f32 of `shape`, with any strides, added after scaling.
    pub bias: Option<Tensor>,
    pub dropout: Option<Dropout>,
}

impl Scoring {
    /// For an ordinary softmax.
    pub fn plain(rows: usize, width: usize) -> Self {
        Self {
            shape: [1, 1, rows, width],
            scale: 1.0,
            causal: false,
            key_mask: None,
            bias: None,
            dropout: None,
        }
    }
}

/// A part of the scores. A row with nothing to see gives zeros.
pub struct Softmax<'a> {
    pub scoring: &'a Scoring,
    /// `[matrices, queries, keys]`: from this batch·head and this query on, and from the first key.
    pub x: &'a Tensor,
    pub first: (usize, usize),
    /// Like `x`.
    pub dy: Option<&'a Tensor>,
    /// Written, and of one dtype: the probabilities after dropout, and with `dy` the gradient of `x`.
    pub y: Option<&'a Tensor>,
    pub dx: Option<&'a Tensor>,
}

pub fn softmax(call: &Softmax) -> Result<()> {
    if call.x.elem_count() == 0 {
        return Ok(());
    }
    on_device!(call.x.device(), softmax::softmax(call))
}
