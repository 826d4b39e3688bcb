//! The pair losses on the CPU.

use super::{Kind, PairLoss};
use crate::kernels::runtime::cpu::floats::{TILE, tiles};
use crate::kernels::runtime::cpu::math::sigmoid;
use crate::kernels::runtime::cpu::simd::sum;
use crate::kernels::runtime::cpu::table::{for_each_chunk, required, writing};
use candle_core::{Result, Tensor};

/// One term of the mean, and its derivatives.
struct Term {
    value: f32,
    by_input: f32,
    by_target: f32,
}

/// The term of input `x` and target `y`. For `Nll`, `y` is 1 at the row's class and otherwise 0.
#[inline(always)]
fn term(kind: Kind, x: f32, y: f32) -> Term {
    let error = x - y;
    match kind {
        Kind::Mse => Term {
            value: error * error,
            by_input: 2.0 * error,
            by_target: -2.0 * error,
        },
        Kind::Huber(delta) => {
            let clipped = error.clamp(-delta, delta);
            Term {
                value: clipped * (error - clipped / 2.0),
                by_input: clipped,
                by_target: -clipped,
            }
        }
        Kind::Logistic => {
            // Working from the sigmoid of −|x| keeps every part finite.
            let tail = sigmoid(-x.abs());
            let linear = if x > 0.0 { x * (1.0 - y) } else { -x * y };
            Term {
                value: linear - (-tail).ln_1p(),
                by_input: if x > 0.0 { 1.0 - y - tail } else { tail - y },
                by_target: -x,
            }
        }
        Kind::L1 => {
            let sign = if error == 0.0 { 0.0 } else { error.signum() };
            Term {
                value: error.abs(),
                by_input: sign,
                by_target: -sign,
            }
        }
        Kind::Kl => {
            // A class that cannot occur adds nothing, whatever its log-probability is.
            let gap = if y == 0.0 { -1.0 } else { y.ln() - x };
            Term {
                value: y * gap,
                by_input: -y,
                by_target: gap + 1.0,
            }
        }
        Kind::Nll => Term {
            value: if y == 0.0 { 0.0 } else { -x },
            by_input: -y,
            by_target: 0.0,
        },
    }
}

/// Returns the sum of the terms, and writes those `outputs` that are there: the input's gradient, the
/// target's, and the terms. A gradient is its derivative times `factor`, and times any `upstream`.
fn run(
    loss: &PairLoss,
    factor: f32,
    upstream: Option<&Tensor>,
    outputs: [Option<&Tensor>; 3],
) -> Result<f64> {
    let (float_target, indices) = match loss.kind {
        Kind::Nll => (None, Some(loss.target.to_vec1::<u32>()?)),
        _ => (Some(&loss.target), None),
    };
    let inputs = [Some(&loss.input), float_target, upstream];
    let classes = loss.classes();
    let sums = for_each_chunk(loss.input.elem_count(), inputs, outputs, |mut chunk| {
        let [input, target, upstream] = chunk.inputs;
        let input = required(input)?;
        // Each of the first two is read into, and then overwritten by its gradient.
        let mut xs = [0.0; TILE];
        let mut ys = [0.0; TILE];
        let mut values = [0.0; TILE];
        let mut factors = [1.0; TILE];
        let mut total = 0.0;
        for tile in tiles(chunk.len) {
            input.read_into(tile.clone(), &mut xs);
            if let Some(target) = target {
                target.read_into(tile.clone(), &mut ys);
            }
            if let Some(upstream) = upstream {
                upstream.read_into(tile.clone(), &mut factors);
            }
            for (i, at) in (chunk.start + tile.start..chunk.start + tile.end).enumerate() {
                let y = match &indices {
                    Some(indices) => f32::from(indices[at / classes] as usize == at % classes),
                    None => ys[i],
                };
                let term = term(loss.kind, xs[i], y);
                values[i] = term.value;
                xs[i] = term.by_input * factor * factors[i];
                ys[i] = term.by_target * factor * factors[i];
            }
            total += sum([&values[..tile.len()]], |[value]| f64::from(value));
            for (output, values) in chunk.outputs.iter_mut().zip([&xs, &ys, &values]) {
                if let Some(output) = output {
                    output.write(tile.start, &values[..tile.len()]);
                }
            }
        }
        Ok(total)
    })?;
    let mut total = 0.0;
    for sum in sums {
        total += sum;
    }
    Ok(total)
}

pub fn forward(loss: &PairLoss, result: &Tensor) -> Result<()> {
    if !loss.is_mean {
        if result.elem_count() != 0 {
            run(loss, 0.0, None, [None, None, Some(result)])?;
        }
        return Ok(());
    }
    let value = run(loss, 0.0, None, [None; 3])? * loss.factor();
    writing([Some(result)], |[mean]| {
        required(mean)?.write(0, &[value as f32]);
        Ok(())
    })
}

pub fn backward(
    loss: &PairLoss,
    upstream: &Tensor,
    [dinput, dtarget]: [Option<&Tensor>; 2],
) -> Result<()> {
    let outputs = [dinput, dtarget, None];
    if loss.is_mean {
        let factor = upstream.to_scalar::<f32>()? * loss.factor() as f32;
        run(loss, factor, None, outputs)?;
    } else {
        run(loss, 1.0, Some(upstream), outputs)?;
    }
    Ok(())
}
