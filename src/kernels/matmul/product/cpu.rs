//! Products in f32 on the `gemm` crate.

use super::{Matrices, Product, Scaling, Shapes};
use crate::kernels::runtime::cpu::pool::Pool;
use crate::kernels::runtime::cpu::table::{required, with_storage, with_storages};
use candle_core::{CpuStorage, Result, Storage, Tensor, bail};
use gemm::Parallelism;
use rayon::prelude::*;
use std::ops::RangeInclusive;

/// The storage's values from the tensor's first element on.
fn values<'a>(storage: &'a Storage, tensor: &Tensor) -> Result<&'a [f32]> {
    match storage {
        Storage::Cpu(CpuStorage::F32(data)) => Ok(&data[tensor.layout().start_offset()..]),
        _ => bail!("a product on the CPU takes f32, not {tensor:?}"),
    }
}

/// Below this many multiplications, waking threads costs more than it saves. The `gemm` crate uses
/// the same limit.
const PARALLEL_FROM: usize = 48 * 48 * 256;

pub fn multiply(call: &Product, shapes: Shapes, scaling: Scaling) -> Result<()> {
    let bias = call.bias.map(Tensor::to_vec1::<f32>).transpose()?;
    with_storages([Some(call.a), Some(call.b)], |[a, b]| {
        let batch = Batch {
            shapes,
            a: values(required(a)?, call.a)?,
            b: values(required(b)?, call.b)?,
            bias,
            accumulate: call.accumulate,
            alpha: scaling.alpha,
        };
        with_storage(call.out, |storage, range| {
            let CpuStorage::F32(data) = storage else {
                bail!("a product on the CPU gives f32, not {:?}", call.out)
            };
            let results = &mut data[range.start..];
            if batch.multiplications() < PARALLEL_FROM {
                batch.multiply_all(results, false);
            } else {
                Pool::Chunks.run(|parallel| batch.multiply_all(results, parallel));
            }
            Ok(())
        })
    })
}

/// A batch of products whose operands' storages are locked.
struct Batch<'a> {
    shapes: Shapes,
    a: &'a [f32],
    b: &'a [f32],
    bias: Option<Vec<f32>>,
    accumulate: bool,
    alpha: f32,
}

impl Batch<'_> {
    fn multiplications(&self) -> usize {
        let Shapes { a, out, .. } = self.shapes;
        (out.count * out.rows * out.columns).saturating_mul(a.columns)
    }

    fn multiply_all(&self, results: &mut [f32], parallel: bool) {
        let out = self.shapes.out;
        // Each thread takes whole matrices, unless their rows are interleaved in memory.
        if parallel && out.count > 1 && out.matrix_stride >= out.span() {
            results
                .par_chunks_mut(out.matrix_stride)
                .take(out.count)
                .enumerate()
                .for_each(|(index, result)| self.multiply_one(index, result, Parallelism::None));
            return;
        }
        let threads = if parallel {
            Parallelism::Rayon(0)
        } else {
            Parallelism::None
        };
        for index in 0..out.count {
            self.multiply_one(index, &mut results[index * out.matrix_stride..], threads);
        }
    }

    fn multiply_one(&self, index: usize, result: &mut [f32], threads: Parallelism) {
        let Shapes { a, b, out } = self.shapes;
        let result = &mut result[..out.span()];
        if let Some(bias) = &self.bias {
            for row in result.chunks_mut(out.stride) {
                for (value, bias) in row.iter_mut().zip(bias) {
                    *value = if self.accumulate {
                        *value + bias
                    } else {
                        *bias
                    };
                }
            }
        }
        let left = a.over(&self.a[index * a.matrix_stride..]);
        let right = b.over(&self.b[index * b.matrix_stride..]);
        let accumulate = self.accumulate || self.bias.is_some();
        let out = out.over(result);
        if has_few_rows(&right, &out) {
            gemm_by_columns(left, right, out, accumulate, self.alpha, threads);
        } else {
            gemm(left, right, out, accumulate, self.alpha, threads);
        }
    }
}

