//! Cuts a token sequence into batches for training and validation.

use anyhow::{Result, ensure};
use candle_core::{Device, Tensor};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

/// Tokens, and the token that follows each.
pub struct Batch {
    pub inputs: Tensor,
    pub targets: Tensor,
}

impl Batch {
    /// One of `parts` equal runs of rows.
    pub fn part(&self, index: usize, parts: usize) -> Result<Self> {
        let rows = self.inputs.dim(0)? / parts;
        Ok(Self {
            inputs: self.inputs.narrow(0, index * rows, rows)?,
            targets: self.targets.narrow(0, index * rows, rows)?,
        })
    }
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

    /// All that the batches depend on but the seed.
    pub fn describe(&self) -> String {
        let Self { tokens, batch_size, context, .. } = self;
        let mut crc = crc32fast::Hasher::new();
        tokens.iter().for_each(|token| crc.update(&token.to_le_bytes()));
        let (count, crc) = (tokens.len(), crc.finalize());
        format!("--batch-size {batch_size} --context {context} and a text of {count} tokens (CRC {crc:08x})")
    }

    /// Random windows, which depend on nothing but the seed and the step.
    pub fn training_batch(&self, seed: u64, step: usize) -> Result<Batch> {
        let mut key = [0; 32];
        key[..8].copy_from_slice(&seed.to_le_bytes());
        key[8..16].copy_from_slice(&(step as u64).to_le_bytes());
        let mut rng = StdRng::from_seed(key);
        let starts: Vec<_> =
            (0..self.batch_size).map(|_| rng.random_range(0..self.split - self.context)).collect();
        self.batch(&starts)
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
        Ok(Batch { inputs: windows(0)?, targets: windows(1)? })
    }
}
