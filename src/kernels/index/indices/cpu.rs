//! Checks indices on the CPU, before the work that uses them.

use super::{Checked, IGNORED, Range};
use candle_core::{DType, Device, Result, Tensor};

pub fn with_checked<R>(
    indices: &Tensor,
    range: Range,
    _: Checked,
    work: impl FnOnce(Checked) -> Result<R>,
) -> Result<R> {
    // The usual case needs no conversion, and its check vectorises.
    if indices.dtype() == DType::U32 && range.ignored.is_none() {
        let given = indices.to_vec1::<u32>()?;
        if (given.iter().fold(0, |a, &b| a.max(b)) as usize) < range.limit {
            let counted = given.len();
            return work(on_cpu(given, counted)?);
        }
    }
    let given = indices.to_dtype(DType::I64)?.to_vec1::<i64>()?;
    let mut checked = Vec::with_capacity(given.len());
    let mut counted = 0usize;
    for (position, index) in given.into_iter().enumerate() {
        if Some(index) == range.ignored {
            checked.push(IGNORED);
        } else if (0..range.limit as i64).contains(&index) {
            checked.push(index as u32);
            counted += 1;
        } else {
            return Err(range.error(position, index));
        }
    }
    work(on_cpu(checked, counted)?)
}

fn on_cpu(indices: Vec<u32>, counted: usize) -> Result<Checked> {
    let len = indices.len();
    Ok(Checked {
        indices: Tensor::from_vec(indices, len, &Device::Cpu)?,
        counted: Tensor::new(counted.max(1) as f32, &Device::Cpu)?,
    })
}
