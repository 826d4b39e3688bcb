//! Matrix products that accumulate in f32. A GPU runs them on cuBLASLt, and the CPU on the `gemm`
//! crate.

pub mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;
#[cfg(feature = "cuda")]
mod faults;
#[cfg(feature = "cuda")]
mod heuristic;
#[cfg(feature = "cuda")]
mod problem;

use super::scale::Scale;
use crate::kernels::dense;
use crate::kernels::elementwise::axpby::{cast, copy_into};
use crate::kernels::runtime::device::empty;
use candle_core::{DType, Device, Result, Tensor, bail};

/// Some releases of cuBLASLt fail past 65,535 matrices.
const MAX_BATCH: usize = 1 << 15;

/// `out = a·b`, plus a bias for each column. With `accumulate`, what `out` held is added too.
///
/// The tensors are all matrices, or all batches of matrices. `a` and `b` have one dtype, and
/// contiguous rows or columns. `out` has contiguous rows and a storage of its own, and either their
/// dtype or f32.
pub struct Product<'a> {
    pub a: &'a Tensor,
    pub b: &'a Tensor,
    pub bias: Option<&'a Tensor>,
    pub accumulate: bool,
    pub out: &'a Tensor,
}

/// The tensor as products take it: dense, and on the CPU in f32.
pub fn operand(tensor: &Tensor) -> Result<Tensor> {
    if tensor.device().is_cpu() && tensor.dtype() != DType::F32 {
        cast(tensor, DType::F32)
    } else {
        dense(tensor)
    }
}

/// `a·b + bias` of [`operand`]s, as a new tensor of `dtype`.
pub fn product(a: &Tensor, b: &Tensor, bias: Option<&Tensor>, dtype: DType) -> Result<Tensor> {
    let shape = [&a.dims()[..a.rank() - 1], &b.dims()[b.rank() - 1..]].concat();
    let out = empty(shape, result_dtype(dtype, a.device()), a.device())?;
    let call = Product {
        a,
        b,
        bias,
        accumulate: false,
        out: &out,
    };
    call.run()?;
    narrowed(out, dtype)
}

/// Writes `a · b` to `out`, or with `accumulate` adds it.
pub fn multiply(a: &Tensor, b: &Tensor, out: &Tensor, accumulate: bool) -> Result<()> {
    Product {
        a,
        b,
        bias: None,
        accumulate,
        out,
    }
    .run()
}

/// The dtype that [`operand`] gives a tensor of `dtype`, which is also that of a product's result.
pub fn result_dtype(dtype: DType, device: &Device) -> DType {
    if device.is_cpu() { DType::F32 } else { dtype }
}

/// `out = scale · a·b` of [`operand`]s, rounded once.
pub fn scaled_product_into(out: &Tensor, a: &Tensor, b: &Tensor, scale: f64) -> Result<()> {
    let call = Product {
        a,
        b,
        bias: None,
        accumulate: false,
        out,
    };
    call.run_scaled(Scaling {
        alpha: scale as f32,
        fp8: None,
    })
}

/// The factors by which `a·b` is multiplied.
#[derive(Clone, Copy)]
pub struct Scaling<'a> {
    pub alpha: f32,
    /// The scales of `a` and `b`, if they are in FP8 on a GPU.
    #[cfg_attr(not(feature = "cuda"), expect(dead_code))]
    pub fp8: Option<[&'a Scale; 2]>,
}

impl Scaling<'_> {
    pub const NONE: Self = Self {
        alpha: 1.0,
        fp8: None,
    };
}

/// Rounds a result that was computed from [`operand`]s back to the `dtype` that they came from.
pub fn narrowed(result: Tensor, dtype: DType) -> Result<Tensor> {
    if result.dtype() == dtype {
        Ok(result)
    } else {
        cast(&result, dtype)
    }
}

/// Returns `gelu(a·b + bias)` in GELU's tanh form, and `a·b + bias`, if one kernel can give both.
///
/// Only bf16 uses that kernel, since cuBLASLt's tanh is too coarse for the other dtypes.
#[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
pub fn product_with_gelu(a: &Tensor, b: &Tensor, bias: &Tensor) -> Result<Option<[Tensor; 2]>> {
    let (rows, depth) = a.dims2()?;
    let columns = b.dims2()?.1;
    let suits = a.dtype() == DType::BF16
        && rows * depth * columns > 0
        && depth.is_multiple_of(8)
        && columns.is_multiple_of(8);
    match a.device() {
        #[cfg(feature = "cuda")]
        Device::Cuda(gpu) if suits => {
            let gpu = crate::kernels::runtime::cuda::Gpu::new(gpu);
            let out = empty((rows, columns), a.dtype(), a.device())?;
            let before_gelu = empty((rows, columns), a.dtype(), a.device())?;
            let call = Product {
                a,
                b,
                bias: Some(bias),
                accumulate: false,
                out: &out,
            };
            let has_run = cuda::multiply_with_gelu(&gpu, &call, call.shapes()?, &before_gelu)?;
            Ok(has_run.then_some([out, before_gelu]))
        }
        _ => Ok(None),
    }
}

