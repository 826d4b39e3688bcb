//! Direct preference optimization.

use super::packing::PackedSequences;
use super::pairs::{PairRewards, describe, sequences_of};
use super::reference::check_reference;
use crate::data::Pair;
use crate::device::check;
use crate::models::Decoder;
use crate::ops::Fused;
use crate::train::loss::Loss;
use crate::train::objective::{Draw, Objective};
use candle_core::Result;

/// DPO, which learns from [`Pair`]s. An answer's reward is `beta` times the logarithm of its
/// probability over the reference's, and the loss is `−ln σ(chosen reward − rejected reward)`.
///
/// Its metrics are `chosen_reward`, `rejected_reward`, their `margin`, and the `accuracy` with which
/// that is above 0.
#[derive(Clone, Debug)]
pub struct Dpo {
    policy: Decoder,
    reference: Decoder,
    beta: f64,
}

impl Dpo {
    /// Trains `policy` against a `reference` that does not change: a copy of it, or the
    /// [base](crate::lora::Lora::base) of its adapters.
    pub fn new(policy: &Decoder, reference: &Decoder) -> Self {
        Self {
            policy: policy.clone(),
            reference: reference.clone(),
            beta: 0.1,
        }
    }

    setters! {
        /// The higher it is, the nearer the policy stays to the reference. The default is 0.1.
        beta: f64,
    }
}

impl Objective for Dpo {
    type Example = Pair;
    type Row = Pair;

    fn describe(&self, pairs: &[Pair]) -> String {
        format!("DPO with beta {} on {}", self.beta, describe(pairs))
    }

    fn prepare(&self, draw: &Draw<Pair>) -> Result<Vec<Pair>> {
        check::positive("Dpo: beta", self.beta)?;
        check_reference("Dpo", &self.policy, &self.reference)?;
        Ok(draw.examples().cloned().collect())
    }

    fn loss(&self, pairs: &[Pair]) -> Result<Loss> {
        let sequences = PackedSequences::new(sequences_of(pairs), self.policy.device())?;
        let (log_ratios, stream) = sequences.log_ratios(&self.policy, &self.reference)?;
        let rewards = PairRewards::new(&log_ratios.fused_affine(self.beta, 0.0)?)?;
        let loss = rewards.with_metrics(stream.with_side_loss(rewards.loss()?)?)?;
        Ok(loss
            .metric("chosen_reward", rewards.chosen)
            .metric("rejected_reward", rewards.rejected))
    }
}
