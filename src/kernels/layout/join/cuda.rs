//! Launches the kernel of `cuda/layout/join.cu`.

use super::{MAX_PARTS, PACK_BYTES};
use crate::kernels::runtime::cuda::{Gpu, Launch, Module};
use crate::kernels::runtime::device::empty;
use candle_core::{Result, Tensor};

const MODULE: Module = module!("layout/join");
const THREADS: usize = 256;

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Part {
    source: u64,
    start: u32,
    length: u32,
}

#[repr(C)]
struct JoinArgs {
    parts: [Part; MAX_PARTS],
    target: u64,
}

pub fn join_rows(gpu: &Gpu, parts: &[Tensor]) -> Result<Tensor> {
    let first = &parts[0];
    let columns = first.dim(1)?;
    let elements: usize = parts.iter().map(Tensor::elem_count).sum();
    let joined = empty((elements / columns, columns), first.dtype(), first.device())?;
    let mut args = JoinArgs {
        parts: Default::default(),
        target: gpu.address(&joined)?,
    };
    let mut start = 0;
    let mut longest = 0;
    for (index, part) in parts.iter().enumerate() {
        if part.dim(1)? != columns || part.dtype() != first.dtype() {
            candle_core::bail!("cannot join {part:?} to {first:?}, whose rows differ from its own");
        }
        let length = part.elem_count() * part.dtype().size_in_bytes() / PACK_BYTES;
        args.parts[index] = Part {
            source: gpu.address(part)?,
            start: start as u32,
            length: length as u32,
        };
        start += length;
        longest = longest.max(length);
    }
    let launch = Launch {
        grid: (longest.div_ceil(THREADS), parts.len()),
        block: (THREADS, 1),
        shared_bytes: 0,
    };
    // SAFETY: the parts are dense and in whole packs, and the result has room for them all.
    unsafe { gpu.launch(&MODULE, "join", launch, &args) }?;
    Ok(joined)
}
