use super::table::with_storage;
use crate::kernels::matmul::{Matrices, Product};
use candle_core::{CpuStorage, Result, Storage, Tensor, bail};
use gemm::Parallelism;
use rayon::prelude::*;

/// The storage from the tensor's first element on.
fn values<'a>(storage: &'a Storage, tensor: &Tensor) -> Result<&'a [f32]> {
    match storage {
        Storage::Cpu(CpuStorage::F32(data)) => Ok(&data[tensor.layout().start_offset()..]),
        _ => bail!("a product on the CPU takes f32, not {tensor:?}"),
    }
}

pub fn multiply(call: &Product, [a, b, out]: [Matrices; 3]) -> Result<()> {
    let bias = call.bias.map(Tensor::to_vec1::<f32>).transpose()?;
    let guards = [call.a, call.b].map(|tensor| tensor.storage_and_layout().0);
    let (left, right) = (values(&guards[0], call.a)?, values(&guards[1], call.b)?);
    let multiply_one = |index: usize, target: &mut [f32], parallelism| {
        let target = &mut target[..out.span()];
        if let Some(bias) = &bias {
            for row in target.chunks_mut(out.stride) {
                for (value, bias) in row.iter_mut().zip(bias) {
                    *value = if call.accumulate { *value + bias } else { *bias };
                }
            }
        }
        let (left, right) =
            (&left[index * a.matrix_stride..][..a.span()], &right[index * b.matrix_stride..][..b.span()]);
        let ([a_down, a_across], [b_down, b_across]) = (a.steps(), b.steps());
        let (keep, target) = (call.accumulate || bias.is_some(), target.as_mut_ptr());
        // SAFETY: each slice spans its matrix, and the target is borrowed alone.
        #[rustfmt::skip]
        unsafe {
            gemm::gemm(
                out.rows, out.columns, a.columns,
                target, 1, out.stride as isize, keep,
                left.as_ptr(), a_across, a_down,
                right.as_ptr(), b_across, b_down,
                1f32, 1f32, false, false, false, parallelism,
            );
        };
    };
    with_storage(call.out, |storage, range| {
        let CpuStorage::F32(data) = storage else {
            bail!("a product on the CPU gives f32, not {:?}", call.out)
        };
        let targets = &mut data[range.start..];
        if out.count == 1 {
            multiply_one(0, targets, Parallelism::Rayon(0));
        } else {
            let targets = targets.par_chunks_mut(out.matrix_stride).take(out.count).enumerate();
            targets.for_each(|(index, target)| multiply_one(index, target, Parallelism::None));
        }
        Ok(())
    })
}

impl Matrices {
    /// To the next row and to the next column.
    fn steps(&self) -> [isize; 2] {
        if self.transposed { [1, self.stride as isize] } else { [self.stride as isize, 1] }
    }

    /// The elements from a matrix's first to its last. It is not empty.
    fn span(&self) -> usize {
        let [down, across] = self.steps();
        (self.rows - 1) * down as usize + (self.columns - 1) * across as usize + 1
    }
}
