//! A lookup of a table's rows, which embeddings and other ops are built on.
//!
//! Its gradient is summed in f32. A sum in bf16 would stop growing after 256 uses of one row.

use crate::autograd::{Sink, Wanted, attach, only, span};
use crate::device::check::Pair;
use crate::kernels::index::embedding::{gather, scatter_add, table_grad};
use crate::kernels::index::indices::{Range, with_checked};
use crate::kernels::runtime::device::{copy_of, overwrite};
use crate::kernels::{self, Output, dense};
use crate::param::Adapted;
use candle_core::{Result, Tensor};

/// The rows of `table` that `ids` name. In errors, `op` names the op and `what` an index.
pub fn look_up(op: &str, what: &'static str, table: &Tensor, ids: &Tensor) -> Result<Tensor> {
    look_up_with_padding(op, what, table, ids, None)
}

/// [`look_up`] in which the row `padding` gets no gradient.
pub fn look_up_with_padding(
    op: &str,
    what: &'static str,
    table: &Tensor,
    ids: &Tensor,
    padding: Option<usize>,
) -> Result<Tensor> {
    let _span = span("embedding", ids);
    Adapted::refuse(op, table)?;
    kernels::check_supported(table, format_args!("{op}: the table"))?;
    Pair {
        op,
        given: ("the index tensor", ids),
        like: ("the table", table),
    }
    .same_device()?;
    let range = Range {
        what,
        limit: table.dims2()?.0,
        ignored: None,
        is_comparison: false,
    };
    with_checked(ids, range, |checked| {
        look_up_checked(table, &checked.indices.reshape(ids.shape())?, padding)
    })
}

/// The lookup itself, for contiguous u32 `ids` that are known to be in range or have been checked.
/// It does not wait for the device.
pub fn look_up_checked(table: &Tensor, ids: &Tensor, padding: Option<usize>) -> Result<Tensor> {
    let width = table.dims2()?.1;
    let table_id = table.id();
    let table_shape = table.shape().clone();
    // A table without columns has no values to protect.
    let padding = if width == 0 { None } else { padding };
    let shape = [ids.dims(), &[width]].concat();
    let ids = ids.flatten_all()?;
    let rows = gather(&dense(table)?, &ids, shape.into())?;
    let backward = move |grads: &[Option<Tensor>], wanted: &Wanted| {
        let sink = wanted.sink(table_id)?;
        let dy = dense(only(grads)?)?;
        if let Some(sink) = sink {
            add_to_sink(sink, &ids, &dy, padding)?;
            return Ok(vec![None]);
        }
        let grad = table_grad(&table_shape, &ids, &dy)?;
        if let Some(row) = padding {
            grad.narrow(0, row, 1)?.zero_set()?;
        }
        Ok(vec![Some(grad)])
    };
    let [rows] = attach(&[Some(table)], &[], [Output::take(rows)?], |_| backward)?;
    Ok(rows)
}

/// Adds the table's gradient straight to its f32 sum.
fn add_to_sink(sink: Sink, ids: &Tensor, dy: &Tensor, padding: Option<usize>) -> Result<()> {
    let Sink { total, fresh } = sink;
    if fresh && total.elem_count() != 0 {
        total.zero_set()?;
    }
    let Some(padding) = padding else {
        return scatter_add(&total, ids, dy);
    };
    // The padding's row may already hold a gradient from a tied output layer, so it is restored and
    // not zeroed.
    let row = total.narrow(0, padding, 1)?;
    let before = copy_of(&row, row.device())?;
    scatter_add(&total, ids, dy)?;
    overwrite(&row, &before)
}
