use super::pointwise::DropoutArgs;
use super::{Gpu, Launch, Module, dtype_code};
use crate::kernels::softmax::Softmax;
use candle_core::Result;

const MODULE: Module = module!("softmax");

#[repr(C)]
struct SoftmaxArgs {
    rows: usize,
    width: usize,
    /// x, dy, y and dx.
    tensors: [u64; 4],
    first_matrix: usize,
    first_query: usize,
    block_queries: usize,
    heads: usize,
    queries: usize,
    keys: usize,
    key_mask: u64,
    bias: u64,
    bias_strides: [usize; 4],
    dropout: DropoutArgs,
    in_dtype: u32,
    out_dtype: u32,
    causal: u32,
    scale: f32,
}

pub fn softmax(gpu: &Gpu, call: &Softmax) -> Result<()> {
    let (scoring, (matrices, block_queries, width)) = (call.scoring, call.x.dims3()?);
    let [_, heads, queries, keys] = scoring.shape;
    let args = SoftmaxArgs {
        rows: matrices * block_queries,
        width,
        tensors: [
            gpu.address(call.x)?,
            gpu.address_or_null(call.dy)?,
            gpu.address_or_null(call.y)?,
            gpu.address_or_null(call.dx)?,
        ],
        first_matrix: call.first.0,
        first_query: call.first.1,
        block_queries,
        heads,
        queries,
        keys,
        key_mask: gpu.address_or_null(scoring.key_mask.as_ref())?,
        bias: gpu.address_or_null(scoring.bias.as_ref())?,
        bias_strides: std::array::from_fn(|i| scoring.bias.as_ref().map_or(0, |bias| bias.stride()[i])),
        dropout: DropoutArgs::new(gpu, scoring.dropout.as_ref())?,
        in_dtype: dtype_code(call.x.dtype()),
        out_dtype: dtype_code(call.y.or(call.dx).unwrap_or(call.x).dtype()),
        causal: scoring.causal.into(),
        scale: scoring.scale,
    };
    let threads = width.div_ceil(16).next_power_of_two().min(1024);
    let block_rows = (128 / threads).max(1);
    let launch =
        Launch { grid: (args.rows.div_ceil(block_rows), 1), block: (threads, block_rows), shared_bytes: 0 };
    // SAFETY: the four tensors are contiguous and of one shape, which lies within that of the masks.
    unsafe { gpu.launch(&MODULE, "softmax", launch, &args) }
}
