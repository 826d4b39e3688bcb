//! Cross-entropy on the CPU, a row at a time in f32.

use super::{Grads, Rows, SUMMARY, Share};
use crate::kernels::index::indices::IGNORED;
use crate::kernels::runtime::cpu::bands::for_each_band;
use crate::kernels::runtime::cpu::math::exponentiate;
use crate::kernels::runtime::cpu::simd::sum;
use crate::kernels::runtime::cpu::table::{reading, required, writing};
use candle_core::{Result, Tensor};

pub fn rows(call: &Rows) -> Result<()> {
    let losses = for_each_row(
        call,
        &call.grads,
        #[inline(always)]
        |_, values, target, factor| row_loss(values, target, call.smoothing, factor),
    )?;
    store(call.losses, &losses)
}

/// Returns the loss, and leaves `factor` times its gradient in place of the logits.
#[inline(always)]
fn row_loss(values: &mut [f32], target: u32, smoothing: f32, factor: f32) -> f32 {
    if target == IGNORED {
        values.fill(0.0);
        return 0.0;
    }
    let chosen = values[target as usize];
    // The smoothed target gives every class `spread`, and its own class `kept` more.
    let kept = 1.0 - smoothing;
    let spread = smoothing / values.len() as f32;
    let total = if smoothing == 0.0 {
        0.0
    } else {
        sum([values], |[x]| f64::from(x)) as f32
    };
    let (largest, exponentials) = exponentiate(values);
    let each = factor / exponentials;
    for value in values.iter_mut() {
        *value = *value * each - factor * spread;
    }
    values[target as usize] -= factor * kept;
    let smoothed = smoothing * largest - spread * total;
    exponentials.ln() + kept * (largest - chosen) + smoothed
}

pub fn summarize(share: &Share, summaries: &Tensor) -> Result<()> {
    let rows = for_each_row(
        share.rows,
        &Grads::None,
        #[inline(always)]
        |_, values, target, _| {
            // The target of another rank is out of range here.
            let own_target = (target as usize).wrapping_sub(share.first);
            let chosen = values.get(own_target).copied().unwrap_or(0.0);
            let total = sum([values], |[x]| f64::from(x)) as f32;
            let (largest, exponentials) = exponentiate(values);
            // A share whose logits are all minus infinity must not set the row's maximum.
            let largest = if exponentials == 0.0 {
                f32::MIN
            } else {
                largest
            };
            [largest, exponentials, chosen, total]
        },
    )?;
    store(Some(summaries), rows.as_flattened())
}

/// Joins the ranks' summaries of one row into that of all its classes.
fn join<'a>(shares: impl Iterator<Item = &'a [f32; SUMMARY]> + Clone) -> [f32; SUMMARY] {
    let mut largest = f32::MIN;
    for &[own_largest, ..] in shares.clone() {
        largest = largest.max(own_largest);
    }
    let mut exponentials = 0.0;
    let mut chosen = 0.0;
    let mut total = 0.0;
    for &[own_largest, own_exponentials, own_chosen, own_total] in shares {
        exponentials += own_exponentials * (own_largest - largest).exp();
        chosen += own_chosen;
        total += own_total;
    }
    [largest, exponentials, chosen, total]
}

pub fn shared_rows(share: &Share, summaries: &Tensor) -> Result<()> {
    let call = share.rows;
    let count = call.logits.dim(0)?;
    let summaries = summaries.flatten_all()?.to_vec1::<f32>()?;
    let (summaries, _) = summaries.as_chunks::<SUMMARY>();
    let kept = 1.0 - call.smoothing;
    let spread = call.smoothing / share.all_classes as f32;
    let losses = for_each_row(
        call,
        &call.grads,
        #[inline(always)]
        |row, values, target, factor| {
            if target == IGNORED {
                values.fill(0.0);
                return 0.0;
            }
            let shares = summaries[row..].iter().step_by(count);
            let [largest, exponentials, chosen, total] = join(shares);
            // The exponentials here are relative to this rank's largest logit, not the row's.
            let (own_largest, _) = exponentiate(values);
            let each = factor / exponentials * (own_largest - largest).min(0.0).exp();
            for value in values.iter_mut() {
                *value = *value * each - factor * spread;
            }
            let own_target = (target as usize).wrapping_sub(share.first);
            if let Some(value) = values.get_mut(own_target) {
                *value -= factor * kept;
            }
            let smoothed = if call.smoothing == 0.0 {
                0.0
            } else {
                call.smoothing * largest - spread * total
            };
            exponentials.ln() + kept * (largest - chosen) + smoothed
        },
    )?;
    store(call.losses, &losses)
}

/// Returns `work(row, logits, target, factor)` for each row, where `factor` multiplies the
/// gradient. `work` leaves the gradient in place of the logits that it is given, and that is
/// written where `grads` says.
#[inline(always)]
fn for_each_row<R: Send>(
    call: &Rows,
    grads: &Grads,
    work: impl Fn(usize, &mut [f32], u32, f32) -> R + Sync,
) -> Result<Vec<R>> {
    let (rows, stride) = call.logits.dims2()?;
    let targets = call.targets.to_vec1::<u32>()?;
    // Logits that are overwritten are locked only for writing, and read through that lock.
    let (logits, grads, factors) = match *grads {
        Grads::None => (Some(call.logits), None, vec![0.0; rows]),
        Grads::InPlace(factor) => (None, Some(call.logits), vec![factor; rows]),
        Grads::Into {
            out,
            upstream,
            counted,
        } => {
            let factors = match counted {
                Some(counted) => {
                    vec![upstream.to_scalar::<f32>()? / counted.to_scalar::<f32>()?; rows]
                }
                None => upstream.flatten_all()?.to_vec1()?,
            };
            (Some(call.logits), Some(out), factors)
        }
    };
    let mut bands: Vec<Result<Vec<R>>> = Vec::new();
    reading([logits], |[logits]| {
        writing([grads], |[grads]| {
            bands = for_each_band(
                (rows, stride),
                [grads],
                #[inline(always)]
                |band, [mut grads]| {
                    let mut values = vec![0.0; call.classes];
                    let mut results = Vec::new();
                    for (index, row) in band.enumerate() {
                        let (source, start) = match logits {
                            Some(logits) => (logits, row * stride),
                            None => (required(grads.as_ref())?.as_floats(), index * stride),
                        };
                        source.read_into(start..start + call.classes, &mut values);
                        results.push(work(row, &mut values, targets[row], factors[row]));
                        if let Some(grads) = &mut grads {
                            grads.write(index * stride, &values);
                        }
                    }
                    Ok(results)
                },
            );
            Ok(())
        })
    })?;
    let mut results = Vec::with_capacity(rows);
    for band in bands {
        results.extend(band?);
    }
    Ok(results)
}

/// Writes `values` to `out`, if there is one.
fn store(out: Option<&Tensor>, values: &[f32]) -> Result<()> {
    writing([out], |[out]| {
        if let Some(mut out) = out {
            out.write(0, values);
        }
        Ok(())
    })
}

pub fn mean(losses: &Tensor, counted: &Tensor, mean: &Tensor) -> Result<()> {
    let mut total = 0.0;
    for loss in losses.to_vec1::<f32>()? {
        total += f64::from(loss);
    }
    let value = total / f64::from(counted.to_scalar::<f32>()?);
    store(Some(mean), &[value as f32])
}
