//! A table lookup whose gradient is summed in f32.

use crate::autograd::{Sink, attach, only, sink, span};
use crate::check::Pair;
use crate::kernels::embedding::{gather, scatter_add, table_grad};
use crate::kernels::indices::{Range, with_checked};
use crate::kernels::{self, Output, dense};
use candle_core::{Result, Tensor};

/// The rows of `table` that `ids` name. candle's own backward sums in the table's dtype, where a
/// bf16 gradient stops growing after 256 uses of one id.
pub fn embedding(table: &Tensor, ids: &Tensor) -> Result<Tensor> {
    look_up("embedding", "embedding: the token", table, ids)
}

/// The same for another op. `what` names an index in errors.
pub fn look_up(op: &str, what: &'static str, table: &Tensor, ids: &Tensor) -> Result<Tensor> {
    let _span = span("embedding", ids);
    kernels::check_supported(table, format_args!("{op}: the table"))?;
    Pair { op, given: ("the index tensor", ids), like: ("the table", table) }.same_device()?;
    let ((entries, width), table_id, shape) = (table.dims2()?, table.id(), table.shape().clone());
    let range = Range { what, limit: entries, ignored: None, is_comparison: false };
    with_checked(ids, range, |checked| {
        let rows = gather(&dense(table)?, &checked.indices, [ids.dims(), &[width]].concat().into())?;
        let [rows] = attach(&[Some(table)], &[], [Output::take(rows)?], |_| {
            move |grads: &[Option<Tensor>], _: &[bool]| {
                let (sink, dy) = (sink(table_id)?, dense(only(grads)?)?);
                let Some(Sink { total, fresh }) = sink else {
                    return Ok(vec![Some(table_grad(&shape, &checked.indices, &dy)?)]);
                };
                if fresh && total.elem_count() != 0 {
                    total.zero_set()?;
                }
                scatter_add(&total, &checked.indices, &dy).map(|()| vec![None])
            }
        })?;
        Ok(rows)
    })
}
