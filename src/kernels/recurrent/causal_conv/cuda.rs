//! Launches the kernels of `cuda/recurrent/causal_conv.cu`.

use super::{CausalConv, OWN_CHANNELS, TAPS};
use crate::kernels::layout::broadcast::sum_to;
use crate::kernels::runtime::cuda::{Gpu, Launch, Module, dtype_code};
use crate::kernels::runtime::device::empty;
use candle_core::{DType, Result, Tensor};

const MODULE: Module = module!("recurrent/causal_conv");

// These must agree with the kernels.
const THREADS: usize = 128;
const FORWARD_RUN: usize = 37;
const BACKWARD_RUN: usize = 34;

#[derive(Default)]
#[repr(C)]
struct ConvArgs {
    x: u64,
    dx: u64,
    weight: u64,
    dweights: u64,
    starts: u64,
    parts: [u64; 3],
    part_ends: [u32; 3],
    channels: u32,
    time: u32,
    runs: u32,
    dtype: u32,
}

impl ConvArgs {
    fn new(gpu: &Gpu, call: &CausalConv, parts: &[Tensor], run_length: usize) -> Result<Self> {
        let time = call.x.dim(1)?;
        let mut args = Self {
            x: gpu.address(&call.x)?,
            weight: gpu.address(&call.weight)?,
            starts: gpu.address_or_null(call.starts.as_ref())?,
            time: time as u32,
            runs: time.div_ceil(run_length) as u32,
            dtype: dtype_code(call.x.dtype()),
            ..Self::default()
        };
        for (index, part) in parts.iter().enumerate() {
            args.channels += call.widths[index] as u32;
            args.parts[index] = gpu.address(part)?;
            args.part_ends[index] = args.channels;
        }
        Ok(args)
    }

    fn run(&self, gpu: &Gpu, kernel: &str, batch: usize) -> Result<()> {
        let blocks_across = (self.channels as usize).div_ceil(THREADS * OWN_CHANNELS);
        let launch = Launch {
            grid: (batch * self.runs as usize, blocks_across),
            ..Launch::linear(1, THREADS)
        };
        // SAFETY: the tensors are dense and have the sizes that the arguments give. A thread's
        // channels lie within one part.
        unsafe { gpu.launch(&MODULE, kernel, launch, self) }
    }
}

pub fn forward(gpu: &Gpu, call: &CausalConv) -> Result<Vec<Tensor>> {
    let (batch, time, _) = call.x.dims3()?;
    let mut parts = Vec::new();
    for width in call.widths {
        parts.push(empty(
            (batch, time, width),
            call.x.dtype(),
            call.x.device(),
        )?);
    }
    ConvArgs::new(gpu, call, &parts, FORWARD_RUN)?.run(gpu, "forward", batch)?;
    Ok(parts)
}

pub fn backward(
    gpu: &Gpu,
    call: &CausalConv,
    dparts: &[Tensor],
    wants_weight: bool,
) -> Result<(Tensor, Option<Tensor>)> {
    let (batch, _, channels) = call.x.dims3()?;
    let device = call.x.device();
    let mut args = ConvArgs::new(gpu, call, dparts, BACKWARD_RUN)?;
    let dx = empty(call.x.shape(), call.x.dtype(), device)?;
    let of_runs = (batch * args.runs as usize, channels, TAPS);
    let dweights = wants_weight
        .then(|| empty(of_runs, DType::F32, device))
        .transpose()?;
    args.dx = gpu.address(&dx)?;
    args.dweights = gpu.address_or_null(dweights.as_ref())?;
    args.run(gpu, "backward", batch)?;

    let dweight = dweights.map(|of_runs| sum_to(&of_runs, call.weight.shape()));
    Ok((dx, dweight.transpose()?))
}
