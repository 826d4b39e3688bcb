//! Launches the kernels of `cuda/recurrent/delta_rule.cu`.

use super::{DeltaGrads, DeltaOutputs, DeltaRule};
use crate::kernels::runtime::cuda::tensor_map::{TILE, TILE_BYTES};
use crate::kernels::runtime::cuda::{Gpu, Launch, Module};
use crate::kernels::runtime::device::empty;
use candle_core::{DType, Result, Tensor};

const MODULE: Module = module!("recurrent/delta_rule");

// These must agree with the headers in `cuda/recurrent/delta_rule`.
const CHUNK: usize = 64;
const KEY_PANELS: usize = 2;
const WARPGROUP: usize = 128;
const GATES_BYTES: usize = 5 * CHUNK * size_of::<f32>();
const CHUNK_BYTES: usize = 2 * TILE_BYTES + GATES_BYTES;
const ALIGNMENT_BYTES: usize = 1024;
const PREPARE_BYTES: usize = 4 * TILE_BYTES + GATES_BYTES + CHUNK * (CHUNK + 8) * size_of::<f32>();
const SLOT_BYTES: usize = 7 * TILE_BYTES + 2048;
const STAGING_BYTES: usize = 2 * TILE_BYTES;
const GRADIENTS_BYTES: usize = 11 * TILE_BYTES + GATES_BYTES + 7 * CHUNK * size_of::<f32>();

#[derive(Default)]
#[repr(C)]
struct DeltaArgs {
    q: u64,
    k: u64,
    v: u64,
    dout: u64,
    out: u64,
    dv: u64,
    dq: u64,
    dk: u64,
    log_decay: u64,
    beta: u64,
    dlog_decay: u64,
    dbeta: u64,
    first_state: u64,
    last_state: u64,
    dlast_state: u64,
    dfirst_state: u64,
    chunks: u64,
    states: u64,
    dstates: u64,
    writes: u64,
    dresiduals: u64,
    time: u32,
    heads: u32,
    key_heads: u32,
    key_size: u32,
    value_size: u32,
    chunk_count: u32,
    value_panels: u32,
    scale: f32,
    slots: u32,
}

impl DeltaArgs {
    /// The inputs and the sizes.
    fn new(gpu: &Gpu, call: &DeltaRule) -> Result<Self> {
        let (_, time, key_heads, key_size) = call.q.dims4()?;
        let (_, _, heads, value_size) = call.v.dims4()?;
        let room_for_slots = gpu.max_shared_bytes()? - ALIGNMENT_BYTES - STAGING_BYTES;
        Ok(Self {
            q: gpu.address(&call.q)?,
            k: gpu.address(&call.k)?,
            v: gpu.address(&call.v)?,
            log_decay: gpu.address(&call.log_decay)?,
            beta: gpu.address(&call.beta)?,
            first_state: gpu.address_or_null(call.state.as_ref())?,
            time: time as u32,
            heads: heads as u32,
            key_heads: key_heads as u32,
            key_size: key_size as u32,
            value_size: value_size as u32,
            chunk_count: time.div_ceil(CHUNK) as u32,
            value_panels: value_size.div_ceil(TILE) as u32,
            scale: (key_size as f32).sqrt().recip(),
            slots: (room_for_slots / SLOT_BYTES) as u32,
            ..Self::default()
        })
    }

    /// A launch with a block for each chunk of each head.
    fn by_chunk(&self, batch: usize, warpgroups: usize, shared_bytes: usize) -> Launch {
        Launch {
            shared_bytes: ALIGNMENT_BYTES + shared_bytes,
            ..Launch::linear(self.all_chunks(batch), warpgroups * WARPGROUP)
        }
    }

    /// A launch of this many `scans`, each with a block for each panel of each head's values.
    fn by_panel(&self, batch: usize, scans: usize) -> Launch {
        Launch {
            grid: (batch * (self.heads * self.value_panels) as usize, scans),
            block: (2 * WARPGROUP, 1),
            shared_bytes: ALIGNMENT_BYTES + STAGING_BYTES + self.slots as usize * SLOT_BYTES,
        }
    }

