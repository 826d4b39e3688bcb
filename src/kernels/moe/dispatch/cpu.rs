//! A counting sort of the picks on the CPU.

use super::Dispatch;
use candle_core::{Device, Result, Tensor};

pub fn dispatch(picked: &Tensor, expert_count: usize) -> Result<Dispatch> {
    let picks_per_token = picked.dim(1)?;
    let expert_of_picks: Vec<u32> = picked.flatten_all()?.to_vec1()?;
    let mut offsets = vec![0u32; expert_count + 1];
    for &expert in &expert_of_picks {
        offsets[expert as usize + 1] += 1;
    }
    for expert in 0..expert_count {
        offsets[expert + 1] += offsets[expert];
    }

    let row_count = expert_of_picks.len();
    let mut next_rows = offsets.clone();
    let mut rows = Vec::with_capacity(row_count);
    let mut picks = vec![0u32; row_count];
    let mut tokens = vec![0u32; row_count];
    let mut experts = vec![0u32; row_count];
    for (pick, &expert) in expert_of_picks.iter().enumerate() {
        let row = next_rows[expert as usize];
        next_rows[expert as usize] += 1;
        rows.push(row);
        picks[row as usize] = pick as u32;
        tokens[row as usize] = (pick / picks_per_token) as u32;
        experts[row as usize] = expert;
    }

    Ok(Dispatch {
        rows: Tensor::from_vec(rows, picked.shape(), &Device::Cpu)?,
        picks: Tensor::new(picks, &Device::Cpu)?,
        tokens: Tensor::new(tokens, &Device::Cpu)?,
        experts: Tensor::new(experts, &Device::Cpu)?,
        offsets: Tensor::new(offsets, &Device::Cpu)?,
        #[cfg(feature = "cuda")]
        schedule: None,
    })
}
