//! The grouped products on the CPU, as one ordinary product for each expert.

use super::{Direction, GroupedProduct, RowOperand};
use crate::kernels::elementwise::axpby::scaled_cast;
use crate::kernels::index::embedding::gather;
use crate::kernels::matmul::product::{self, narrowed, operand};
use crate::kernels::moe::dispatch::Dispatch;
use crate::kernels::runtime::device::empty;
use candle_core::{DType, Device, Result, Tensor};

pub fn multiply(call: &GroupedProduct) -> Result<Tensor> {
    let dispatch = call.dispatch;
    let groups = used_groups(dispatch)?;
    let shape = (dispatch.row_count(), call.columns());
    let sums = empty(shape, DType::F32, &Device::Cpu)?;
    for (index, term) in call.terms.iter().enumerate() {
        let left = all_rows(&term.left, dispatch)?;
        for group in &groups {
            let mut matrix = operand(&term.stack.get(group.expert)?)?;
            if call.direction == Direction::Forward {
                matrix = matrix.t()?;
            }
            product::multiply(
                &group.rows_of(&left)?,
                &matrix,
                &group.rows_of(&sums)?,
                index > 0,
            )?;
        }
    }
    let dtype = call.terms[0].stack.dtype();
    if call.scale == 1.0 {
        narrowed(sums, dtype)
    } else {
        scaled_cast(&sums, call.scale, dtype)
    }
}

pub fn outer_products(
    dispatch: &Dispatch,
    left: &RowOperand,
    right: &RowOperand,
) -> Result<Tensor> {
    let shape = (dispatch.expert_count(), left.width(), right.width());
    let sums = Tensor::zeros(shape, DType::F32, &Device::Cpu)?;
    let left_rows = all_rows(left, dispatch)?;
    let right_rows = all_rows(right, dispatch)?;
    for group in used_groups(dispatch)? {
        let transposed = group.rows_of(&left_rows)?.t()?;
        product::multiply(
            &transposed,
            &group.rows_of(&right_rows)?,
            &sums.get(group.expert)?,
            false,
        )?;
    }
    narrowed(sums, left.values.dtype())
}

/// The operand in f32, with a row for each row of the dispatch.
fn all_rows(rows: &RowOperand, dispatch: &Dispatch) -> Result<Tensor> {
    let values = operand(&rows.values)?;
    if !rows.is_by_token {
        return Ok(values);
    }
    let shape = (dispatch.row_count(), rows.width());
    gather(&values, &dispatch.tokens, shape.into())
}

/// The rows of one expert.
struct Group {
    expert: usize,
    start: usize,
    len: usize,
}

impl Group {
    fn rows_of(&self, matrix: &Tensor) -> Result<Tensor> {
        matrix.narrow(0, self.start, self.len)
    }
}

/// The groups that have rows.
fn used_groups(dispatch: &Dispatch) -> Result<Vec<Group>> {
    let offsets: Vec<u32> = dispatch.offsets.to_vec1()?;
    let mut groups = Vec::new();
    for (expert, ends) in offsets.windows(2).enumerate() {
        let start = ends[0] as usize;
        let len = ends[1] as usize - start;
        if len > 0 {
            groups.push(Group { expert, start, len });
        }
    }
    Ok(groups)
}
