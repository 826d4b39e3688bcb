//! What the objectives on pairs share.

use super::packing::checksum;
use crate::data::{Pair, Sequence};
use crate::ops::Fused;
use crate::train::loss::Loss;
use candle_core::{Result, Tensor};

/// The chosen sequences, and then the rejected ones.
pub fn sequences_of(pairs: &[Pair]) -> Vec<&Sequence> {
    let mut sequences = Vec::from_iter(pairs.iter().map(|pair| &pair.chosen));
    sequences.extend(pairs.iter().map(|pair| &pair.rejected));
    sequences
}

/// The number of pairs with their checksum, for an objective's description.
pub fn describe(pairs: &[Pair]) -> String {
    let crc = checksum(pairs.iter().flat_map(|pair| [&pair.chosen, &pair.rejected]));
    format!("{} pairs (CRC {crc:08x})", pairs.len())
}

/// The rewards of some pairs' answers.
pub struct PairRewards {
    pub chosen: Tensor,
    pub rejected: Tensor,
}

impl PairRewards {
    /// Takes a reward for each sequence, in the order of [`sequences_of`].
    pub fn new(rewards: &Tensor) -> Result<Self> {
        let count = rewards.dim(0)? / 2;
        Ok(Self {
            chosen: rewards.narrow(0, 0, count)?,
            rejected: rewards.narrow(0, count, count)?,
        })
    }

    /// The mean of `−ln σ(chosen − rejected)`, which is the Bradley-Terry loss.
    pub fn loss(&self) -> Result<Tensor> {
        // −ln σ(x) is softplus(−x), which stays finite.
        let deficits = self.rejected.fused_sub(&self.chosen)?;
        deficits.fused_softplus()?.fused_mean_all()
    }

    /// A `loss` with the metrics `accuracy` and `margin`.
    pub fn with_metrics(&self, loss: Tensor) -> Result<Loss> {
        Ok(Loss::from(loss)
            .metric("accuracy", self.chosen.gt(&self.rejected)?)
            .metric("margin", self.chosen.fused_sub(&self.rejected)?))
    }
}