    fn all_chunks(&self, batch: usize) -> usize {
        batch * self.heads as usize * self.chunk_count as usize
    }
}

fn run(gpu: &Gpu, kernel: &str, dtype: DType, launch: Launch, args: &DeltaArgs) -> Result<()> {
    let name = format!("{kernel}_{}", dtype.as_str());
    // SAFETY: the tensors are dense and have the sizes that the arguments give. Their heads are
    // whole 16-byte chunks, and what is saved for each chunk has room for whole tiles.
    unsafe { gpu.launch(&MODULE, &name, launch, args) }
}

pub fn forward(gpu: &Gpu, call: &DeltaRule) -> Result<DeltaOutputs> {
    let (batch, _, heads, value_size) = call.v.dims4()?;
    let dtype = call.v.dtype();
    let device = call.v.device();
    let mut args = DeltaArgs::new(gpu, call)?;
    let outputs = DeltaOutputs {
        out: empty(call.v.shape(), dtype, device)?,
        last_state: empty(
            (batch, heads, call.q.dim(3)?, value_size),
            DType::F32,
            device,
        )?,
        chunks: empty((args.all_chunks(batch), CHUNK_BYTES), DType::U8, device)?,
    };
    args.out = gpu.address(&outputs.out)?;
    args.last_state = gpu.address(&outputs.last_state)?;
    args.chunks = gpu.address(&outputs.chunks)?;

    run(
        gpu,
        "prepare",
        dtype,
        args.by_chunk(batch, 1, PREPARE_BYTES),
        &args,
    )?;
    run(gpu, "scan", dtype, args.by_panel(batch, 1), &args)?;
    Ok(outputs)
}

pub fn backward(
    gpu: &Gpu,
    call: &DeltaRule,
    chunks: &Tensor,
    dout: &Tensor,
    dlast_state: Option<&Tensor>,
) -> Result<DeltaGrads> {
    let (batch, time, heads, _) = call.v.dims4()?;
    let dtype = call.v.dtype();
    let like = |tensor: &Tensor| empty(tensor.shape(), tensor.dtype(), tensor.device());
    let keys_of_heads = (batch, time, heads, call.q.dim(3)?);
    let grads = DeltaGrads {
        dq: empty(keys_of_heads, dtype, dout.device())?,
        dk: empty(keys_of_heads, dtype, dout.device())?,
        dv: like(&call.v)?,
        dlog_decay: like(&call.log_decay)?,
        dbeta: like(&call.beta)?,
        dstate: call.state.as_ref().map(like).transpose()?,
    };

    let inputs = DeltaArgs::new(gpu, call)?;
    let panel_bytes = inputs.all_chunks(batch) * inputs.value_panels as usize * TILE_BYTES;
    let states = gpu.scratch(KEY_PANELS * panel_bytes)?;
    let dstates = gpu.scratch(KEY_PANELS * panel_bytes)?;
    let writes = gpu.scratch(panel_bytes)?;
    let dresiduals = gpu.scratch(panel_bytes)?;
    let args = DeltaArgs {
        dout: gpu.address(dout)?,
        dq: gpu.address(&grads.dq)?,
        dk: gpu.address(&grads.dk)?,
        dv: gpu.address(&grads.dv)?,
        dlog_decay: gpu.address(&grads.dlog_decay)?,
        dbeta: gpu.address(&grads.dbeta)?,
        dlast_state: gpu.address_or_null(dlast_state)?,
        dfirst_state: gpu.address_or_null(grads.dstate.as_ref())?,
        chunks: gpu.address(chunks)?,
        states: gpu.slice_address(&states),
        dstates: gpu.slice_address(&dstates),
        writes: gpu.slice_address(&writes),
        dresiduals: gpu.slice_address(&dresiduals),
        ..inputs
    };
    run(
        gpu,
        "scans_for_backward",
        dtype,
        args.by_panel(batch, 2),
        &args,
    )?;
    run(
        gpu,
        "gradients",
        dtype,
        args.by_chunk(batch, 3, GRADIENTS_BYTES),
        &args,
    )?;
    Ok(grads)
}
