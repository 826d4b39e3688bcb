//! Launches the kernels of `cuda/elementwise/noise.cu`.

use super::{Floats, Integers, SHUFFLE_ROUNDS};
use crate::kernels::elementwise::pointwise::cuda::DrawArgs;
use crate::kernels::elementwise::random::Key;
use crate::kernels::runtime::cuda::{Gpu, Launch, Module, dtype_code};
use crate::kernels::runtime::device::empty;
use candle_core::{DType, Device, Result, Shape, Tensor};

const MODULE: Module = module!("elementwise/noise");
const THREADS: usize = 256;

#[repr(C)]
struct FloatArgs {
    draw: DrawArgs,
    length: usize,
    target: u64,
    dtype: u32,
    is_normal: u32,
    bounds: [f32; 2],
}

#[repr(C)]
struct IntegerArgs {
    draw: DrawArgs,
    length: usize,
    target: u64,
    start: i64,
    span: u64,
    element_bytes: u32,
    rounds: u32,
}

pub fn floats(gpu: &Gpu, key: &Key, kind: Floats, shape: Shape, dtype: DType) -> Result<Tensor> {
    let target = empty(shape, dtype, &Device::Cuda(gpu.device.clone()))?;
    let args = FloatArgs {
        draw: DrawArgs::new(gpu, key)?,
        length: target.elem_count(),
        target: gpu.address(&target)?,
        dtype: dtype_code(dtype),
        is_normal: (kind == Floats::Normal).into(),
        bounds: kind.bounds(dtype),
    };
    let launch = Launch::linear(args.length.div_ceil(2 * THREADS).max(1), THREADS);
    // SAFETY: the target has `length` elements of the dtype.
    unsafe { gpu.launch(&MODULE, "floats", launch, &args) }?;
    Ok(target)
}

pub fn integers(
    gpu: &Gpu,
    key: &Key,
    kind: Integers,
    shape: Shape,
    dtype: DType,
) -> Result<Tensor> {
    let target = empty(shape, dtype, &Device::Cuda(gpu.device.clone()))?;
    let (range, rounds) = match kind {
        Integers::Within(range) => (range, 0),
        Integers::Permutation => (0..0, SHUFFLE_ROUNDS),
    };
    let args = IntegerArgs {
        draw: DrawArgs::new(gpu, key)?,
        length: target.elem_count(),
        target: gpu.address(&target)?,
        start: range.start,
        span: range.end.abs_diff(range.start),
        element_bytes: dtype.size_in_bytes() as u32,
        rounds,
    };
    let launch = Launch::linear(args.length.div_ceil(THREADS).max(1), THREADS);
    // SAFETY: the target has `length` elements of that many bytes.
    unsafe { gpu.launch(&MODULE, "integers", launch, &args) }?;
    Ok(target)
}
