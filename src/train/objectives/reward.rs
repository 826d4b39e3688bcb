//! The Bradley-Terry loss of a reward model.

use super::packing::PackedSequences;
use super::pairs::{PairRewards, describe, sequences_of};
use crate::data::{Pair, Sequence};
use crate::models::DecoderClassifier;
use crate::train::loss::Loss;
use crate::train::objective::{Draw, Objective};
use candle_core::{Result, bail};

/// Trains a [`DecoderClassifier`] of one label to score whole sequences, from [`Pair`]s. The loss is
/// `−ln σ(chosen score − rejected score)`.
///
/// Its metrics are the `margin` between the two, the `accuracy` with which that is above 0, and the
/// `mean_reward`.
#[derive(Clone, Debug)]
pub struct RewardModel {
    model: DecoderClassifier,
    pad_token: Option<u32>,
}

impl RewardModel {
    /// Trains `model`, which scores each sequence at its last token.
    pub fn new(model: &DecoderClassifier) -> Self {
        Self {
            model: model.clone(),
            pad_token: None,
        }
    }

    setters! {
        /// A sequence is scored at its last token that is not this one. transformers does that with
        /// the config's `pad_token_id`, which may be the token that ends each sequence.
        pad_token: Option<u32>,
    }

    fn scored_position(&self, sequence: &Sequence) -> usize {
        let mut tokens = sequence.tokens().iter();
        tokens
            .rposition(|&token| Some(token) != self.pad_token)
            .unwrap_or(0)
    }
}

impl Objective for RewardModel {
    type Example = Pair;
    type Row = Pair;

    fn describe(&self, pairs: &[Pair]) -> String {
        format!("a reward model on {}", describe(pairs))
    }

    fn prepare(&self, draw: &Draw<Pair>) -> Result<Vec<Pair>> {
        Ok(draw.examples().cloned().collect())
    }

    fn loss(&self, pairs: &[Pair]) -> Result<Loss> {
        let sequences = sequences_of(pairs);
        let row = PackedSequences::new(sequences.iter().copied(), self.model.device())?;
        let mut ends = Vec::new();
        for (start, sequence) in row.starts.iter().zip(sequences) {
            ends.push((start + self.scored_position(sequence)) as u32);
        }
        let scores = self.model.logits(&row.packed, &ends)?;
        let labels = scores.dim(1)?;
        if labels != 1 {
            bail!("RewardModel: the classifier has {labels} labels; build it with 1");
        }

        let rewards = PairRewards::new(&scores)?;
        let loss = rewards.with_metrics(rewards.loss()?)?;
        Ok(loss.metric("mean_reward", scores))
    }
}
