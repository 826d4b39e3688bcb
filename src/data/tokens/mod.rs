//! Cuts files of tokens into windows, and shuffles the windows without keeping a list of them.

use super::data::seeded;
use super::token_file::TokenFile;
use anyhow::{Result, ensure};
use candle_apex::train::Fingerprint;
use rand::Rng;
use std::ops::Range;

/// A tenth of a large data set would be far more than a validation reads.
const MAX_HELD_OUT_TOKENS: usize = 1 << 20;

/// The files share this many samples, so that a run starts quickly however large they are.
const SAMPLES: usize = 256;
const MIN_SAMPLES_OF_A_FILE: usize = 4;

/// A window has `context + 1` tokens of one file. It starts with the last token of the window
/// before it.
pub struct TokenWindows {
    files: Vec<TokenFile>,
    pub context: usize,
    /// The number of windows up to the end of each file.
    ends: Vec<usize>,
    /// The indices of the held-out windows. All earlier windows are trained on.
    held_out: Range<usize>,
}

impl TokenWindows {
    /// Holds out the last tenth, and at least one window.
    pub fn new(files: Vec<TokenFile>, context: usize) -> Result<Self> {
        let mut count = 0;
        let mut ends = Vec::new();
        for file in &files {
            count += file.len.saturating_sub(1) / context;
            ends.push(count);
        }
        ensure!(
            count >= 2,
            "--tokens has {} tokens, which fill {count} windows of {context} and one more; give \
             enough for two, or a smaller --context",
            files.iter().map(|file| file.len).sum::<usize>()
        );
        let held_out = (count / 10).min(MAX_HELD_OUT_TOKENS / context).max(1);
        Ok(Self {
            files,
            context,
            ends,
            held_out: count - held_out..count,
        })
    }

    pub fn held_out(&self) -> Range<usize> {
        self.held_out.clone()
    }

    pub fn read(&self, window: usize) -> Result<Vec<u32>> {
        let file = self.ends.partition_point(|&end| end <= window);
        let earlier_windows = if file == 0 { 0 } else { self.ends[file - 1] };
        let start = (window - earlier_windows) * self.context;
        self.files[file].read(start, self.context + 1)
    }

    /// The window at `position`, which counts the rows since the run's start. Each epoch has every
    /// training window once, in an order of its own.
    pub fn shuffled(&self, seed: u64, position: usize) -> usize {
        let count = self.held_out.start as u64;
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

    /// Samples from all through each file. A file goes by its number, since its path may change.
    pub fn fingerprint(&self) -> Result<Fingerprint> {
        let parts = (SAMPLES / self.files.len()).max(MIN_SAMPLES_OF_A_FILE);
        let mut fingerprint = Fingerprint::default();
        for (index, file) in self.files.iter().enumerate() {
            let name = format!("file {} of --tokens", index + 1);
            fingerprint.add_samples(name, file.sample(parts)?);
        }
        Ok(fingerprint)
    }

    /// The description leaves the paths out, so that a run resumes wherever the files lie.
    pub fn describe(&self) -> String {
        let mut crc = crc32fast::Hasher::new();
        for file in &self.files {
            crc.update(&(file.len as u64).to_le_bytes());
            crc.update(&file.crc.to_le_bytes());
        }
        let tokens: usize = self.files.iter().map(|file| file.len).sum();
        format!(
            "{tokens} tokens in {} files (CRC of their ends {:08x})",
            self.files.len(),
            crc.finalize()
        )
    }
}
