//! Launches the softmax kernel.

use super::Softmax;
use crate::kernels::attention::flash::cuda::SinkArgs;
use crate::kernels::attention::spans::cuda::VisibilityArgs;
use crate::kernels::elementwise::pointwise::cuda::DropoutArgs;
use crate::kernels::runtime::cuda::{Gpu, Launch, Module, dtype_code};
use candle_core::{Result, bail};

const MODULE: Module = module!("attention/softmax");

/// The kernels count columns in 32 bits.
const MAX_WIDTH: usize = 1 << 30;

#[derive(Default)]
#[repr(C)]
struct SoftmaxArgs {
    rows: usize,
    width: usize,
    x: u64,
    dy: u64,
    y: u64,
    dx: u64,
    dbias: u64,
    first_matrix: u32,
    first_query: u32,
    first_key: u32,
    matrix_rows: u32,
    group: u32,
    heads: u32,
    sinks: SinkArgs,
    visibility: VisibilityArgs,
    bias: u64,
    bias_strides: [usize; 4],
    dropout: DropoutArgs,
    in_dtype: u32,
    out_dtype: u32,
    is_attention: u32,
    scale: f32,
    cap: f32,
}

pub fn softmax(gpu: &Gpu, call: &Softmax) -> Result<()> {
    let (matrices, matrix_rows, width) = call.x.dims3()?;
    if width > MAX_WIDTH {
        bail!("softmax: a row has {width} elements; on a GPU the limit is 2^30");
    }
    let mut args = SoftmaxArgs {
        rows: matrices * matrix_rows,
        width,
        x: gpu.address(call.x)?,
        dy: gpu.address_or_null(call.dy)?,
        y: gpu.address_or_null(call.y)?,
        dx: gpu.address_or_null(call.dx)?,
        in_dtype: dtype_code(call.x.dtype()),
        out_dtype: dtype_code(call.y.or(call.dx).unwrap_or(call.x).dtype()),
        scale: 1.0,
        ..SoftmaxArgs::default()
    };
    let mut is_packed = width.is_multiple_of(4);
    if let Some(scores) = call.scores {
        let scoring = scores.scoring;
        args.is_attention = 1;
        args.first_matrix = scores.first_matrix.try_into()?;
        args.first_query = scores.first_query as u32;
        args.first_key = scores.first_key as u32;
        args.matrix_rows = matrix_rows as u32;
        args.group = scores.group as u32;
        args.heads = scoring.heads as u32;
        args.sinks = SinkArgs::new(gpu, scoring.sinks.as_ref())?;
        let has_masks = scores.bias.is_some() || scoring.visibility.key_mask.is_some();
        is_packed &= !has_masks && scoring.cap.is_none() && scoring.dropout.is_none();
        args.scale = scoring.scale;
        args.cap = scoring.cap.unwrap_or(0.0);
        args.visibility = VisibilityArgs::new(gpu, &scoring.visibility)?;
        args.dropout = DropoutArgs::new(gpu, scoring.dropout.as_ref())?;
        args.dbias = gpu.address_or_null(scores.dbias)?;
        if let Some(bias) = scores.bias {
            args.bias = gpu.address(bias)?;
            args.bias_strides.copy_from_slice(bias.stride());
        }
    }
    // A thread takes only the columns that it can hold, and a block has at least 128 threads.
    let held_columns = if is_packed { 16 } else { 8 };
    let threads = width.div_ceil(held_columns).next_power_of_two().min(1024);
    let block_rows = (128 / threads).max(1);
    let launch = Launch {
        grid: (args.rows.div_ceil(block_rows), 1),
        block: (threads, block_rows),
        shared_bytes: 0,
    };
    let pass = if call.dy.is_some() {
        "backward"
    } else {
        "forward"
    };
    let suffix = if is_packed { "_packed" } else { "" };
    // SAFETY: the tensors are dense and of one shape, which lies within that of the masks.
    unsafe { gpu.launch(&MODULE, &format!("{pass}{suffix}"), launch, &args) }
}
