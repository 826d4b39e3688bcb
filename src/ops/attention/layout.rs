//! The shapes in which attention takes its inputs, each seen as `[batch, head, time, size]`.

use crate::kernels::dense;
use crate::kernels::runtime::device::empty;
use candle_core::{Result, Shape, Tensor, bail};

#[derive(Clone, Copy)]
pub struct Layout {
    kind: Kind,
    batches: usize,
    heads: usize,
    kv_heads: usize,
    queries: usize,
    size: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// One `[batch, time, (heads + 2·kv_heads)·size]`.
    Packed,
    /// Three `[batch, time, heads·size]`.
    ByTime,
    /// Three `[batch, heads, time, size]`.
    ByHead,
}

impl Layout {
    pub fn of(inputs: &[&Tensor], heads: usize, kv_heads: usize) -> Result<Self> {
        if !(1..1 << 24).contains(&heads) || !heads.is_multiple_of(kv_heads) {
            bail!(
                "attention: there are {heads} heads and {kv_heads} kv_heads; the first must be a \
                 multiple of the second, from 1 to 2^24"
            );
        }
        let shapes: Vec<_> = inputs.iter().map(|input| input.dims()).collect();
        if let Some(layout) = Self::matching(&shapes, heads, kv_heads)
            && layout.size > 0
        {
            return Ok(layout);
        }
        if let [qkv] = shapes[..] {
            bail!(
                "attention: qkv has shape {qkv:?}; it must be \
                 [batch, time, ({heads} + 2·{kv_heads})·size]"
            );
        }
        bail!(
            "attention: q, k and v have shapes {shapes:?}; with {heads} heads for q and \
             {kv_heads} for k and v, they must all be [batch, time, heads·size] or all \
             [batch, heads, time, size]"
        )
    }

    /// The layout that the inputs' shapes fit, if there is one.
    fn matching(shapes: &[&[usize]], heads: usize, kv_heads: usize) -> Option<Self> {
        let layout = |kind, batches, queries, size| Self {
            kind,
            batches,
            heads,
            kv_heads,
            queries,
            size,
        };
        match *shapes {
            [&[batches, time, width]] => {
                let all_heads = heads + 2 * kv_heads;
                let fits = width.is_multiple_of(all_heads);
                fits.then_some(layout(Kind::Packed, batches, time, width / all_heads))
            }
            [&[batches, time, width], k @ &[_, keys, _], v] => {
                let size = width / heads;
                let fits =
                    width.is_multiple_of(heads) && k == [batches, keys, kv_heads * size] && k == v;
                fits.then_some(layout(Kind::ByTime, batches, time, size))
            }
            [&[batches, q_heads, time, size], k @ &[_, _, keys, _], v] => {
                let fits = q_heads == heads && k == [batches, kv_heads, keys, size] && k == v;
                fits.then_some(layout(Kind::ByHead, batches, time, size))
            }
            _ => None,
        }
    }

    pub fn out_shape(&self) -> Vec<usize> {
        if self.kind == Kind::ByHead {
            vec![self.batches, self.heads, self.queries, self.size]
        } else {
            vec![self.batches, self.queries, self.heads * self.size]
        }
    }

    /// Views a [`readable`] input, output or gradient as `[batch, head, time, size]`.
    pub fn by_head(&self, tensor: &Tensor) -> Result<Tensor> {
        match *tensor.dims() {
            // `reshape` would copy a slice.
            [_, _, _] if !tensor.is_contiguous() => {
                tensor.unfold(2, self.size, self.size)?.transpose(1, 2)
            }
            [batches, time, width] => tensor
                .reshape((batches, time, width / self.size, self.size))?
                .transpose(1, 2),
            _ => Ok(tensor.clone()),
        }
    }

    /// Undoes [`by_head`](Self::by_head), giving a contiguous tensor.
    pub fn as_given(&self, tensor: &Tensor) -> Result<Tensor> {
        let (batches, heads, time, size) = tensor.dims4()?;
        if self.kind == Kind::ByHead {
            dense(tensor)
        } else {
            dense(&tensor.transpose(1, 2)?)?.reshape((batches, time, heads * size))
        }
    }

    /// Views of q, k and v in [`readable`] inputs, or in their gradients.
    pub fn split(&self, tensors: &[Tensor]) -> Result<[Tensor; 3]> {
        let first = self.by_head(&tensors[0])?;
        let Self {
            heads, kv_heads, ..
        } = *self;
        Ok(match tensors {
            [_, k, v] => [first, self.by_head(k)?, self.by_head(v)?],
            _ => [
                first.narrow(1, 0, heads)?,
                first.narrow(1, heads, kv_heads)?,
                first.narrow(1, heads + kv_heads, kv_heads)?,
            ],
        })
    }

    /// Undoes [`split`](Self::split).
    pub fn join(&self, parts: &[Tensor; 3]) -> Result<Vec<Tensor>> {
        let parts = parts
            .iter()
            .map(|part| self.as_given(part))
            .collect::<Result<Vec<_>>>()?;
        if self.kind == Kind::Packed {
            Ok(vec![Tensor::cat(&parts, 2)?])
        } else {
            Ok(parts)
        }
    }
}

/// Detaches the tensor for the kernels. It is copied unless its rows are contiguous and each starts
/// on a multiple of 16 bytes.
pub fn readable(tensor: &Tensor) -> Result<Tensor> {
    const ALIGNMENT: usize = 8;
    // `by_head` uses candle's `unfold`, which counts in f32 and so is exact only below this.
    const MAX_WIDTH: usize = 1 << 24;
    let (Some((&1, strides)), Some(1..MAX_WIDTH)) =
        (tensor.stride().split_last(), tensor.dims().last())
    else {
        return dense(tensor);
    };
    let are_rows_aligned = strides
        .iter()
        .all(|&stride| stride != 0 && stride.is_multiple_of(ALIGNMENT));
    let is_aligned = are_rows_aligned && tensor.layout().start_offset().is_multiple_of(ALIGNMENT);
    if is_aligned && tensor.elem_count() != 0 {
        Ok(tensor.detach())
    } else {
        dense(tensor)
    }
}

/// Allocates the gradient of an input of this `shape`. Heads nearly always come from transposing a
/// projection, so their gradient has the projection's order in memory, and needs no copy on its way
/// back.
pub fn empty_grad(shape: &Shape, like: &Tensor) -> Result<Tensor> {
    match *shape.dims() {
        [batches, heads, time, size] => {
            empty((batches, time, heads, size), like.dtype(), like.device())?.transpose(1, 2)
        }
        _ => empty(shape, like.dtype(), like.device()),
    }
}
