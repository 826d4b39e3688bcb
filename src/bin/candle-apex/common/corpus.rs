//! A data set of windows into a sequence of tokens: a text in memory, or files of tokens.

use super::data::{Data, seeded};
use anyhow::{Result, ensure};
use candle_apex::data::{Batch, Dataset, Fingerprint, Request, TokenDataset};
use candle_core::{Device, Tensor};
use rand::Rng;

pub struct Corpus {
    tokens: Tokens,
    pub batch_size: usize,
    pub context: usize,
    pub device: Device,
}

enum Tokens {
    /// The tokens from `split` on are held out.
    Text { all: Vec<u32>, split: usize },
    Files {
        training: TokenDataset,
        held_out: TokenDataset,
    },
}

impl Corpus {
    /// Holds out the last tenth, and at least one window.
    pub fn new(all: Vec<u32>, batch_size: usize, context: usize, device: &Device) -> Result<Self> {
        let count = all.len();
        let window = context + 1;
        ensure!(
            count >= 2 * window,
            "the text has {count} tokens, but a context of {context} needs at least {}; give a \
             longer text or a smaller --context",
            2 * window
        );
        let held_out = (count / 10).max(window);
        let split = count - held_out;
        Ok(Self {
            tokens: Tokens::Text { all, split },
            batch_size,
            context,
            device: device.clone(),
        })
    }

    pub fn of_files(
        files: &TokenDataset,
        batch_size: usize,
        context: usize,
        device: &Device,
    ) -> Result<Self> {
        let (training, held_out) = files.split()?;
        Ok(Self {
            tokens: Tokens::Files { training, held_out },
            batch_size,
            context,
            device: device.clone(),
        })
    }

    /// All tokens of the text, or `None` for token files.
    pub fn text(&self) -> Option<&[u32]> {
        match &self.tokens {
            Tokens::Text { all, .. } => Some(all),
            Tokens::Files { .. } => None,
        }
    }

    /// Up to `limit` batches' worth of consecutive held-out windows, in batches of `rows`.
    pub fn validation_batches(&self, limit: usize, rows: usize) -> Result<Vec<Batch>> {
        let max_windows = limit * self.batch_size;
        let mut batches = Vec::new();
        match &self.tokens {
            Tokens::Text { all, split } => {
                let starts = (*split..all.len() - self.context).step_by(self.context);
                let starts: Vec<usize> = starts.take(max_windows).collect();
                for starts in starts.chunks(rows) {
                    batches.push(self.windows_at(all, starts)?);
                }
            }
            Tokens::Files { held_out, .. } => {
                let count = held_out.len().min(max_windows);
                for first in (0..count).step_by(rows) {
                    let indexes = first..count.min(first + rows);
                    batches.push(held_out.batch(&Request::for_evaluation(0, indexes, count))?);
                }
            }
        }
        Ok(batches)
    }

    fn windows_at(&self, text: &[u32], starts: &[usize]) -> candle_core::Result<Batch> {
        let mut inputs = Vec::new();
        let mut targets = Vec::new();
        for &start in starts {
            inputs.extend_from_slice(&text[start..][..self.context]);
            targets.extend_from_slice(&text[start + 1..][..self.context]);
        }
        let shape = (starts.len(), self.context);
        let inputs = Tensor::from_vec(inputs, shape, &Device::Cpu)?;
        let targets = Tensor::from_vec(targets, shape, &Device::Cpu)?;
        Batch::new([inputs, targets])
    }
}

impl Data for Corpus {
    const UNIT: &str = "tokens";

    fn batch_size(&self) -> usize {
        self.batch_size
    }

    fn units_in_a_row(&self) -> usize {
        self.context
    }
}

impl Dataset for Corpus {
    fn len(&self) -> usize {
        match &self.tokens {
            Tokens::Text { split, .. } => split / self.context,
            Tokens::Files { training, .. } => training.len(),
        }
    }

    fn describe(&self) -> String {
        let tokens = match &self.tokens {
            Tokens::Text { all, .. } => {
                let mut crc = crc32fast::Hasher::new();
                for token in all {
                    crc.update(&token.to_le_bytes());
                }
                format!(
                    "a text of {} tokens (CRC {:08x})",
                    all.len(),
                    crc.finalize()
                )
            }
            Tokens::Files { training, .. } => training.describe(),
        };
        format!(
            "--batch-size {} --context {} and {tokens}",
            self.batch_size, self.context
        )
    }

    /// A text needs none, since `describe` has the checksum of all its tokens.
    fn fingerprint(&self) -> candle_core::Result<Fingerprint> {
        match &self.tokens {
            Tokens::Text { .. } => Ok(Fingerprint::default()),
            Tokens::Files { training, .. } => training.fingerprint(),
        }
    }

    /// A text is short, so its windows start anywhere. Each window of files comes once an epoch.
    fn batch(&self, request: &Request) -> candle_core::Result<Batch> {
        match &self.tokens {
            Tokens::Text { all, split } => {
                // The earlier rows are drawn too, so that a row is the same on any replica.
                let mut rng = seeded(&[request.seed, request.step.unwrap_or(0) as u64]);
                let mut starts = Vec::new();
                for _ in 0..request.rows.end {
                    starts.push(rng.random_range(0..split - self.context));
                }
                self.windows_at(all, &starts[request.rows.clone()])
            }
            Tokens::Files { training, .. } => training.batch(request),
        }
    }
}
