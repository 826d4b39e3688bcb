use super::table::Table;
use super::{Gpu, Module};
use crate::kernels::step::Update;
use candle_core::Result;

const MODULE: Module = module!("adam");

/// Short, so that the blocks at work at any moment cover one narrow stretch of memory.
const CHUNK: usize = 2048;

#[repr(C)]
struct AdamArgs {
    table: Table,
    coefficients: u64,
    l2_decay: u32,
}

pub fn adam(gpu: &Gpu, update: Update, l2_decay: bool, amsgrad: bool) -> Result<()> {
    let plan = super::step::plan(gpu, &update, CHUNK)?;
    if plan.chunks == 0 {
        return Ok(());
    }
    let prepared = super::step::prepare(gpu, update, &plan, 0)?;
    let args =
        AdamArgs { table: prepared.table, coefficients: prepared.coefficients, l2_decay: l2_decay.into() };
    // SAFETY: the table describes the rows, which have every column that this variant uses.
    unsafe { gpu.launch(&MODULE, if amsgrad { "amsgrad" } else { "adam" }, plan.launch(), &args) }
}
