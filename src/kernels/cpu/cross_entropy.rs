use super::bands::for_each_band;
use super::math::exponentiate;
use super::simd::sum;
use super::table::{reading, required, writing};
use crate::kernels::cross_entropy::{Grads, Rows};
use crate::kernels::indices::IGNORED;
use candle_core::{Result, Tensor};

pub fn rows(call: &Rows) -> Result<()> {
    let ((rows, stride), targets) = (call.logits.dims2()?, call.targets.to_vec1::<u32>()?);
    let (logits, grads, factor) = match call.grads {
        Grads::None => (Some(call.logits), None, 0.0),
        Grads::InPlace(factor) => (None, Some(call.logits), factor),
        Grads::Into { out, upstream, counted } => {
            (Some(call.logits), Some(out), upstream.to_scalar::<f32>()? / counted.to_scalar::<f32>()?)
        }
    };
    reading([logits], |[logits]| {
        writing([grads, call.losses], |[grads, out]| {
            let losses = for_each_band(
                (rows, stride),
                [grads],
                #[inline(always)]
                |band, [mut grads]| {
                    let (mut values, mut losses) = (vec![0.0; call.classes], Vec::new());
                    for (index, row) in band.enumerate() {
                        let (source, start) = match logits {
                            Some(logits) => (logits, row * stride),
                            None => (required(grads.as_ref())?.as_floats(), index * stride),
                        };
                        source.read_into(start..start + call.classes, &mut values);
                        losses.push(row_loss(&mut values, targets[row], call.smoothing, factor));
                        if let Some(grads) = &mut grads {
                            grads.write(index * stride, &values);
                        }
                    }
                    Ok(losses)
                },
            );
            let losses = losses.into_iter().collect::<Result<Vec<_>>>()?.concat();
            out.into_iter().for_each(|mut out| out.write(0, &losses));
            Ok(())
        })
    })
}

/// Returns the loss, and leaves `factor` times its gradient in place of the logits.
#[inline(always)]
fn row_loss(values: &mut [f32], target: u32, smoothing: f32, factor: f32) -> f32 {
    if target == IGNORED {
        values.fill(0.0);
        return 0.0;
    }
    let (chosen, spread) = (values[target as usize], smoothing / values.len() as f32);
    let total = if smoothing == 0.0 { 0.0 } else { sum([values], |[x]| f64::from(x)) as f32 };
    let (largest, exponentials) = exponentiate(values);
    let each = factor / exponentials;
    for value in values.iter_mut() {
        *value = *value * each - factor * spread;
    }
    values[target as usize] -= factor * (1.0 - smoothing);
    exponentials.ln() + (1.0 - smoothing) * (largest - chosen) + (smoothing * largest - spread * total)
}

pub fn mean(losses: &Tensor, counted: &Tensor, mean: &Tensor) -> Result<()> {
    let total = losses.to_vec1::<f32>()?.into_iter().fold(0.0, |total, loss| total + f64::from(loss));
    let value = total / f64::from(counted.to_scalar::<f32>()?);
    writing([Some(mean)], |[mean]| required(mean).map(|mut mean| mean.write(0, &[value as f32])))
}
