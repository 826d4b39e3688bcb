//! LayerNorm and RMSNorm over the last dimension.

pub mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;

use crate::kernels::Output;
use crate::kernels::runtime::device;
use candle_core::{DType, Result, Tensor};

/// The number of f32 values that are kept for each row: the mean, rstd = 1/σ, a shift that corrects
/// the mean's rounding, and padding. The normalized value is `(x − mean) · rstd + shift`.
pub(in crate::kernels) const STATS: usize = 4;

/// `residual` has the shape and dtype of `x`. `weight` and `bias` share a dtype, which is that of
/// `x` or f32. A bias needs a weight. Both are `[width]`, or `[samples, width]` for rows that are
/// those of one sample after another.
pub struct Forward<'a> {
    pub x: &'a Tensor,
    pub residual: Option<&'a Tensor>,
    pub weight: Option<&'a Tensor>,
    pub bias: Option<&'a Tensor>,
    /// Whether the mean is subtracted, as in LayerNorm.
    pub centered: bool,
    pub eps: f32,
}

pub struct Normalized {
    pub y: Output,
    /// `x + residual`, rounded. `y` is computed from the rounded values.
    pub sum: Option<Output>,
    pub stats: Output,
}

pub fn forward(args: &Forward) -> Result<Normalized> {
    let x = args.x;
    let stats_len = rows_and_width(x).0 * STATS;
    let y = device::output_like(x, x.dtype())?;
    let mut sum = None;
    if args.residual.is_some() {
        sum = Some(device::output_like(x, x.dtype())?);
    }
    let mut out = Normalized {
        y,
        sum,
        stats: Output {
            storage: device::allocate(x.device(), DType::F32, stats_len)?,
            shape: stats_len.into(),
        },
    };
    if x.elem_count() != 0 {
        on_device!(x.device(), forward(args, &mut out))?;
    }
    Ok(out)
}

pub struct Backward<'a> {
    /// What was normalized: the sum, if there was a residual.
    pub x: &'a Tensor,
    pub dy: &'a Tensor,
    /// The gradient that reached the sum, which is added to `dx`.
    pub dsum: Option<&'a Tensor>,
    pub weight: Option<&'a Tensor>,
    pub stats: &'a Tensor,
    pub centered: bool,
    pub wants_dweight: bool,
    pub wants_dbias: bool,
}

/// The gradients of the input, and of the weight and the bias where they are wanted.
pub struct Grads<T> {
    pub dx: T,
    pub dweight: Option<T>,
    pub dbias: Option<T>,
}

pub fn backward(args: &Backward) -> Result<Grads<Tensor>> {
    let x = args.x;
    let mut grads = Grads {
        dx: device::output_like(x, x.dtype())?,
        dweight: None,
        dbias: None,
    };
    if let Some(weight) = args.weight {
        // No kernel runs for an empty input, whose sums over the rows are zeros.
        let new_sums = || {
            if x.elem_count() == 0 {
                Output::take(weight.zeros_like()?)
            } else {
                device::output_like(weight, weight.dtype())
            }
        };
        if args.wants_dweight {
            grads.dweight = Some(new_sums()?);
        }
        if args.wants_dbias {
            grads.dbias = Some(new_sums()?);
        }
    }
    if x.elem_count() != 0 {
        on_device!(x.device(), backward(args, &mut grads))?;
    }
    Ok(Grads {
        dx: grads.dx.into_tensor(),
        dweight: grads.dweight.map(Output::into_tensor),
        dbias: grads.dbias.map(Output::into_tensor),
    })
}

pub(in crate::kernels) fn rows_and_width(x: &Tensor) -> (usize, usize) {
    let width = x.dims().last().copied().unwrap_or(1);
    (x.elem_count().checked_div(width).unwrap_or(0), width)
}

/// The number of samples that have a weight of their own, or 1.
fn samples_of(weight: Option<&Tensor>) -> usize {
    weight.map_or(1, |weight| rows_and_width(weight).0)
}
