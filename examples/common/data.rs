//! What a run learns from, and a token sequence as that.

use anyhow::{Result, ensure};
use candle_core::{Device, Tensor};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use std::ops::Range;

/// Tokens and the token that follows each, or images and their classes.
pub struct Batch {
    pub inputs: Tensor,
    pub targets: Tensor,
    pub packing: Option<Packing>,
}

/// What goes with rows that hold several documents.
pub struct Packing {
    pub positions: Tensor,
    pub documents: Tensor,
    /// The number of targets that are not ignored.
    pub targets_by_row: Vec<usize>,
}

impl Batch {
    /// The number of terms that its loss is the mean of.
    pub fn counted(&self) -> usize {
        self.packing.as_ref().map_or(self.targets.elem_count(), |packing| packing.targets_by_row.iter().sum())
    }

    /// One of `parts` runs of its rows.
    pub fn part(&self, index: usize, parts: usize) -> candle_core::Result<Self> {
        let count = self.inputs.dim(0)?;
        let rows = index * count / parts..(index + 1) * count / parts;
        let cut = |all: &Tensor| all.narrow(0, rows.start, rows.len());
        let packing = self.packing.as_ref().map(|Packing { positions, documents, targets_by_row }| {
            let targets_by_row = targets_by_row[rows.clone()].into();
            Ok::<_, candle_core::Error>(Packing {
                positions: cut(positions)?,
                documents: cut(documents)?,
                targets_by_row,
            })
        });
        Ok(Self { inputs: cut(&self.inputs)?, targets: cut(&self.targets)?, packing: packing.transpose()? })
    }
}

pub trait Data {
    /// What a run's speed is counted in.
    const UNIT: &str;

    /// The rows of all replicas together.
    fn batch_size(&self) -> usize;

    fn units_in_a_batch(&self) -> usize;

    /// All that the batches depend on but the seed.
    fn describe(&self) -> String;

    /// Some rows of a step's batch, which depends on nothing but the seed and the step.
    fn training_rows(&self, seed: u64, step: usize, rows: Range<usize>) -> Result<Batch>;
}

/// A generator of its own for each list of up to four numbers.
pub fn seeded(numbers: &[u64]) -> StdRng {
    let mut key = [0; 32];
    key.chunks_mut(8).zip(numbers).for_each(|(bytes, number)| bytes.copy_from_slice(&number.to_le_bytes()));
    StdRng::from_seed(key)
}

pub struct Corpus {
    pub tokens: Vec<u32>,
    /// Tokens from here on are held out.
    split: usize,
    pub batch_size: usize,
    pub context: usize,
    pub device: Device,
}

impl Corpus {
    /// Holds out the last tenth, and at least one window.
    pub fn new(tokens: Vec<u32>, batch_size: usize, context: usize, device: &Device) -> Result<Self> {
        let (count, window) = (tokens.len(), context + 1);
        ensure!(
            count >= 2 * window,
            "the text has {count} tokens, but a context of {context} needs at least {}; give a longer text or a smaller --context",
            2 * window
        );
        Ok(Self {
            split: count - (count / 10).max(window),
            tokens,
            batch_size,
            context,
            device: device.clone(),
        })
    }

    /// Up to `limit` batches' worth of held-out windows, one after another and `rows` at a time.
    pub fn validation_batches(&self, limit: usize, rows: usize) -> Result<Vec<Batch>> {
        let starts = (self.split..self.tokens.len() - self.context).step_by(self.context);
        let starts: Vec<_> = starts.take(limit * self.batch_size).collect();
        starts.chunks(rows).map(|starts| self.batch(starts)).collect()
    }

    fn batch(&self, starts: &[usize]) -> Result<Batch> {
        let windows = |shift: usize| {
            let tokens = starts.iter().flat_map(|start| &self.tokens[start + shift..][..self.context]);
            Tensor::from_vec(tokens.copied().collect(), (starts.len(), self.context), &self.device)
        };
        Ok(Batch { inputs: windows(0)?, targets: windows(1)?, packing: None })
    }
}

impl Data for Corpus {
    const UNIT: &str = "tokens";

    fn batch_size(&self) -> usize {
        self.batch_size
    }

    fn units_in_a_batch(&self) -> usize {
        self.batch_size * self.context
    }

    fn describe(&self) -> String {
        let Self { tokens, batch_size, context, .. } = self;
        let mut crc = crc32fast::Hasher::new();
        tokens.iter().for_each(|token| crc.update(&token.to_le_bytes()));
        let (count, crc) = (tokens.len(), crc.finalize());
        format!("--batch-size {batch_size} --context {context} and a text of {count} tokens (CRC {crc:08x})")
    }

    /// Random windows.
    fn training_rows(&self, seed: u64, step: usize, rows: Range<usize>) -> Result<Batch> {
        let mut rng = seeded(&[seed, step as u64]);
        let starts = Vec::from_iter((0..rows.end).map(|_| rng.random_range(0..self.split - self.context)));
        self.batch(&starts[rows])
    }
}
