//! Compares a fused op with the same function written in candle's own ops, in f64 on the CPU.

use crate::support::*;
use anyhow::Result;
use candle_core::{D, DType, Device, Tensor, Var};

pub trait Function: Fn(&[Tensor]) -> candle_core::Result<Tensor> {}
impl<F: Fn(&[Tensor]) -> candle_core::Result<Tensor>> Function for F {}

pub fn wide(tensor: &Tensor) -> candle_core::Result<Tensor> {
    tensor.detach().to_device(&Device::Cpu)?.to_dtype(DType::F64)
}

/// The result and each input's gradient, for a gradient that every dtype holds exactly.
fn evaluate(inputs: &[Tensor], function: &impl Function) -> Result<Vec<Vec<f64>>> {
    let vars =
        inputs.iter().map(|input| Ok(Var::from_tensor(input)?.into_inner())).collect::<Result<Vec<_>>>()?;
    let y = function(&vars)?;
    let dy: Vec<_> = noise(y.elem_count(), 99).iter().map(|x| ((x * 8.0).floor() + 0.5) / 8.0).collect();
    let grads = (&y * tensor(&dy, y.dtype(), y.device())?.reshape(y.shape())?)?.backward()?;
    Ok([values(&y)].into_iter().chain(vars.iter().map(|var| values(grad(&grads, var)))).collect())
}

/// Sums cancel, so the absolute slack is the dtype's relative one times the size of the values.
pub fn compare(what: &str, inputs: &[Tensor], ours: impl Function, reference: impl Function) -> Result<()> {
    let expected = evaluate(&inputs.iter().map(wide).collect::<Result<Vec<_>, _>>()?, &reference)?;
    let (actual, dtype) = (evaluate(inputs, &ours)?, inputs[0].dtype());
    for (index, (actual, expected)) in actual.iter().zip(&expected).enumerate() {
        let ((relative, absolute), largest) =
            (tolerance(dtype), expected.iter().fold(0f64, |largest, x| largest.max(x.abs())));
        let slack = absolute + relative * largest * if dtype == DType::BF16 { 0.5 } else { 1.0 };
        assert_within(actual, expected, (relative, slack), &format!("{what}, {dtype:?}, result {index}"));
    }
    assert!(evaluate(inputs, &ours)? == actual, "{what}: a second run gave other bits");
    Ok(())
}

pub fn inputs(shapes: &[&[usize]], spread: f64, dtype: DType, device: &Device) -> Result<Vec<Tensor>> {
    let make = |(shape, seed): (&&[usize], u64)| {
        (random(shape, seed, DType::F64, &Device::Cpu)? * spread)?
            .to_dtype(dtype)?
            .to_device(device)
            .map_err(Into::into)
    };
    shapes.iter().zip(1..).map(make).collect()
}

/// Over the scores where `keep` is 1; a row with none gives zeros.
pub fn masked_softmax(scores: &Tensor, keep: &Tensor) -> candle_core::Result<Tensor> {
    let weights = scores.exp()?.broadcast_mul(keep)?;
    weights.broadcast_div(&(weights.sum_keepdim(D::Minus1)? + 1e-100)?)
}
