//! Sorts the tokens' picks by expert, so that each expert gets one run of rows.

use crate::kernels::runtime::capture::is_capturing;
use crate::ops::grouped::Groups;
use candle_core::{DType, Result, Tensor, bail};

/// The order of the rows that the experts take. There is one row for each pick of each token, and
/// an expert's rows keep the order of their tokens. The tensors are u32 `[rows]`.
pub struct Dispatch {
    /// The rows of each expert.
    pub groups: Groups,
    /// The token of each row.
    pub tokens: Tensor,
    /// The expert of each row.
    pub experts: Tensor,
    /// The row of each pick, token by token.
    pub rows: Tensor,
}

impl Dispatch {
    /// Sorts `picks`, which are integers `[tokens, picks]`. It waits for them to reach the host.
    pub fn new(picks: &Tensor, expert_count: usize) -> Result<Self> {
        if is_capturing() {
            bail!(
                "a mixture of experts reads its routing on the host, so its step cannot be \
                 captured; run the step as it is"
            );
        }
        let picks_per_token = picks.dim(1)?;
        let picked: Vec<u32> = picks.to_dtype(DType::U32)?.flatten_all()?.to_vec1()?;
        let mut counts = vec![0; expert_count];
        for &expert in &picked {
            let Some(count) = counts.get_mut(expert as usize) else {
                bail!("Experts: a token picks expert {expert}; there are only {expert_count}");
            };
            *count += 1;
        }

        let mut groups = Vec::new();
        let mut end = 0;
        for count in counts {
            groups.push(end..end + count);
            end += count;
        }

        let mut next_rows = Vec::from_iter(groups.iter().map(|group| group.start));
        let mut tokens = vec![0u32; picked.len()];
        let mut experts = vec![0u32; picked.len()];
        let mut rows = Vec::with_capacity(picked.len());
        for (pick, &expert) in picked.iter().enumerate() {
            let row = next_rows[expert as usize];
            next_rows[expert as usize] += 1;
            tokens[row] = (pick / picks_per_token) as u32;
            experts[row] = expert;
            rows.push(row as u32);
        }

        let device = picks.device();
        Ok(Self {
            groups: groups.into(),
            tokens: Tensor::new(tokens, device)?,
            experts: Tensor::new(experts, device)?,
            rows: Tensor::new(rows, device)?,
        })
    }
}
