//! The causal convolution of Gated DeltaNet, with a filter for each channel and a SiLU after it.

use super::documents;
use super::fused::Fused;
use crate::autograd::{Wanted, attach_many, recompute, span};
use crate::kernels::recurrent::causal_conv::{CausalConv, TAPS, supports};
use crate::kernels::{Output, dense};
use candle_core::{DType, Result, Tensor, bail};

/// Convolves `xs`, `[batch, time, channels]`, with `weight`, `[channels, 1, taps]`, whose last tap
/// is for the present token. A token reads nothing from an earlier one of the `documents`.
///
/// `history` has the `taps - 1` inputs before the first token. This returns the SiLU of the result
/// in parts of these `widths`, and the history for the tokens that follow.
pub fn causal_conv_silu(
    xs: &Tensor,
    weight: &Tensor,
    widths: [usize; 3],
    history: Option<&Tensor>,
    documents: Option<&Tensor>,
) -> Result<(Vec<Tensor>, Tensor)> {
    let (batch, time, channels) = xs.dims3()?;
    let taps = weight.dim(2)?;
    let lag = taps - 1;
    let mut starts = None;
    if let Some(ids) = documents {
        starts = Some(documents::boundaries("causal_conv", ids, batch, time)?);
    }

    // The history becomes the first tokens of the first document.
    let mut inputs = xs.clone();
    if let Some(history) = history {
        if history.dims() != [batch, lag, channels] {
            bail!(
                "causal_conv: the state has shape {:?}; it must be [{batch}, {lag}, {channels}]",
                history.dims()
            );
        }
        inputs = Tensor::fused_cat(&[history, xs], 1)?;
        starts = starts
            .map(|starts| starts.pad_with_zeros(1, lag, 0))
            .transpose()?;
    }
    let length = inputs.dim(1)?;
    let kept = lag.min(length);
    let next_history = pad_front(&inputs.narrow(1, length - kept, kept)?, lag - kept)?;

    let filters = weight.fused_to_dtype(DType::F32)?.squeeze(1)?;
    let mut parts = if supports(&inputs, taps, widths) {
        in_one_kernel(&inputs, &pad_front(&filters, TAPS - taps)?, starts, widths)?
    } else {
        tap_by_tap(&inputs, &filters, starts)?.fused_split(&widths, 2)?
    };
    for part in &mut parts {
        *part = part.narrow(1, length - time, time)?.fused_contiguous()?;
    }
    Ok((parts, next_history))
}

/// A copy of the tensor with `count` zeros in front of dimension 1.
fn pad_front(xs: &Tensor, count: usize) -> Result<Tensor> {
    let mut shape = xs.dims().to_vec();
    shape[1] = count;
    Tensor::fused_cat(&[&Tensor::zeros(shape, xs.dtype(), xs.device())?, xs], 1)
}

fn in_one_kernel(
    xs: &Tensor,
    filters: &Tensor,
    starts: Option<Tensor>,
    widths: [usize; 3],
) -> Result<Vec<Tensor>> {
    let _span = span("causal convolution", xs);
    let call = CausalConv {
        x: dense(xs)?,
        weight: dense(filters)?,
        starts: starts.as_ref().map(dense).transpose()?,
        widths,
    };
    let parts = call.forward()?.into_iter().map(Output::take);
    let parts = parts.collect::<Result<_>>()?;

    let backward = move |grads: &[Option<Tensor>], wanted: &Wanted| {
        let (batch, time, _) = call.x.dims3()?;
        let mut dparts = Vec::new();
        for (grad, width) in grads.iter().zip(widths) {
            dparts.push(match grad {
                Some(grad) => dense(grad)?,
                None => Tensor::zeros((batch, time, width), call.x.dtype(), call.x.device())?,
            });
        }
        let (dx, dfilters) = call.backward(&dparts, wanted[1])?;
        Ok(vec![Some(dx), dfilters])
    };
    attach_many(&[Some(xs), Some(filters)], &[xs, filters], parts, backward)
}

/// The same result from elementwise ops in f32, before it is cut into parts.
fn tap_by_tap(xs: &Tensor, filters: &Tensor, starts: Option<Tensor>) -> Result<Tensor> {
    let lag = filters.dim(1)? - 1;
    // Each token gets the number of its document within the row.
    let mut padded_numbers = None;
    if let Some(starts) = starts {
        let numbers = starts.to_dtype(DType::F32)?.fused_cumsum(1)?;
        padded_numbers = Some(pad_front(&numbers, lag)?.unsqueeze(2)?);
    }
    // Backward would otherwise keep an f32 copy of the input for each tap.
    let mut outputs = recompute(&[xs.clone(), filters.clone()], move |inputs| {
        let padded = pad_front(&inputs[0].fused_to_dtype(DType::F32)?, lag)?;
        let sum = sum_over_taps(&padded, &inputs[1].t()?, padded_numbers.as_ref())?;
        Ok(vec![sum.fused_silu()?.fused_to_dtype(inputs[0].dtype())?])
    })?;
    Ok(outputs.remove(0))
}

fn sum_over_taps(padded: &Tensor, by_tap: &Tensor, numbers: Option<&Tensor>) -> Result<Tensor> {
    let lag = by_tap.dim(0)? - 1;
    let time = padded.dim(1)? - lag;

    let mut sum = padded.narrow(1, lag, time)?.fused_mul(&by_tap.get(lag)?)?;
    for tap in 0..lag {
        let mut earlier = padded.narrow(1, tap, time)?;
        if let Some(numbers) = numbers {
            let own = numbers.narrow(1, lag, time)?;
            let is_same = numbers.narrow(1, tap, time)?.eq(&own)?;
            earlier = earlier.fused_mul(&is_same.to_dtype(DType::F32)?)?;
        }
        sum = earlier.fused_mul_add(&by_tap.get(tap)?, &sum)?;
    }
    Ok(sum)
}
