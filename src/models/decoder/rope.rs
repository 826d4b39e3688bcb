//! The frequencies of rotary embeddings, and the ways to scale them for a longer context.

use crate::ops::rope::Rope;
use candle_core::{Device, Result, Tensor};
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
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Frequencies {
    pub theta: f64,
    /// A fully scaled frequency is divided by this.
    pub factor: f64,
    pub scaling: Scaling,
    /// Multiplies the cosines and sines.
    pub attention_factor: f64,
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
        }
    }

    /// The frequency of the pair `index` of a head's `pairs`, in radians a token.
    pub fn frequency(&self, index: f64, pairs: f64) -> f64 {
        let plain = self.theta.powf(-index / pairs);
        let share = match self.scaling {
            Scaling::Linear => 1.0,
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

    fn tables(&self, context: usize, head_size: usize, device: &Device) -> Result<Tables> {
        let pairs = head_size / 2;
        let frequencies: Vec<f64> = (0..pairs)
            .map(|index| self.frequency(index as f64, pairs as f64))
            .collect();
        let mut cos = Vec::with_capacity(context * pairs);
        let mut sin = Vec::with_capacity(context * pairs);
        for position in 0..context {
            for frequency in &frequencies {
                let angle = position as f64 * frequency;
                cos.push((self.attention_factor * angle.cos()) as f32);
                sin.push((self.attention_factor * angle.sin()) as f32);
            }
        }
        Ok(Tables {
            cos: Tensor::from_vec(cos, (context, pairs), device)?,
            sin: Tensor::from_vec(sin, (context, pairs), device)?,
        })
    }
}

impl PerLayerType<Frequencies> {
    pub fn tables(
        &self,
        context: usize,
        head_size: usize,
        device: &Device,
    ) -> Result<PerLayerType<Tables>> {
        let full = self.full.tables(context, head_size, device)?;
        if self.sliding == self.full {
            return Ok(PerLayerType::same(full));
        }
        let sliding = self.sliding.tables(context, head_size, device)?;
        Ok(PerLayerType { full, sliding })
    }
}

/// The cosines and sines of the angles, as f32 `[context, head_size / 2]`.
#[derive(Clone)]
pub struct Tables {
    pub cos: Tensor,
    pub sin: Tensor,
}

impl Tables {
    fn rope(&self) -> Rope {
        Rope::new(&self.cos, &self.sin)
    }

    fn rope_from(&self, start: usize, time: usize) -> Result<Rope> {
        let cos = self.cos.narrow(0, start, time)?;
        let sin = self.sin.narrow(0, start, time)?;
        Ok(Rope::new(&cos, &sin))
    }
}

impl PerLayerType<Tables> {
    /// The ropes for rows whose first token has the position 0.
    pub fn ropes(&self) -> PerLayerType<Rope> {
        PerLayerType {
            full: self.full.rope(),
            sliding: self.sliding.rope(),
        }
    }

    /// The ropes for rows of `time` tokens, whose first has the position `start`.
    pub fn ropes_from(&self, start: usize, time: usize) -> Result<PerLayerType<Rope>> {
        Ok(PerLayerType {
            full: self.full.rope_from(start, time)?,
            sliding: self.sliding.rope_from(start, time)?,
        })
    }

    /// The ropes for tokens that each have a position of their own.
    pub fn ropes_at(&self, positions: &Tensor) -> Result<PerLayerType<Rope>> {
        Ok(PerLayerType {
            full: self.full.rope().at(positions)?,
            sliding: self.sliding.rope().at(positions)?,
        })
    }
}
