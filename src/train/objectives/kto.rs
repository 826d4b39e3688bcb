//! Kahneman-Tversky optimization.

use super::packing::{PackedSequences, checksum};
use super::reference::check_reference;
use crate::data::{Rating, Sequence};
use crate::device::check;
use crate::models::Decoder;
use crate::ops::Fused;
use crate::train::loss::Loss;
use crate::train::objective::{Draw, Objective};
use candle_core::{Device, Result, Tensor};

/// KTO, which learns from [`Rating`]s. With `r` the logarithm of an answer's probability over the
/// reference's, a good answer's loss is `σ(beta · (KL − r))` and a bad one's `σ(beta · (r − KL))`.
///
/// `KL` is the whole batch's mean `r` of mismatched answers, and is at least 0. For it, each prompt
/// gets the answer of the nearest example before it in the list that has another prompt.
///
/// Its metrics are `kl`, and the mean of `beta · r` as `good_reward` and `bad_reward`.
#[derive(Clone, Debug)]
pub struct Kto {
    policy: Decoder,
    reference: Decoder,
    beta: f64,
    good_weight: f64,
    bad_weight: f64,
}

/// A rating, with the KL of its step.
#[derive(Clone, Debug)]
pub struct KtoRow {
    rating: Rating,
    /// An f32 scalar.
    kl: Tensor,
}

impl Kto {
    /// Trains `policy` against a `reference` that does not change, as [`Dpo`](super::Dpo) does.
    pub fn new(policy: &Decoder, reference: &Decoder) -> Self {
        Self {
            policy: policy.clone(),
            reference: reference.clone(),
            beta: 0.1,
            good_weight: 1.0,
            bad_weight: 1.0,
        }
    }

    setters! {
        /// The higher it is, the nearer the policy stays to the reference. The default is 0.1.
        beta: f64,
        /// The factor of a good answer's loss. Raise it if good answers are the fewer.
        good_weight: f64,
        /// The factor of a bad answer's loss.
        bad_weight: f64,
    }

    /// The prompt of `own` with the answer of `other`, as far as the model's context holds it.
    fn mismatched(&self, own: &Sequence, other: &Sequence) -> Result<Sequence> {
        let answer_start = other.prompt().len();
        let mut tokens = [own.prompt(), &other.tokens()[answer_start..]].concat();
        let mut learned = vec![false; own.prompt().len()];
        learned.extend(&other.learned()[answer_start..]);
        let max_length = self.policy.max_length().max(own.tokens().len());
        tokens.truncate(max_length);
        learned.truncate(max_length);
        Sequence::with_learned(tokens, learned)
    }

    fn estimate_kl(&self, draw: &Draw<Rating>) -> Result<Tensor> {
        let mut log_ratios = Vec::new();
        for indexes in draw.indexes.chunks(draw.micro_batch_rows) {
            let mut mismatched = Vec::new();
            for &index in indexes {
                let before = other_prompt_before(draw.all, index);
                mismatched
                    .push(self.mismatched(&draw.all[index].sequence, &draw.all[before].sequence)?);
            }
            let sequences = PackedSequences::new(&mismatched, self.policy.device())?;
            let (of_chunk, _) = sequences.log_ratios(&self.policy, &self.reference)?;
            log_ratios.push(of_chunk);
        }
        let own_mean = Tensor::fused_cat(&log_ratios, 0)?.fused_mean_all()?;
        draw.world.mean(&own_mean)?.fused_clamp(0.0, f64::INFINITY)
    }
}

impl Objective for Kto {
    type Example = Rating;
    type Row = KtoRow;

    fn describe(&self, ratings: &[Rating]) -> String {
        let of_tokens = checksum(ratings.iter().map(|rating| &rating.sequence));
        let labels = Vec::from_iter(ratings.iter().map(|rating| u8::from(rating.is_good)));
        format!(
            "KTO with beta {} and weights {} and {} on {} ratings (CRC {:08x})",
            self.beta,
            self.good_weight,
            self.bad_weight,
            ratings.len(),
            of_tokens ^ crc32fast::hash(&labels)
        )
    }

    fn prepare(&self, draw: &Draw<Rating>) -> Result<Vec<KtoRow>> {
        check::positive("Kto: beta", self.beta)?;
        check::positive("Kto: good_weight", self.good_weight)?;
        check::positive("Kto: bad_weight", self.bad_weight)?;
        check_reference("Kto", &self.policy, &self.reference)?;
        let kl = self.estimate_kl(draw)?;
        let row_of = |rating: &Rating| KtoRow {
            rating: rating.clone(),
            kl: kl.clone(),
        };
        Ok(draw.examples().map(row_of).collect())
    }

    fn loss(&self, rows: &[KtoRow]) -> Result<Loss> {
        let device = self.policy.device();
        let sequences = PackedSequences::new(rows.iter().map(|row| &row.rating.sequence), device)?;
        let (log_ratios, stream) = sequences.log_ratios(&self.policy, &self.reference)?;
        let kl = Tensor::stack(&Vec::from_iter(rows.iter().map(|row| &row.kl)), 0)?;

        let slopes = by_rating(rows, -self.beta, self.beta, device)?;
        let weights = by_rating(rows, self.good_weight, self.bad_weight, device)?;
        let losses = log_ratios
            .fused_sub(&kl)?
            .fused_mul(&slopes)?
            .fused_sigmoid()?;
        let loss = losses.fused_mul(&weights)?.fused_mean_all()?;

        let rewards = log_ratios.detach().fused_affine(self.beta, 0.0)?;
        let is_good = by_rating(rows, 1.0, 0.0, device)?;
        let is_bad = by_rating(rows, 0.0, 1.0, device)?;
        Ok(Loss::from(stream.with_side_loss(loss)?)
            .metric("kl", kl)
            .ratio("good_reward", rewards.fused_mul(&is_good)?, is_good)
            .ratio("bad_reward", rewards.fused_mul(&is_bad)?, is_bad))
    }
}

/// The index of the nearest rating before `index` that has another prompt. The list is a ring.
fn other_prompt_before(ratings: &[Rating], index: usize) -> usize {
    // The search is bounded, since all ratings may have one prompt.
    const MAX_DISTANCE: usize = 256;
    let at = |distance: usize| (index + MAX_DISTANCE * ratings.len() - distance) % ratings.len();
    let prompt = ratings[index].sequence.prompt();
    let mut earlier = (1..=MAX_DISTANCE).map(at);
    earlier
        .find(|&other| ratings[other].sequence.prompt() != prompt)
        .unwrap_or(at(1))
}

/// An f32 vector that has one number for each good row, and another for each bad one.
fn by_rating(rows: &[KtoRow], if_good: f64, if_bad: f64, device: &Device) -> Result<Tensor> {
    let number_of = |row: &KtoRow| if row.rating.is_good { if_good } else { if_bad };
    Tensor::from_iter(rows.iter().map(|row| number_of(row) as f32), device)
}
