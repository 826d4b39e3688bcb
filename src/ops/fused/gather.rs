//! Ops that only move elements.

use super::{record, wanted_grads};
use crate::autograd::{Wanted, attach_many, only, span};
use crate::device::check::Pair;
use crate::kernels::layout::channels::{Columns, copy_columns};
use crate::kernels::runtime::device::empty;
use crate::kernels::{self, Output, dense};
use candle_core::shape::Dim;
use candle_core::{Result, Tensor, bail};

pub fn contiguous(xs: &Tensor) -> Result<Tensor> {
    if xs.is_contiguous() || xs.elem_count() == 0 || kernels::check_supported(xs, "").is_err() {
        return xs.contiguous();
    }
    let _span = span("contiguous", xs);
    record(&[xs], &[], dense(xs)?, |_, dy| Ok(dy.clone()))
}

/// A shape whose dimension `dim` is cut into parts. `cat` and `split` are each other's backward.
struct Cut {
    /// The shape of the whole.
    shape: Vec<usize>,
    dim: usize,
    /// Where each part begins along `dim`, and then where the last one ends.
    bounds: Vec<usize>,
}

impl Cut {
    /// Parts of these `sizes` along `dim`, whose other dimensions are those of `like`.
    fn new(like: &Tensor, dim: usize, sizes: &[usize]) -> Self {
        let mut bounds = vec![0];
        let mut end = 0;
        for size in sizes {
            end += size;
            bounds.push(end);
        }
        let mut shape = like.dims().to_vec();
        shape[dim] = end;
        Self { shape, dim, bounds }
    }

    /// The whole or a part as a matrix, whose columns are `dim` and all dimensions after it. A part
    /// is then some columns of the whole.
    fn matrix(&self, tensor: &Tensor) -> Result<Tensor> {
        let (before, after) = tensor.dims().split_at(self.dim);
        let rows: usize = before.iter().product();
        let columns: usize = after.iter().product();
        dense(tensor)?.reshape((rows, columns))
    }

    /// The first column of a part in the matrix of the whole.
    fn start_of(&self, index: usize) -> usize {
        let stride: usize = self.shape[self.dim + 1..].iter().product();
        self.bounds[index] * stride
    }

    /// A copy of one part of `whole`, which must be dense so that it is not copied for each part.
    fn part_of(&self, whole: &Tensor, index: usize) -> Result<Tensor> {
        let mut shape = self.shape.clone();
        shape[self.dim] = self.bounds[index + 1] - self.bounds[index];
        let part = empty(shape, whole.dtype(), whole.device())?;
        let source = self.matrix(whole)?;
        let target = self.matrix(&part)?;
        let from = Columns::at(&source, self.start_of(index));
        copy_columns(from, Columns::at(&target, 0), target.dim(1)?)?;
        Ok(part)
    }

    /// The whole, with the dtype and device of `like`. Parts that are absent are zeros.
    fn join(&self, parts: &[Option<Tensor>], like: &Tensor) -> Result<Tensor> {
        let shape = self.shape.as_slice();
        let whole = if parts.iter().all(Option::is_some) {
            empty(shape, like.dtype(), like.device())?
        } else {
            Tensor::zeros(shape, like.dtype(), like.device())?
        };
        let target = self.matrix(&whole)?;
        for (index, part) in parts.iter().enumerate() {
            let Some(part) = part else { continue };
            let source = self.matrix(part)?;
            let to = Columns::at(&target, self.start_of(index));
            copy_columns(Columns::at(&source, 0), to, source.dim(1)?)?;
        }
        Ok(whole)
    }
}

pub fn cat(tensors: &[&Tensor], dim: impl Dim) -> Result<Tensor> {
    const OP: &str = "cat";
    let Some(&first) = tensors.first() else {
        bail!("{OP}: the list is empty; give at least one tensor")
    };
    kernels::check_supported(first, "cat: the first tensor")?;
    let _span = span(OP, first);
    let dim = dim.to_index(first.shape(), OP)?;
    for (index, &tensor) in tensors.iter().enumerate() {
        Pair {
            op: OP,
            given: (format_args!("tensor {index}"), tensor),
            like: ("the first", first),
        }
        .same_dtype()?
        .same_device()?;
        let own = tensor.dims();
        let like = first.dims();
        if own.len() != like.len()
            || (0..own.len()).any(|axis| axis != dim && own[axis] != like[axis])
        {
            bail!(
                "{OP}: tensor {index} has shape {own:?} and the first {like:?}; they may differ \
                 only in dimension {dim}"
            );
        }
    }
    let sizes: Vec<usize> = tensors.iter().map(|tensor| tensor.dims()[dim]).collect();
    let cut = Cut::new(first, dim, &sizes);
    let parts: Vec<_> = tensors.iter().map(|tensor| Some(tensor.detach())).collect();
    let whole = Output::take(cut.join(&parts, first)?)?;
    let backward = move |grads: &[Option<Tensor>], wanted: &Wanted| {
        let dy = dense(only(grads)?)?;
        wanted_grads(wanted, |index| cut.part_of(&dy, index))
    };
    let inputs: Vec<_> = tensors.iter().copied().map(Some).collect();
    let mut results = attach_many(&inputs, &[], vec![whole], backward)?;
    Ok(results.remove(0))
}

pub fn split(xs: &Tensor, sizes: &[usize], dim: usize) -> Result<Vec<Tensor>> {
    kernels::check_supported(xs, "split: the input")?;
    // In u128, the sum of even absurd sizes cannot overflow.
    let total: u128 = sizes.iter().map(|&size| size as u128).sum();
    if total != xs.dims()[dim] as u128 {
        bail!(
            "split: the sizes are {sizes:?}; they must add up to dimension {dim} of the shape {:?}",
            xs.dims()
        );
    }
    let _span = span("split", xs);
    let whole = dense(xs)?;
    let cut = Cut::new(xs, dim, sizes);
    let mut parts = Vec::with_capacity(sizes.len());
    for index in 0..sizes.len() {
        parts.push(Output::take(cut.part_of(&whole, index)?)?);
    }
    let backward = move |grads: &[Option<Tensor>], _: &Wanted| {
        let Some(any_grad) = grads.iter().flatten().next() else {
            return Ok(vec![None]);
        };
        Ok(vec![Some(cut.join(grads, any_grad)?)])
    };
    attach_many(&[Some(xs)], &[], parts, backward)
}
