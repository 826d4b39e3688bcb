//! A table lookup whose gradient is summed in f32.

use crate::autograd::{Sink, attach, only, sink, span};
use crate::check::Pair;
use crate::kernels::device::{copy_of, overwrite};
use crate::kernels::embedding::{gather, scatter_add, table_grad};
use crate::kernels::indices::{Range, with_checked};
use crate::kernels::{self, Output, dense};
use crate::param::Adapted;
use candle_core::{Result, Tensor};

/// The rows of `table` that `ids` name. candle's own backward sums in the table's dtype, where a
/// bf16 gradient stops growing after 256 uses of one id.
pub fn embedding(table: &Tensor, ids: &Tensor, padding: Option<usize>) -> Result<Tensor> {
    rows_of("embedding", "embedding: the token", table, ids, padding)
}

/// The same for another op. `what` names an index in errors.
pub fn look_up(op: &str, what: &'static str, table: &Tensor, ids: &Tensor) -> Result<Tensor> {
    rows_of(op, what, table, ids, None)
}

/// The row `padding` gets no gradient.
fn rows_of(
    op: &str,
    what: &'static str,
    table: &Tensor,
    ids: &Tensor,
    padding: Option<usize>,
) -> Result<Tensor> {
    let _span = span("embedding", ids);
    Adapted::refuse(op, table)?;
    kernels::check_supported(table, format_args!("{op}: the table"))?;
    Pair { op, given: ("the index tensor", ids), like: ("the table", table) }.same_device()?;
    let ((entries, width), table_id, shape) = (table.dims2()?, table.id(), table.shape().clone());
    let range = Range { what, limit: entries, ignored: None, is_comparison: false };
    with_checked(ids, range, |checked| {
        let rows = gather(&dense(table)?, &checked.indices, [ids.dims(), &[width]].concat().into())?;
        let [rows] = attach(&[Some(table)], &[], [Output::take(rows)?], |_| {
            move |grads: &[Option<Tensor>], _: &[bool]| {
                let (sink, dy) = (sink(table_id)?, dense(only(grads)?)?);
                let padding = padding.filter(|_| width != 0);
                let Some(Sink { total, fresh }) = sink else {
                    let grad = table_grad(&shape, &checked.indices, &dy)?;
                    padding.map(|row| grad.narrow(0, row, 1)?.zero_set()).transpose()?;
                    return Ok(vec![Some(grad)]);
                };
                if fresh && total.elem_count() != 0 {
                    total.zero_set()?;
                }
                // It may hold a gradient already, from a tied output layer.
                let row = padding.map(|row| total.narrow(0, row, 1)).transpose()?;
                let kept = row.as_ref().map(|row| copy_of(row, row.device())).transpose()?;
                scatter_add(&total, &checked.indices, &dy)?;
                row.zip(kept).map_or(Ok(()), |(row, kept)| overwrite(&row, &kept)).map(|()| vec![None])
            }
        })?;
        Ok(rows)
    })
}
