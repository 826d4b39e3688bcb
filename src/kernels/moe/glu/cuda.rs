//! Launches the gated unit's backward of `cuda/moe/rows.cu`.

use super::GluGrads;
use crate::kernels::elementwise::pointwise::Glu;
use crate::kernels::runtime::cuda::{Gpu, Launch, Module, WARP};
use crate::kernels::runtime::device::empty;
use candle_core::{Result, Tensor};

const MODULE: Module = module!("moe/rows");
const THREADS: usize = 256;

#[repr(C)]
struct GluArgs {
    gate_up: u64,
    dhidden: u64,
    row_weights: u64,
    dgate_up: u64,
    drow_weights: u64,
    hidden: u64,
    rows: u32,
    width: u32,
}

pub fn glu_backward(
    gpu: &Gpu,
    kind: Glu,
    gate_up: &Tensor,
    row_weights: &Tensor,
    dhidden: &Tensor,
    wants_hidden: bool,
) -> Result<GluGrads> {
    let like = |tensor: &Tensor| empty(tensor.shape(), tensor.dtype(), tensor.device());
    let grads = GluGrads {
        dgate_up: like(gate_up)?,
        drow_weights: like(row_weights)?,
        hidden: wants_hidden.then(|| like(dhidden)).transpose()?,
    };
    let (rows, width) = dhidden.dims2()?;
    let args = GluArgs {
        gate_up: gpu.address(gate_up)?,
        dhidden: gpu.address(dhidden)?,
        row_weights: gpu.address(row_weights)?,
        dgate_up: gpu.address(&grads.dgate_up)?,
        drow_weights: gpu.address(&grads.drow_weights)?,
        hidden: gpu.address_or_null(grads.hidden.as_ref())?,
        rows: rows as u32,
        width: width as u32,
    };
    let unit = if kind == Glu::Swiglu {
        "swiglu"
    } else {
        "geglu"
    };
    let name = format!("{unit}_backward_{}", gate_up.dtype().as_str());
    let launch = Launch::linear(rows.div_ceil(THREADS / WARP).max(1), THREADS);
    // SAFETY: the tensors are dense and have the same rows, each of whole 16-byte chunks.
    unsafe { gpu.launch(&MODULE, &name, launch, &args) }?;
    Ok(grads)
}