impl Product<'_> {
    pub fn run(&self) -> Result<()> {
        self.run_scaled(Scaling::NONE)
    }

    /// Multiplies `a` and `b` in FP8, each with its depth contiguous. A product that has a bias
    /// must not also accumulate.
    pub fn run_in_fp8(&self, a_scale: &Scale, b_scale: &Scale) -> Result<()> {
        let scaling = Scaling {
            alpha: 1.0,
            fp8: Some([a_scale, b_scale]),
        };
        // cuBLASLt takes no f32 bias with FP8 operands, so the product is added to the bias.
        if let Some(bias) = self.bias
            && bias.dtype() == DType::F32
        {
            self.fill_rows_with(bias)?;
            let onto_bias = Product {
                bias: None,
                accumulate: true,
                ..*self
            };
            return onto_bias.run_scaled(scaling);
        }
        self.run_scaled(scaling)
    }

    fn run_scaled(&self, scaling: Scaling) -> Result<()> {
        let shapes = self.shapes()?;
        if self.out.elem_count() == 0 {
            return Ok(());
        }
        // The libraries take no empty sums.
        if shapes.a.columns == 0 {
            if self.accumulate {
                return Ok(());
            }
            return match self.bias {
                Some(bias) => self.fill_rows_with(bias),
                None => self.out.zero_set(),
            };
        }
        let count = shapes.out.count;
        if count <= MAX_BATCH {
            return on_device!(self.out.device(), multiply(self, shapes, scaling));
        }
        for start in (0..count).step_by(MAX_BATCH) {
            let len = MAX_BATCH.min(count - start);
            let part = Product {
                a: &self.a.narrow(0, start, len)?,
                b: &self.b.narrow(0, start, len)?,
                out: &self.out.narrow(0, start, len)?,
                ..*self
            };
            part.run_scaled(scaling)?;
        }
        Ok(())
    }

    fn fill_rows_with(&self, bias: &Tensor) -> Result<()> {
        let rows = dense(&bias.broadcast_as(self.out.shape())?)?;
        copy_into(self.out, &rows)
    }

    /// Checks that the tensors fit together, which the back ends' unsafe calls rely on.
    fn shapes(&self) -> Result<Shapes> {
        let a = Matrices::of(self.a)?;
        let b = Matrices::of(self.b)?;
        let out = Matrices::of(self.out)?;
        let fits = a.count == out.count
            && b.count == out.count
            && a.rows == out.rows
            && a.columns == b.rows
            && b.columns == out.columns
            && !out.transposed
            && self.bias.is_none_or(|bias| bias.dims() == [out.columns]);
        if !fits {
            bail!(
                "a product's tensors do not fit: {:?}, {:?} and {:?}",
                self.a,
                self.b,
                self.out
            );
        }
        Ok(Shapes { a, b, out })
    }
}

/// The three tensors of a product that has been checked.
#[derive(Clone, Copy)]
pub struct Shapes {
    a: Matrices,
    b: Matrices,
    out: Matrices,
}

/// How a batch of matrices lies in memory, in the terms of BLAS.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Matrices {
    pub count: usize,
    pub rows: usize,
    pub columns: usize,
    /// Whether columns are contiguous, and not rows.
    pub transposed: bool,
    /// The elements from one contiguous row or column to the next.
    pub stride: usize,
    /// The elements from one matrix to the next.
    pub matrix_stride: usize,
}

impl Matrices {
    fn of(tensor: &Tensor) -> Result<Self> {
        let (count, matrix_stride) = match tensor.rank() {
            2 => (1, 0),
            3 => (tensor.dims()[0], tensor.stride()[0]),
            _ => bail!("{tensor:?} is not a matrix or a batch of them"),
        };
        let row_axis = tensor.rank() - 2;
        let column_axis = tensor.rank() - 1;
        let (transposed, stride) = if let Some(stride) = line_stride(tensor, column_axis, row_axis)
        {
            (false, stride)
        } else if let Some(stride) = line_stride(tensor, row_axis, column_axis) {
            (true, stride)
        } else {
            bail!("{tensor:?} has neither contiguous rows nor contiguous columns");
        };
        Ok(Self {
            count,
            rows: tensor.dims()[row_axis],
            columns: tensor.dims()[column_axis],
            transposed,
            stride,
            matrix_stride,
        })
    }
}

/// The stride along `outer_axis`, if the lines along `inner_axis` are contiguous and do not
/// overlap.
fn line_stride(tensor: &Tensor, inner_axis: usize, outer_axis: usize) -> Option<usize> {
    let line_len = tensor.dims()[inner_axis];
    let lines = tensor.dims()[outer_axis];
    // The stride of a dimension of 1 means nothing.
    let stride = if lines <= 1 {
        line_len
    } else {
        tensor.stride()[outer_axis]
    };
    let is_contiguous = line_len == 1 || tensor.stride()[inner_axis] == 1;
    let is_empty = line_len * lines == 0;
    (is_empty || (is_contiguous && stride >= line_len)).then_some(stride)
}
