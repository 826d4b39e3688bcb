//! Muon's update: momentum, then Newton–Schulz iterations that make each matrix's direction nearly
//! orthogonal, then the step.

pub mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;

use super::step::{COLUMNS, Update, column};
use crate::kernels::elementwise::axpby::{Factors, Term, cast, combine};
use crate::kernels::matmul::product::{operand, product};
use crate::kernels::reduce::l2norm;
use crate::kernels::runtime::device::empty;
use crate::kernels::{Row, Workspace, dense};
use candle_core::{DType, Result, Tensor};
use std::collections::BTreeMap;

/// An iteration maps each singular value `s` to `A·s + B·s³ + C·s⁵`.
const A: f64 = 3.4445;
const B: f64 = -4.775;
const C: f64 = 2.0315;

/// A matrix is divided by its norm, or by this if the norm is smaller.
const LEAST_NORM: f32 = 1e-7;

/// The most elements in one batch of matrices, unless a single matrix has more. It bounds the
/// memory of the temporaries.
const BATCH_ELEMENTS: usize = 1 << 26;

/// A direction for each row that takes part in the step.
pub(in crate::kernels) type Directions = Vec<Option<Tensor>>;

/// Every row must be of matrices or of stacks of them, and have a first moment.
pub fn muon(update: Update, nesterov: bool, iterations: usize) -> Result<()> {
    let rows = update.rows;
    let device = update.device;
    let mut directions = vec![None; rows.len()];
    for (row, direction) in rows.iter().zip(&mut directions) {
        if let Some(grad) = row[column::GRAD]
            && grad.elem_count() != 0
        {
            *direction = Some(empty(grad.shape(), DType::BF16, device)?);
        }
    }
    // Muon has no second moment, so the momentum pass writes the directions to that column.
    let rows_with_directions = with_column(rows, column::SECOND_MOMENT, &directions);
    let update = Update {
        rows: &rows_with_directions,
        ..update
    };
    let orthogonalize = || orthogonalize_all(rows, &directions, iterations);
    on_device!(device, muon(update, nesterov, &orthogonalize))
}

/// A copy of `rows` that has the `directions` in one column.
pub(in crate::kernels) fn with_column<'a>(
    rows: &[Row<'a, COLUMNS>],
    column: usize,
    directions: &'a Directions,
) -> Vec<Row<'a, COLUMNS>> {
    let mut rows = rows.to_vec();
    for (row, direction) in rows.iter_mut().zip(directions) {
        row[column] = direction.as_ref();
    }
    rows
}

/// A direction that is waiting to be orthogonalised.
struct Member<'a> {
    row: usize,
    direction: &'a Tensor,
    weight_dtype: DType,
}

/// Returns each direction orthogonalised, in its weight's dtype. Matrices of one shape and dtype go
/// through the products as a batch.
fn orthogonalize_all(
    rows: &[Row<COLUMNS>],
    directions: &Directions,
    iterations: usize,
) -> Result<Directions> {
    let mut groups = BTreeMap::<_, Vec<Member>>::new();
    for (row, direction) in directions.iter().enumerate() {
        if let (Some(weight), Some(direction)) = (rows[row][column::WEIGHT], direction) {
            let weight_dtype = weight.dtype();
            let key = (direction.dims(), weight_dtype.as_str());
            groups.entry(key).or_default().push(Member {
                row,
                direction,
                weight_dtype,
            });
        }
    }
    let mut results = vec![None; rows.len()];
    for group in groups.values() {
        let dtype = group[0].weight_dtype;
        if group[0].direction.rank() == 3 {
            for member in group {
                results[member.row] = Some(orthogonalize_stack(member, iterations)?);
            }
            continue;
        }
        let batch_len = (BATCH_ELEMENTS / group[0].direction.elem_count()).max(1);
        for batch in group.chunks(batch_len) {
            let matrices: Vec<_> = batch.iter().map(|member| member.direction).collect();
            let mut stack = newton_schulz(&matrices, iterations)?;
            if dtype != DType::BF16 {
                stack = cast(&stack, dtype)?;
            }
            for (index, member) in batch.iter().enumerate() {
                results[member.row] = Some(dense(&stack.get(index)?)?);
            }
        }
    }
    Ok(results)
}

/// Orthogonalises each matrix of a direction `[matrices, rows, columns]`.
fn orthogonalize_stack(member: &Member, iterations: usize) -> Result<Tensor> {
    let (count, rows, columns) = member.direction.dims3()?;
    let mut matrices = Vec::new();
    for index in 0..count {
        matrices.push(dense(&member.direction.get(index)?)?);
    }
    let mut batches = Vec::new();
    for batch in matrices.chunks((BATCH_ELEMENTS / (rows * columns)).max(1)) {
        batches.push(newton_schulz(&Vec::from_iter(batch), iterations)?);
    }
    let stack = Tensor::cat(&batches, 0)?;
    if member.weight_dtype == DType::BF16 {
        return Ok(stack);
    }
    cast(&stack, member.weight_dtype)
}

/// Stacks bf16 matrices of one shape, and brings the singular values of each close to 1.
fn newton_schulz(matrices: &[&Tensor], iterations: usize) -> Result<Tensor> {
    let device = matrices[0].device();
    let count = matrices.len();
    // Dividing by the Frobenius norm puts all singular values within [0, 1].
    let tensors = matrices.iter().copied().map(Some);
    let squares = l2norm::sum_squares(device, &mut Workspace::default(), tensors)?;
    let norms = squares
        .narrow(0, 0, count)?
        .sqrt()?
        .to_dtype(DType::F32)?
        .maximum(LEAST_NORM)?;
    let mut x = Tensor::stack(matrices, 0)?
        .broadcast_div(&norms.to_dtype(DType::BF16)?.reshape((count, 1, 1))?)?;

    // The Gram matrix sums over the longer side, so that it is the smaller of the two.
    let is_wide = x.dim(1)? <= x.dim(2)?;
    for _ in 0..iterations {
        let plain = operand(&x)?;
        let transposed = plain.t()?;
        let gram = if is_wide {
            product(&plain, &transposed, None, DType::BF16)?
        } else {
            product(&transposed, &plain, None, DType::BF16)?
        };
        let gram_operand = operand(&gram)?;
        let polynomial = operand(&add_product(C, &gram_operand, &gram_operand, B, &gram)?)?;
        x = if is_wide {
            add_product(1.0, &polynomial, &plain, A, &x)?
        } else {
            add_product(1.0, &plain, &polynomial, A, &x)?
        };
    }
    Ok(x)
}

/// `a·left·right + b·base`, summed in f32 and rounded to bf16 once.
fn add_product(a: f64, left: &Tensor, right: &Tensor, b: f64, base: &Tensor) -> Result<Tensor> {
    let term = Term {
        x: product(left, right, None, DType::F32)?,
        y: Some(base.clone()),
        dtype: DType::BF16,
    };
    let (mut sums, _) = combine(base.device(), &[term], Factors::new(a, b))?;
    Ok(sums.remove(0))
}
