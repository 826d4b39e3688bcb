//! Launches the kernels of `cuda/elementwise/pointwise.cu`, and has the arguments by which other
//! kernels take an activation or a dropout.

use super::{Activation, Gelu, Glu, Op};
use crate::kernels::Output;
use crate::kernels::elementwise::random::{Dropout, Key};
use crate::kernels::runtime::cuda::{Gpu, Launch, Module, dtype_code};
use candle_core::{Result, Tensor, bail};

const MODULE: Module = module!("elementwise/pointwise");
const THREADS: usize = 256;

/// The values of `Gelu` in `cuda/elementwise/activation.cuh`.
pub fn gelu_code(gelu: Option<Gelu>) -> u32 {
    match gelu {
        None => 0,
        Some(Gelu::Tanh) => 1,
        Some(Gelu::Erf) => 2,
    }
}

/// `Activation` in `cuda/elementwise/activation.cuh`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct ActivationArgs {
    kind: u32,
    slope: f32,
}

impl From<Activation> for ActivationArgs {
    fn from(activation: Activation) -> Self {
        let (kind, slope) = match activation {
            Activation::Identity => (0, 0.0),
            Activation::Relu(slope) => (1, slope),
            Activation::Silu => (2, 0.0),
            Activation::Sigmoid => (3, 0.0),
            Activation::Tanh => (4, 0.0),
        };
        Self { kind, slope }
    }
}

/// `Draw` in `cuda/elementwise/random.cuh`.
#[derive(Default)]
#[repr(C)]
pub struct DrawArgs {
    stream: u64,
    draw: u64,
    live: u64,
}

impl DrawArgs {
    pub fn new(gpu: &Gpu, key: &Key) -> Result<Self> {
        Ok(Self {
            stream: key.stream.0,
            draw: key.draw,
            live: gpu.address_or_null(key.live.as_ref())?,
        })
    }
}

/// `Dropout` in `cuda/elementwise/random.cuh`.
#[derive(Default)]
#[repr(C)]
pub struct DropoutArgs {
    draw: DrawArgs,
    threshold: u32,
    scale: f32,
}

impl DropoutArgs {
    pub fn new(gpu: &Gpu, dropout: Option<&Dropout>) -> Result<Self> {
        let Some(dropout) = dropout else {
            return Ok(Self::default());
        };
        Ok(Self {
            draw: DrawArgs::new(gpu, &dropout.key)?,
            threshold: dropout.threshold,
            scale: dropout.scale,
        })
    }
}

#[repr(C)]
struct PointwiseArgs {
    length: usize,
    columns: usize,
    inputs: [u64; 3],
    outputs: [u64; 2],
    dropout: DropoutArgs,
    activation: ActivationArgs,
    dtype: u32,
}

pub fn map(gpu: &Gpu, op: Op, inputs: &[Tensor], outputs: &mut [Output]) -> Result<()> {
    let (kernel, input_count, output_count) = match op {
        Op::Add => ("add", 2, 1),
        Op::Mul => ("mul", 2, 1),
        Op::MulBackward => ("mul_backward", 3, 2),
        Op::Activate(_) => ("activate", 1, 1),
        Op::ActivateBackward(_) => ("activate_backward", 2, 1),
        Op::Gelu(Gelu::Tanh) => ("gelu_tanh", 1, 1),
        Op::Gelu(Gelu::Erf) => ("gelu_erf", 1, 1),
        Op::GeluBackward(Gelu::Tanh) => ("gelu_tanh_backward", 2, 1),
        Op::GeluBackward(Gelu::Erf) => ("gelu_erf_backward", 2, 1),
        Op::Glu(Glu::Swiglu) => ("swiglu", 2, 1),
        Op::Glu(Glu::Geglu) => ("geglu", 2, 1),
        Op::GluBackward(Glu::Swiglu) => ("swiglu_backward", 3, 2),
        Op::GluBackward(Glu::Geglu) => ("geglu_backward", 3, 2),
        Op::Dropout(_) => ("dropout", 1, 1),
        Op::DropoutBySquares(_) => ("dropout_by_squares", 1, 1),
    };
    let length = inputs[0].elem_count();
    let dtype = inputs[0].dtype();
    let are_alike = inputs
        .iter()
        .all(|x| x.elem_count() == length && x.dtype() == dtype);
    if inputs.len() != input_count || outputs.len() != output_count || !are_alike {
        bail!("the kernel {kernel} cannot take {inputs:?}");
    }
    let dropout = match op {
        Op::Dropout(dropout) | Op::DropoutBySquares(dropout) => Some(dropout),
        _ => None,
    };
    let input = |i: usize| gpu.address_or_null(inputs.get(i));
    let args = PointwiseArgs {
        length,
        columns: inputs[0].dims().last().copied().unwrap_or(1),
        inputs: [input(0)?, input(1)?, input(2)?],
        outputs: [
            gpu.output_or_null(outputs.first())?,
            gpu.output_or_null(outputs.get(1))?,
        ],
        dropout: DropoutArgs::new(gpu, dropout)?,
        activation: match op {
            Op::Activate(kind) | Op::ActivateBackward(kind) => kind.into(),
            _ => ActivationArgs::default(),
        },
        dtype: dtype_code(dtype),
    };
    let blocks = (length * dtype.size_in_bytes()).div_ceil(16 * THREADS);
    // SAFETY: the tensors are dense, alike, and as many as the kernel takes.
    unsafe { gpu.launch(&MODULE, kernel, Launch::linear(blocks, THREADS), &args) }
}
