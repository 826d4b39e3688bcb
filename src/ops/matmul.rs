//! Matrix products, on candle's own, in every precision on every device.

use crate::autograd::attach;
use crate::check::Pair;
use crate::kernels::{self, Output, axpby::cast, dense};
use candle_core::{DType, Result, Tensor, bail};

/// `a.matmul(b)` that also works for bf16 on the CPU, where candle has none.
///
/// On the CPU, half types are multiplied in f32 and rounded once. Anything else goes to candle.
pub fn matmul(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    if !needs_widening(a) {
        return a.matmul(b);
    }
    Pair { op: "matmul", given: ("the right operand", b), like: ("the left one", a) }
        .same_dtype()?
        .same_device()?;
    let (dtype, saved) = (a.dtype(), [a.detach(), b.detach()]);
    let product = to_dtype(operand(a)?.matmul(&operand(b)?)?, dtype)?;
    let [product] = attach(&[Some(a), Some(b)], [Output::take(product)?], |_| {
        move |grads: &[Option<Tensor>], wanted: &[bool]| {
            let ([a, b], dy) = (&saved, operand(only(grads)?)?);
            let da = wanted[0].then(|| to_dtype(dy.matmul(&operand(b)?.t()?)?, dtype));
            let db = wanted[1].then(|| to_dtype(operand(a)?.t()?.matmul(&dy)?, dtype));
            Ok(vec![da.transpose()?, db.transpose()?])
        }
    })?;
    Ok(product)
}

/// `xs · weightᵀ + bias` over the last dimension.
pub fn linear(xs: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    let (rows, in_dim, out_dim) = check_linear(xs, weight, bias)?;
    let (dtype, in_shape) = (xs.dtype(), xs.shape().clone());
    let (x, w) = (dense(xs)?.reshape((rows, in_dim))?, dense(weight)?);
    let mut y = operand(&x)?.matmul(&operand(&w)?.t()?)?;
    if let Some(bias) = bias {
        y = y.broadcast_add(&operand(bias)?)?;
    }
    let out_shape = [&xs.dims()[..xs.rank() - 1], &[out_dim]].concat();
    let y = Output::take(to_dtype(y, dtype)?.reshape(out_shape)?)?;

    let [y] = attach(&[Some(xs), Some(weight), bias], [y], |_| {
        move |grads: &[Option<Tensor>], wanted: &[bool]| {
            let dy = operand(only(grads)?)?.reshape((rows, out_dim))?;
            let dx = wanted[0].then(|| to_dtype(dy.matmul(&operand(&w)?)?, dtype)?.reshape(&in_shape));
            let dw = wanted[1].then(|| to_dtype(dy.t()?.matmul(&operand(&x)?)?, dtype));
            // A product with ones, since candle's sums accumulate in the half type.
            let db = wanted[2].then(|| {
                let sums = match rows {
                    0 => Tensor::zeros(out_dim, dy.dtype(), dy.device())?,
                    _ => Tensor::ones((1, rows), dy.dtype(), dy.device())?.matmul(&dy)?,
                };
                to_dtype(sums, dtype)?.reshape(out_dim)
            });
            Ok(vec![dx.transpose()?, dw.transpose()?, db.transpose()?])
        }
    })?;
    Ok(y)
}

/// The rows of the input, and the layer's two widths.
fn check_linear(xs: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<(usize, usize, usize)> {
    let (op, like) = ("linear", ("the input", xs));
    kernels::check_supported(xs, "linear: the input")?;
    let (out_dim, in_dim, leading) = match (weight.dims(), xs.dims().split_last()) {
        (&[out_dim, in_dim], Some((&width, leading))) if width == in_dim => (out_dim, in_dim, leading),
        (has, _) => bail!(
            "linear: the weight has shape {has:?} and the input {:?}; they must be [out, in] and [.., in]",
            xs.dims()
        ),
    };
    Pair { op, given: ("the weight", weight), like }.same_dtype()?.same_device()?;
    if let Some(bias) = bias {
        if bias.dims() != [out_dim] {
            bail!(
                "linear: the bias has shape {:?}, but a weight of shape {:?} needs [{out_dim}]",
                bias.dims(),
                weight.dims()
            );
        }
        Pair { op, given: ("the bias", bias), like }.same_dtype()?.same_device()?;
    }
    Ok((leading.iter().product(), in_dim, out_dim))
}

fn needs_widening(tensor: &Tensor) -> bool {
    tensor.device().is_cpu() && matches!(tensor.dtype(), DType::F16 | DType::BF16)
}

/// The tensor as candle's matmul should get it.
fn operand(tensor: &Tensor) -> Result<Tensor> {
    if needs_widening(tensor) { cast(tensor, DType::F32) } else { dense(tensor) }
}

pub(super) fn to_dtype(tensor: Tensor, dtype: DType) -> Result<Tensor> {
    if tensor.dtype() == dtype { Ok(tensor) } else { cast(&tensor, dtype) }
}

/// The gradient of an op with one output, whose backward runs only if it has one.
pub(super) fn only(grads: &[Option<Tensor>]) -> Result<&Tensor> {
    match grads {
        [Some(grad)] => Ok(grad),
        _ => bail!("an op with one output was not given one gradient"),
    }
}
