//! The frequencies of rotary embeddings, and the ways to scale them for a longer context.

use std::f64::consts::TAU;

/// A value for each of transformers' two `layer_types`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PerLayerType<T> {
    /// For the blocks that attend to all earlier tokens.
    pub full: T,
    /// For the blocks that have a sliding window.
    pub sliding: T,
}

impl<T: Clone> PerLayerType<T> {
    pub fn same(value: T) -> Self {
        Self {
            full: value.clone(),
            sliding: value,
        }
    }

    pub fn of(&self, has_window: bool) -> T {
        if has_window {
            self.sliding.clone()
        } else {
            self.full.clone()
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Frequencies {
    pub theta: f64,
    /// A fully scaled frequency is divided by this.
    pub factor: f64,
    pub scaling: Scaling,
    /// Multiplies the cosines and sines.
    pub attention_factor: f64,
    /// The share of each head that is rotated.
    pub rotary_share: f64,
}

/// How much each frequency is scaled.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scaling {
    /// Every frequency is scaled fully.
    Linear,
    /// Along the ramp, the scaled share is linear in the number of turns.
    Llama3(Ramp),
    /// Along the ramp, the scaled share is linear in the frequency's index. `truncate` widens the
    /// ramp to whole indices.
    Yarn { ramp: Ramp, truncate: bool },
    /// Only this share of the frequencies turns, the fastest first, and each is scaled fully.
    Proportional { share: f64 },
}

/// The frequencies that are scaled in part, by the turns they make within the original context.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ramp {
    /// The context with which the model was pretrained, in tokens.
    pub original_context: f64,
    /// A frequency that makes fewer turns is scaled fully.
    pub slow_turns: f64,
    /// A frequency that makes more turns is not scaled.
    pub fast_turns: f64,
}

impl Frequencies {
    pub fn plain(theta: f64) -> Self {
        Self {
            theta,
            factor: 1.0,
            scaling: Scaling::Linear,
            attention_factor: 1.0,
            rotary_share: 1.0,
        }
    }

    /// The frequency of the pair `index` of a head's `pairs`, in radians a token.
    pub fn frequency(&self, index: f64, pairs: f64) -> f64 {
        let plain = self.theta.powf(-index / pairs);
        let share = match self.scaling {
            Scaling::Proportional { share } if index >= (share * pairs).floor() => return 0.0,
            Scaling::Linear | Scaling::Proportional { .. } => 1.0,
            Scaling::Llama3(ramp) => {
                let turns = ramp.original_context * plain / TAU;
                (ramp.fast_turns - turns) / (ramp.fast_turns - ramp.slow_turns)
            }
            Scaling::Yarn { ramp, truncate } => self.yarn_share(index, pairs, ramp, truncate),
        };
        // Llama 3's share is 0/0 if both ends of its ramp lie at this very frequency.
        let share = if share.is_nan() {
            1.0
        } else {
            share.clamp(0.0, 1.0)
        };
        plain * (1.0 - share) + plain / self.factor * share
    }

    /// How far the pair `index` lies along YaRN's ramp: 0 at its fast end, and 1 at its slow end.
    fn yarn_share(&self, index: f64, pairs: f64, ramp: Ramp, truncate: bool) -> f64 {
        let index_of = |turns: f64| pairs * (ramp.original_context / turns / TAU).log(self.theta);
        let mut first = index_of(ramp.fast_turns);
        let mut last = index_of(ramp.slow_turns);
        if truncate {
            first = first.floor();
            last = last.ceil();
        }
        // These limits, and the length of an empty ramp, are those of transformers.
        first = first.max(0.0);
        last = last.min(2.0 * pairs - 1.0);
        let length = if first == last { 1e-3 } else { last - first };
        (index - first) / length
    }

    /// The frequencies of the pairs that turn in a head of this size.
    pub fn of_pairs(&self, head_size: usize) -> Vec<f64> {
        let pairs = self.rotary_size(head_size) / 2;
        let frequency = |index: usize| self.frequency(index as f64, pairs as f64);
        (0..pairs).map(frequency).collect()
    }

    /// The number of a head's first elements that are rotated.
    pub fn rotary_size(&self, head_size: usize) -> usize {
        (head_size as f64 * self.rotary_share) as usize
    }
}

/// Longrope: each frequency has one divisor for short documents, and another for long ones.
#[derive(Clone, Debug, PartialEq)]
pub struct LongRope {
    /// The most tokens of a short document.
    pub short_context: usize,
    pub short_divisors: Vec<f64>,
    pub long_divisors: Vec<f64>,
}

impl LongRope {
    /// The frequencies for short documents, and those for long ones.
    pub fn short_and_long(&self, plain: &[f64]) -> [Vec<f64>; 2] {
        [&self.short_divisors, &self.long_divisors].map(|divisors| {
            let pairs = plain.iter().zip(divisors);
            pairs
                .map(|(frequency, divisor)| frequency / divisor)
                .collect()
        })
    }
}
