//! Products of batches of matrices in any layout, whose leading dimensions broadcast.

use super::product::{narrowed, operand, product};
use crate::kernels::layout::broadcast::sum_to;
use crate::kernels::{check_supported, dense};
use candle_core::{DType, Result, Shape, Tensor};

/// Joins the leading dimensions, which gives one matrix with all rows of a batch.
pub fn as_rows(tensor: &Tensor) -> Result<Tensor> {
    if tensor.rank() == 2 {
        Ok(tensor.clone())
    } else {
        dense(tensor)?.flatten_to(tensor.rank() - 2)
    }
}

/// Whether the matrices lie in memory column by column.
pub fn is_transposed(tensor: &Tensor) -> bool {
    let rank = tensor.rank();
    let transposed = tensor.layout().transpose(rank - 2, rank - 1);
    !tensor.is_contiguous() && transposed.is_ok_and(|layout| layout.is_contiguous())
}

/// `a · b`. With `is_transposed` the result's matrices lie column by column, so that a transposed
/// weight's gradient lies as the weight does. Dtypes that have no kernel here go to candle.
pub fn laid_out(a: &Tensor, b: &Tensor, is_transposed: bool) -> Result<Tensor> {
    if check_supported(a, "").is_err() {
        a.contiguous()?.matmul(&b.contiguous()?)
    } else if is_transposed {
        multiply(&b.t()?, &a.t()?, None)?.t()
    } else {
        multiply(a, b, None)
    }
}

/// `a · b`. With `summed_to`, the products are then summed in f32 to undo a broadcast from that
/// shape.
pub fn multiply(a: &Tensor, b: &Tensor, summed_to: Option<&Shape>) -> Result<Tensor> {
    let (a_batch, a_sides) = a.dims().split_at(a.rank() - 2);
    let (b_batch, b_sides) = b.dims().split_at(b.rank() - 2);
    let batch = Shape::from(a_batch).broadcast_shape_binary_op(&b_batch.into(), "matmul")?;
    let shape = Shape::from([batch.dims(), &[a_sides[0], b_sides[1]]].concat());
    let left;
    let right;
    if b_batch.is_empty() {
        // All matrices of `a` meet the same `b`, so one tall product does them all.
        left = matrices(&as_rows(a)?, &[])?;
        right = matrices(b, &[])?;
    } else {
        left = matrices(a, batch.dims())?;
        right = matrices(b, batch.dims())?;
    }
    match summed_to {
        Some(summed_to) if summed_to != &shape => {
            let terms = product(&left, &right, None, DType::F32)?.reshape(shape)?;
            narrowed(sum_to(&terms, summed_to)?, a.dtype())
        }
        _ => product(&left, &right, None, a.dtype())?.reshape(shape),
    }
}

/// Broadcasts the tensor to `batch`, as an operand `[count, rows, columns]`. Transposed matrices
/// are not copied.
fn matrices(tensor: &Tensor, batch: &[usize]) -> Result<Tensor> {
    if is_transposed(tensor) {
        return matrices(&tensor.t()?, batch)?.t();
    }
    let sides = &tensor.dims()[tensor.rank() - 2..];
    let all = operand(&tensor.broadcast_as([batch, sides].concat())?)?;
    all.reshape((batch.iter().product::<usize>(), sides[0], sides[1]))
}
