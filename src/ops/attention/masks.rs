//! Masks in the forms that the kernels take, and the gradient of an additive one.

use crate::kernels::elementwise::axpby::cast;
use crate::kernels::layout::channels::{Columns, copy_columns};
use crate::kernels::{self, dense};
use candle_core::{DType, Result, Tensor, bail};
use std::ops::Range;

/// Dense bytes that are 0 where these integers are.
pub fn bytes_of(integers: &Tensor) -> Result<Tensor> {
    match integers.dtype() {
        DType::U8 => dense(integers),
        _ => integers.ne(&integers.zeros_like()?),
    }
}

pub fn check(mask: &Tensor, shape: [usize; 4]) -> Result<()> {
    if mask.broadcast_as(&shape).is_err() {
        bail!(
            "attention: the mask has shape {:?}; it must broadcast to {shape:?}",
            mask.dims()
        );
    }
    if mask.dtype().is_int() {
        Ok(())
    } else {
        kernels::check_dtype(mask.dtype(), "attention: the mask")
    }
}

/// The mask's shape, with leading ones to give it four axes.
pub fn sides_of(mask: &Tensor) -> [usize; 4] {
    let mut sides = [1; 4];
    sides[4 - mask.rank()..].copy_from_slice(mask.dims());
    sides
}

/// The mask in the form that `Scoring` holds, for inputs of `dtype`. An axis along which a view
/// only repeats itself is reduced to 1.
pub fn compact(mask: &Tensor, dtype: DType) -> Result<Tensor> {
    let mut mask = mask.detach().broadcast_as(&sides_of(mask))?;
    for axis in 0..4 {
        if mask.stride()[axis] == 0 {
            mask = mask.narrow(axis, 0, 1)?;
        }
    }
    match mask.dtype() {
        mask_dtype if mask_dtype.is_int() => bytes_of(&mask),
        mask_dtype if mask_dtype == dtype || mask_dtype == DType::F32 => dense(&mask),
        _ => cast(&mask, DType::F32),
    }
}

/// What a [`compact`] mask adds to the scores, in f32.
pub fn bias_of(mask: &Tensor, shape: [usize; 4]) -> Result<Tensor> {
    let bias = match mask.dtype() {
        DType::F32 => mask.clone(),
        // The logarithm of 1 is 0, and that of 0 is minus infinity.
        DType::U8 => mask.ne(&mask.zeros_like()?)?.to_dtype(DType::F32)?.log()?,
        _ => cast(mask, DType::F32)?,
    };
    bias.broadcast_as(&shape)
}

/// Sums the scores' gradients over the axes along which a mask is broadcast.
pub struct MaskGrad {
    sides: [usize; 4],
    /// The sums, as f32 `[batches·heads, queries·keys]` in the mask's own sides.
    sums: Tensor,
}

impl MaskGrad {
    pub fn new(mask: &Tensor) -> Result<Self> {
        let sides = sides_of(mask);
        let [batches, heads, queries, keys] = sides;
        let sums = Tensor::zeros((batches * heads, queries * keys), DType::F32, mask.device())?;
        Ok(Self { sides, sums })
    }

    /// Adds the gradient of a block of the scores. The block has either all heads of its batches,
    /// or only one batch.
    pub fn add(&self, mut block: [Range<usize>; 4], grad: &Tensor) -> Result<()> {
        let mut grad = grad.reshape(&block.each_ref().map(Range::len))?;
        for axis in (0..4).filter(|&axis| self.sides[axis] == 1) {
            if block[axis].len() > 1 {
                grad = grad.sum_keepdim(axis)?;
            }
            block[axis] = 0..1;
        }
        let [batches, heads, queries, keys] = block;
        let [_, all_heads, _, all_keys] = self.sides;
        let first_row = batches.start * all_heads + heads.start;
        let rows = self
            .sums
            .narrow(0, first_row, batches.len() * heads.len())?;
        // Padded to all keys, the block is one range of columns of those rows.
        let start = queries.start * all_keys;
        let width = queries.len() * all_keys;
        let grad = grad
            .pad_with_zeros(3, keys.start, all_keys - keys.end)?
            .reshape(((), width))?;
        let total = (rows.narrow(1, start, width)? + grad)?;
        let source = Columns {
            of: &total,
            start: 0,
        };
        let target = Columns { of: &rows, start };
        copy_columns(source, target, width)
    }

    /// Returns the gradient, in the mask's shape and dtype.
    pub fn finish(self, mask: &Tensor) -> Result<Tensor> {
        cast(&self.sums, mask.dtype())?.reshape(mask.shape())
    }
}
