//! A causal convolution over time, with a filter for each channel.

use super::documents;
use super::fused::Fused;
use crate::autograd::recompute;
use candle_core::{DType, Result, Tensor, bail};

/// Convolves `xs`, `[batch, time, channels]`, with `weight`, `[channels, 1, taps]`, whose last tap
/// is for the present token. A token reads nothing from an earlier one of the `documents`.
///
/// `history` has the `taps - 1` inputs before the first token. This returns the result in f32, and
/// the history for the tokens that follow.
pub fn causal_conv(
    xs: &Tensor,
    weight: &Tensor,
    history: Option<&Tensor>,
    documents: Option<&Tensor>,
) -> Result<(Tensor, Tensor)> {
    let (batch, time, channels) = xs.dims3()?;
    let lag = weight.dim(2)? - 1;
    let history = match history {
        Some(history) if history.dims() == [batch, lag, channels] => history.clone(),
        Some(history) => bail!(
            "causal_conv: the state has shape {:?}; it must be [{batch}, {lag}, {channels}]",
            history.dims()
        ),
        None => Tensor::zeros((batch, lag, channels), xs.dtype(), xs.device())?,
    };
    let padded = Tensor::fused_cat(&[&history, xs], 1)?;
    let next_history = padded.narrow(1, time, lag)?.fused_contiguous()?;

    // The history belongs to the first document, whose index is 0.
    let mut padded_indices = None;
    if let Some(ids) = documents {
        let indices = documents::indices("causal_conv", ids, batch, time)?;
        padded_indices = Some(indices.pad_with_zeros(1, lag, 0)?.unsqueeze(2)?);
    }
    // Backward would otherwise keep an f32 copy of the input for each tap.
    let weight = weight.clone();
    let mut outputs = recompute(&[padded], move |inputs| {
        let sum = sum_over_taps(&inputs[0], &weight, padded_indices.as_ref())?;
        Ok(vec![sum])
    })?;
    Ok((outputs.remove(0), next_history))
}

fn sum_over_taps(padded: &Tensor, weight: &Tensor, indices: Option<&Tensor>) -> Result<Tensor> {
    let padded = padded.fused_to_dtype(DType::F32)?;
    let by_tap = weight.fused_to_dtype(DType::F32)?.squeeze(1)?.t()?;
    let lag = by_tap.dim(0)? - 1;
    let time = padded.dim(1)? - lag;

    let mut sum = padded.narrow(1, lag, time)?.fused_mul(&by_tap.get(lag)?)?;
    for tap in 0..lag {
        let mut earlier = padded.narrow(1, tap, time)?;
        if let Some(indices) = indices {
            let own = indices.narrow(1, lag, time)?;
            let is_same = indices.narrow(1, tap, time)?.eq(&own)?;
            earlier = earlier.fused_mul(&is_same.to_dtype(DType::F32)?)?;
        }
        sum = earlier.fused_mul_add(&by_tap.get(tap)?, &sum)?;
    }
    Ok(sum)
}
