//! Cuts files of tokens into windows, and shuffles the windows without keeping a list of them.

mod file;

pub use file::TokenType;

use super::order::seeded;
use super::{Batch, Dataset, Fingerprint, Request};
use crate::error::flatten;
use candle_core::{Device, Result, Tensor, bail};
use file::TokenFile;
use rand::Rng;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

/// A tenth of a large data set would be far more than an evaluation needs.
const MAX_HELD_OUT_TOKENS: usize = 1 << 20;

/// The files share this many samples, so that a run starts quickly however large they are.
const SAMPLES: usize = 256;
const MIN_SAMPLES_OF_A_FILE: usize = 4;

/// How the files of a [`TokenDataset`] are read.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct TokenConfig {
    vocabulary: usize,
    context: usize,
    token_type: Option<TokenType>,
}

impl TokenConfig {
    /// For rows of `context` tokens, each of which must be below `vocabulary`.
    pub fn new(vocabulary: usize, context: usize) -> Self {
        Self {
            vocabulary,
            context,
            token_type: None,
        }
    }

    /// Says what a flat file holds. A file in llm.c's format says so itself.
    #[must_use]
    pub fn token_type(self, token_type: impl Into<Option<TokenType>>) -> Self {
        Self {
            token_type: token_type.into(),
            ..self
        }
    }
}

/// Windows into files of tokens of any size, in llm.c's format or flat.
///
/// A batch has the inputs and the targets, as u32 `[rows, context]`. A window has `context + 1`
/// tokens of one file, and starts with the last token of the window before it.
#[derive(Clone, Debug)]
pub struct TokenDataset {
    files: Arc<[TokenFile]>,
    context: usize,
    /// The number of windows up to the end of each file.
    ends: Vec<usize>,
    /// The windows that are this data set's items.
    windows: Range<usize>,
}

impl TokenDataset {
    /// Checks each file's header and ends. Other tokens are checked when a batch reads them.
    pub fn open(paths: &[impl AsRef<Path>], config: TokenConfig) -> Result<Self> {
        let context = config.context;
        if context == 0 {
            bail!("`context` is 0; it must be at least 1");
        }
        let mut files = Vec::new();
        let mut count = 0;
        let mut ends = Vec::new();
        for path in paths {
            let opened = TokenFile::open(path.as_ref(), config.token_type, config.vocabulary);
            let file = opened.map_err(flatten)?;
            count += file.len.saturating_sub(1) / context;
            ends.push(count);
            files.push(file);
        }
        let dataset = Self {
            files: files.into(),
            context,
            ends,
            windows: 0..count,
        };
        dataset.check_has_two_windows()?;
        Ok(dataset)
    }

    /// The windows to train on, and those to hold out: the last tenth, up to 2^20 tokens.
    pub fn split(&self) -> Result<(Self, Self)> {
        self.check_has_two_windows()?;
        let most = MAX_HELD_OUT_TOKENS / self.context;
        let border = self.windows.end - (self.len() / 10).min(most).max(1);
        let part = |windows| Self {
            windows,
            ..self.clone()
        };
        Ok((
            part(self.windows.start..border),
            part(border..self.windows.end),
        ))
    }

    fn check_has_two_windows(&self) -> Result<()> {
        if self.len() < 2 {
            bail!(
                "the token files have {} tokens, which fill {} windows of {} and one more; give \
                 enough for two, or a smaller `context`",
                self.count_tokens(),
                self.len(),
                self.context
            );
        }
        Ok(())
    }

    fn count_tokens(&self) -> usize {
        self.files.iter().map(|file| file.len).sum()
    }

    fn read(&self, index: usize) -> Result<Vec<u32>> {
        let window = self.windows.start + index;
        let file = self.ends.partition_point(|&end| end <= window);
        if index >= self.len() {
            bail!("window {index} was asked for, and there are {}", self.len());
        }
        let earlier_windows = if file == 0 { 0 } else { self.ends[file - 1] };
        let start = (window - earlier_windows) * self.context;
        self.files[file]
            .read(start, self.context + 1)
            .map_err(flatten)
    }

    /// The window at `position`, which counts the rows since the run's start. Each epoch has every
    /// window once, in an order of its own.
    fn shuffled(&self, seed: u64, position: usize) -> usize {
        let count = self.len() as u64;
        let epoch = position as u64 / count;
        let keys: [[u64; 2]; 4] = seeded(&[seed, epoch, 2]).random();
        let bits = count.next_power_of_two().ilog2().max(2);

        // An odd multiplier, an addition and a xorshift each permute the numbers of `bits` bits.
        // Repeating that permutation until the result is below `count` permutes `0..count`, which
        // is known as cycle walking.
        let mut index = position as u64 % count;
        loop {
            for [multiplier, addend] in keys {
                index = index.wrapping_mul(multiplier | 1).wrapping_add(addend) % (1 << bits);
                index ^= index >> (bits / 2);
            }
            if index < count {
                return index as usize;
            }
        }
    }
}

impl Dataset for TokenDataset {
    fn len(&self) -> usize {
        self.windows.len()
    }

    fn batch(&self, request: &Request) -> Result<Batch> {
        let mut inputs = Vec::new();
        let mut targets = Vec::new();
        for position in request.positions() {
            let window = match request.step {
                Some(_) => self.read(self.shuffled(request.seed, position))?,
                None => self.read(position)?,
            };
            inputs.extend_from_slice(&window[..self.context]);
            targets.extend_from_slice(&window[1..]);
        }
        let shape = (request.rows.len(), self.context);
        let inputs = Tensor::from_vec(inputs, shape, &Device::Cpu)?;
        let targets = Tensor::from_vec(targets, shape, &Device::Cpu)?;
        Batch::new([inputs, targets])
    }

    /// The description leaves the paths out, so that a run resumes wherever the files lie.
    fn describe(&self) -> String {
        let mut crc = crc32fast::Hasher::new();
        for file in self.files.iter() {
            crc.update(&(file.len as u64).to_le_bytes());
            crc.update(&file.crc.to_le_bytes());
        }
        format!(
            "{} tokens in {} files (CRC of their ends {:08x})",
            self.count_tokens(),
            self.files.len(),
            crc.finalize()
        )
    }

    /// Samples from all through each file. A file goes by its number, since its path may change.
    fn fingerprint(&self) -> Result<Fingerprint> {
        let parts = (SAMPLES / self.files.len()).max(MIN_SAMPLES_OF_A_FILE);
        let mut fingerprint = Fingerprint::default();
        fingerprint.add_setting("the context", self.context);
        fingerprint.add_setting("the number of windows", self.len());
        for (index, file) in self.files.iter().enumerate() {
            let name = format!("token file {}", index + 1);
            fingerprint.add_samples(name, file.sample(parts).map_err(flatten)?);
        }
        Ok(fingerprint)
    }
}
