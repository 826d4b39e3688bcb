//! Sums, products, activations and dropout of tensors of one shape.

pub mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;

pub use super::activation::{Activation, Gelu, Glu};

use super::random::Dropout;
use crate::kernels::runtime::device;
use crate::kernels::{Output, dense};
use candle_core::{Result, Tensor};

/// A backward op takes the forward op's inputs and then the output's gradient, and gives the
/// gradient of each input.
#[derive(Clone, Copy)]
pub enum Op<'a> {
    Add,
    Mul,
    MulBackward,
    Activate(Activation),
    ActivateBackward(Activation),
    Gelu(Gelu),
    GeluBackward(Gelu),
    Glu(Glu),
    GluBackward(Glu),
    Dropout(&'a Dropout),
    /// The dropout of an adapter's input, which is a matrix. It takes one random word for a square
    /// of 64×64 elements, as attention's does.
    DropoutBySquares(&'a Dropout),
}

/// Runs `op`, which gives `N` results. The inputs have one shape and dtype, in any layout, and are
/// as many as `op` takes.
pub fn map<const N: usize>(op: Op, inputs: &[&Tensor]) -> Result<[Output; N]> {
    let first = inputs[0];
    let mut dense_inputs = Vec::with_capacity(inputs.len());
    for input in inputs {
        dense_inputs.push(dense(input)?);
    }
    let mut outputs = Vec::with_capacity(N);
    for _ in 0..N {
        outputs.push(device::output_like(first, first.dtype())?);
    }
    if first.elem_count() != 0 {
        on_device!(first.device(), map(op, &dense_inputs, &mut outputs))?;
    }
    Ok(std::array::from_fn(|_| outputs.remove(0)))
}

pub fn add(a: &Tensor, b: &Tensor) -> Result<Output> {
    let [sum] = map(Op::Add, &[a, b])?;
    Ok(sum)
}
