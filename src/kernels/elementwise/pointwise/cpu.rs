//! The pointwise ops on the CPU. Inputs are widened to f32 a tile at a time, and worked on in
//! place.

use super::{Gelu, Glu, Op};
use crate::kernels::Output;
use crate::kernels::elementwise::activation::{activate, activate_backward, gelu, gelu_backward};
use crate::kernels::runtime::cpu::bands::for_each_band;
use crate::kernels::runtime::cpu::floats::{FloatsMut, TILE, tiles};
use crate::kernels::runtime::cpu::math::sigmoid;
use crate::kernels::runtime::cpu::table::reading;
use candle_core::{Result, Tensor};

pub fn map(op: Op, inputs: &[Tensor], outputs: &mut [Output]) -> Result<()> {
    let len = inputs[0].elem_count();
    let columns = inputs[0].dims().last().copied().unwrap_or(1);
    let matrix = [len / columns, columns];
    let mut targets = [None, None];
    for (target, output) in targets.iter_mut().zip(outputs) {
        *target = Some(FloatsMut::of_output(output)?);
    }
    reading([inputs.first(), inputs.get(1), inputs.get(2)], |inputs| {
        for_each_band(
            (len, 1),
            targets,
            #[inline(always)]
            |band, mut outputs| {
                let mut buffers = [[0.0; TILE]; 3];
                for tile in tiles(band.len()) {
                    let range = band.start + tile.start..band.start + tile.end;
                    for (buffer, input) in buffers.iter_mut().zip(inputs) {
                        if let Some(input) = input {
                            input.read_into(range.clone(), buffer);
                        }
                    }
                    let [a, b, c] = &mut buffers;
                    let len = tile.len();
                    let values = [&mut a[..len], &mut b[..len], &mut c[..len]];
                    let results = apply(op, matrix, range.start, values);
                    for (output, values) in outputs.iter_mut().flatten().zip(results) {
                        output.write(tile.start, values);
                    }
                }
            },
        );
        Ok(())
    })
}

/// Applies `op` in place to the inputs' elements from index `first` on, and returns the slices that
/// hold the results. `matrix` is the number of rows and the size of the last dimension.
#[inline(always)]
fn apply<'a>(
    op: Op,
    matrix: [usize; 2],
    first: usize,
    [a, b, c]: [&'a mut [f32]; 3],
) -> [&'a [f32]; 2] {
    match op {
        Op::Add => {
            for (a, b) in a.iter_mut().zip(&*b) {
                *a += b;
            }
        }
        Op::Mul => multiply(a, b),
        Op::MulBackward => {
            for ((a, b), dy) in a.iter_mut().zip(&mut *b).zip(&*c) {
                *a *= dy;
                *b *= dy;
            }
            return [b, a];
        }
        Op::Activate(kind) => activate(kind, a),
        Op::ActivateBackward(kind) => {
            activate_backward(kind, a, b);
            return [b, a];
        }
        Op::Gelu(kind) => gelu(kind, a),
        Op::GeluBackward(kind) => {
            gelu_backward(kind, a, b);
            return [b, a];
        }
        Op::Glu(Glu::Swiglu) => {
            for (gate, up) in a.iter_mut().zip(&*b) {
                *gate *= sigmoid(*gate) * up;
            }
        }
        Op::GluBackward(Glu::Swiglu) => {
            for ((gate, up), dy) in a.iter_mut().zip(&mut *b).zip(&*c) {
                let s = sigmoid(*gate);
                let dgate = dy * *up * s * (1.0 + *gate * (1.0 - s));
                let dup = dy * *gate * s;
                *gate = dgate;
                *up = dup;
            }
        }
        Op::Glu(Glu::Geglu) => {
            gelu(Gelu::Tanh, a);
            multiply(a, b);
        }
        Op::GluBackward(Glu::Geglu) => {
            multiply(b, c);
            gelu_backward(Gelu::Tanh, a, b);
            gelu(Gelu::Tanh, a);
            multiply(a, c);
            return [b, a];
        }
        Op::Dropout(dropout) => dropout.apply(first, a),
        Op::DropoutBySquares(dropout) => {
            let [_, columns] = matrix;
            let mut done = 0;
            while done < a.len() {
                let row = (first + done) / columns;
                let column = (first + done) % columns;
                let len = (columns - column).min(a.len() - done);
                dropout.apply_to_weights(matrix, [0, row, column], &mut a[done..][..len]);
                done += len;
            }
        }
    }
    [a, b]
}

#[inline(always)]
fn multiply(values: &mut [f32], factors: &[f32]) {
    for (value, factor) in values.iter_mut().zip(factors) {
        *value *= factor;
    }
}
