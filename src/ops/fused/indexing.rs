//! Ops that take indexes. Those on whole slices run on an embedding's kernels, with their dimension
//! moved to the front.

use super::{Fused, record};
use crate::autograd::{scatter_source, scatter_target, span};
use crate::device::check::Pair;
use crate::kernels::elementwise::axpby::cast;
use crate::kernels::index::indices::{Range, with_checked};
use crate::kernels::index::scatter::{Mode, scatter as scatter_along};
use crate::kernels::index::{embedding, gather::gather as gather_along};
use crate::kernels::matmul::product::narrowed;
use crate::kernels::{self, dense};
use crate::ops::lookup::look_up;
use candle_core::{DType, Result, Tensor, bail};

/// The length of a vector of indexes.
fn count_of(op: &str, indexes: &Tensor) -> Result<usize> {
    let &[count] = indexes.dims() else {
        bail!(
            "{op}: the indexes have shape {:?}; they must be a vector",
            indexes.dims()
        );
    };
    Ok(count)
}

/// A matrix with a row for each slice along `dim`.
fn as_rows(xs: &Tensor, dim: usize) -> Result<Tensor> {
    let moved = xs.transpose(0, dim)?;
    // A matrix is passed as it is, so that a lookup can tell if it is a parameter.
    if moved.rank() == 2 {
        return Ok(moved);
    }
    let width: usize = moved.dims()[1..].iter().product();
    moved.fused_reshape((moved.dims()[0], width))
}

/// Undoes [`as_rows`] of a tensor that is `like` another but for its size in `dim`.
fn from_rows(rows: &Tensor, like: &Tensor, dim: usize) -> Result<Tensor> {
    let mut dims = like.dims().to_vec();
    dims.swap(0, dim);
    dims[0] = rows.dims()[0];
    rows.reshape(dims)?.transpose(0, dim)?.fused_contiguous()
}

pub fn index_select(xs: &Tensor, indexes: &Tensor, dim: usize) -> Result<Tensor> {
    const OP: &str = "index_select";
    count_of(OP, indexes)?;
    let _span = span(OP, xs);
    let rows = look_up(OP, "index_select: the index", &as_rows(xs, dim)?, indexes)?;
    from_rows(&rows, xs, dim)
}

/// Checks the dtypes and devices of an op that takes indexes. Returns the range of the indexes.
fn check_source(
    op: &str,
    what: &'static str,
    [xs, indexes, source]: [&Tensor; 3],
    dim: usize,
) -> Result<Range> {
    kernels::check_supported(xs, format_args!("{op}: the input"))?;
    let pair = |given| Pair {
        op,
        given,
        like: ("the input", xs),
    };
    pair(("the source", source)).same_dtype()?.same_device()?;
    pair(("the index tensor", indexes)).same_device()?;
    Ok(Range {
        what,
        limit: xs.dims()[dim],
        ignored: None,
        is_comparison: false,
    })
}

pub fn index_add(xs: &Tensor, indexes: &Tensor, source: &Tensor, dim: usize) -> Result<Tensor> {
    const OP: &str = "index_add";
    let range = check_source(OP, "index_add: the index", [xs, indexes, source], dim)?;
    let mut source_dims = xs.dims().to_vec();
    source_dims[dim] = count_of(OP, indexes)?;
    if source.dims() != source_dims {
        bail!(
            "{OP}: the source has shape {:?}; with this input and these indexes it must be {source_dims:?}",
            source.dims()
        );
    }
    let _span = span(OP, xs);
    let table = as_rows(xs, dim)?;
    let rows = as_rows(source, dim)?;
    let rows_shape = rows.shape().clone();
    let sums = with_checked(indexes, range, |checked| {
        let total = cast(&table, DType::F32)?;
        embedding::scatter_add(&total, &checked.indices, &dense(&rows)?)?;
        record(
            &[&table, &rows],
            &[],
            narrowed(total, xs.dtype())?,
            move |index, dy| match index {
                0 => Ok(dy.clone()),
                _ => embedding::gather(&dense(dy)?, &checked.indices, rows_shape.clone()),
            },
        )
    })?;
    from_rows(&sums, xs, dim)
}

/// Refuses indexes that differ from `xs` in a dimension other than `dim`.
fn check_lined_up(op: &str, xs: &Tensor, indexes: &Tensor, dim: usize) -> Result<()> {
    let differs = |axis: usize| axis != dim && indexes.dims()[axis] != xs.dims()[axis];
    if indexes.rank() != xs.rank() || (0..xs.rank()).any(differs) {
        bail!(
            "{op}: the indexes have shape {:?} and the input {:?}; they may differ only in dimension {dim}",
            indexes.dims(),
            xs.dims()
        );
    }
    Ok(())
}

pub fn gather(xs: &Tensor, indexes: &Tensor, dim: usize) -> Result<Tensor> {
    const OP: &str = "gather";
    let range = check_source(OP, "gather: the index", [xs, indexes, xs], dim)?;
    check_lined_up(OP, xs, indexes, dim)?;
    let _span = span(OP, xs);
    with_checked(indexes, range, |checked| {
        gather_checked(xs, checked.indices.reshape(indexes.shape())?, dim)
    })
}

/// [`gather`] for contiguous u32 `indexes` that are known to be in range or have been checked. It
/// does not wait for the device.
pub fn gather_checked(xs: &Tensor, indexes: Tensor, dim: usize) -> Result<Tensor> {
    let shape = xs.shape().clone();
    let result = gather_along(xs, &indexes, dim)?;
    record(&[xs], &[], result, move |_, dy| {
        let zeros = Tensor::zeros(&shape, dy.dtype(), dy.device())?;
        scatter_along(Mode::Add, &zeros, &indexes, dy, dim)
    })
}

pub fn scatter(
    mode: Mode,
    xs: &Tensor,
    indexes: &Tensor,
    source: &Tensor,
    dim: usize,
) -> Result<Tensor> {
    let (op, what) = match mode {
        Mode::Write => ("scatter", "scatter: the index"),
        Mode::Add => ("scatter_add", "scatter_add: the index"),
    };
    let range = check_source(op, what, [xs, indexes, source], dim)?;
    check_lined_up(op, xs, indexes, dim)?;
    let pair = Pair {
        op,
        given: ("the source", source),
        like: ("the index tensor", indexes),
    };
    pair.same_shape()?;
    let _span = span(op, xs);
    with_checked(indexes, range, |checked| {
        scatter_checked(
            mode,
            xs,
            checked.indices.reshape(indexes.shape())?,
            source,
            dim,
        )
    })
}

/// [`scatter`] for indexes as [`gather_checked`] takes them.
pub fn scatter_checked(
    mode: Mode,
    xs: &Tensor,
    indexes: Tensor,
    source: &Tensor,
    dim: usize,
) -> Result<Tensor> {
    let result = scatter_along(mode, xs, &indexes, source, dim)?;
    let overwrites = mode == Mode::Write && indexes.elem_count() != 0;
    record(&[xs, source], &[], result, move |index, dy| {
        match (index, overwrites) {
            (0, true) => scatter_target(&indexes, dim, dy),
            (_, true) => scatter_source(&indexes, dim, dy),
            (0, false) => Ok(dy.clone()),
            (_, false) => gather_along(dy, &indexes, dim),
        }
    })
}
