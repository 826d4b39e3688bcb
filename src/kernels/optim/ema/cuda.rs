//! Launches the kernel of `cuda/optim/ema.cu`.

use super::Averaging;
use crate::kernels::Workspace;
use crate::kernels::runtime::cuda::table::{Plan, Table};
use crate::kernels::runtime::cuda::{Gpu, Module};
use candle_core::Result;

const MODULE: Module = module!("optim/ema");

/// The elements that one block takes.
const CHUNK: usize = 8192;

#[repr(C)]
struct EmaArgs {
    table: Table,
    decision: u64,
    steps: u64,
    decay: f64,
    warms_up: u32,
}

pub fn update(gpu: &Gpu, call: &Averaging, workspace: &mut Workspace) -> Result<()> {
    let plan = Plan::new(gpu, call.rows, CHUNK)?;
    if plan.chunks == 0 {
        return Ok(());
    }
    let (table, _) = workspace.table.send(gpu, &plan, 0)?;
    let args = EmaArgs {
        table,
        decision: gpu.address_or_null(call.decision)?,
        steps: gpu.address(call.steps)?,
        decay: call.decay,
        warms_up: call.warms_up.into(),
    };
    // SAFETY: the table describes the rows, and each row has a count of steps.
    unsafe { gpu.launch(&MODULE, "ema", plan.launch(), &args) }
}