/// Whether it is a linear layer on a few tokens, as in generation.
fn has_few_rows(b: &Matrix<&[f32]>, out: &Matrix<&mut [f32]>) -> bool {
    const FEW_ROWS: RangeInclusive<usize> = 2..=32;
    const MIN_COLUMNS: usize = 128;
    let [rows, columns] = out.shape;
    FEW_ROWS.contains(&rows) && columns >= MIN_COLUMNS && b.steps[0] == 1 && out.steps[1] == 1
}

/// For a result that lies by rows, `gemm` first copies all of `b` into its own layout. With few rows,
/// that takes longer than the product. For a result that lies by columns, it copies `a` instead.
fn gemm_by_columns(
    a: Matrix<&[f32]>,
    b: Matrix<&[f32]>,
    out: Matrix<&mut [f32]>,
    accumulate: bool,
    alpha: f32,
    threads: Parallelism,
) {
    let [rows, columns] = out.shape;
    let mut by_columns = vec![0f32; rows * columns];
    let transposed = Matrix {
        values: &mut by_columns[..],
        shape: out.shape,
        steps: [1, rows],
    };
    gemm(a, b, transposed, false, alpha, threads);
    for (index, column) in by_columns.chunks_exact(rows).enumerate() {
        for (row, &value) in column.iter().enumerate() {
            let target = &mut out.values[row * out.steps[0] + index];
            *target = if accumulate { *target + value } else { value };
        }
    }
}

/// A matrix that starts at the first of `values`. It is not empty.
#[derive(Clone, Copy)]
pub struct Matrix<S> {
    pub values: S,
    pub shape: [usize; 2],
    /// The strides of rows and of columns.
    pub steps: [usize; 2],
}

impl<S> Matrix<S> {
    pub fn t(self) -> Self {
        Self {
            shape: [self.shape[1], self.shape[0]],
            steps: [self.steps[1], self.steps[0]],
            ..self
        }
    }

    /// The number of elements from its first to its last.
    fn span(&self) -> usize {
        (self.shape[0] - 1) * self.steps[0] + (self.shape[1] - 1) * self.steps[1] + 1
    }
}

/// Computes `out = a·b` on this thread. With `accumulate`, what `out` held is added too.
pub fn multiply_slices(
    a: Matrix<&[f32]>,
    b: Matrix<&[f32]>,
    out: Matrix<&mut [f32]>,
    accumulate: bool,
) {
    gemm(a, b, out, accumulate, 1.0, Parallelism::None);
}

fn gemm(
    a: Matrix<&[f32]>,
    b: Matrix<&[f32]>,
    out: Matrix<&mut [f32]>,
    accumulate: bool,
    alpha: f32,
    threads: Parallelism,
) {
    let [rows, columns] = out.shape;
    let depth = a.shape[1];
    let span = out.span();
    assert_eq!([a.shape, b.shape], [[rows, depth], [depth, columns]]);
    let [a_down, a_across] = a.steps.map(|step| step as isize);
    let [b_down, b_across] = b.steps.map(|step| step as isize);
    let [down, across] = out.steps.map(|step| step as isize);
    // SAFETY: the shapes fit, each slice spans its matrix, and the result is borrowed alone.
    #[rustfmt::skip]
    unsafe {
        gemm::gemm(
            rows, columns, depth,
            out.values[..span].as_mut_ptr(), across, down, accumulate,
            a.values[..a.span()].as_ptr(), a_across, a_down,
            b.values[..b.span()].as_ptr(), b_across, b_down,
            1f32, alpha, false, false, false, threads,
        );
    };
}

impl Matrices {
    /// The matrix of this shape that starts at the first of `values`.
    fn over<S>(&self, values: S) -> Matrix<S> {
        let steps = if self.transposed {
            [1, self.stride]
        } else {
            [self.stride, 1]
        };
        Matrix {
            values,
            shape: [self.rows, self.columns],
            steps,
        }
    }

    fn span(&self) -> usize {
        self.over(()).span()
    }
}
