//! The forms of examples that the subcommands read, and how some are held out.

use crate::finetune::dataset::take_sample;
use candle_apex::data::{Pair, Rating, Task};
use candle_apex::hub::{ExampleReader, Examples};
use candle_core::Result;
use std::collections::HashSet;
use std::path::PathBuf;

pub trait Form: Sized {
    fn read(reader: &ExampleReader, paths: &[PathBuf]) -> Result<(Vec<Self>, Examples)>;

    fn prompt(&self) -> &[u32];
}

impl Form for Pair {
    fn read(reader: &ExampleReader, paths: &[PathBuf]) -> Result<(Vec<Self>, Examples)> {
        reader.read_pairs(paths)
    }

    fn prompt(&self) -> &[u32] {
        self.chosen.prompt()
    }
}

impl Form for Rating {
    fn read(reader: &ExampleReader, paths: &[PathBuf]) -> Result<(Vec<Self>, Examples)> {
        reader.read_ratings(paths)
    }

    fn prompt(&self) -> &[u32] {
        self.sequence.prompt()
    }
}

impl Form for Task<String> {
    fn read(reader: &ExampleReader, paths: &[PathBuf]) -> Result<(Vec<Self>, Examples)> {
        reader.read_prompts(paths)
    }

    fn prompt(&self) -> &[u32] {
        &self.prompt
    }
}

/// Moves the examples of a seeded sample of prompts out of the list. So no held-out prompt is
/// trained on with another answer.
pub fn hold_out<E: Form>(examples: &mut Vec<E>, fraction: Option<f64>, seed: u64) -> Vec<E> {
    let mut seen = HashSet::new();
    let mut prompts = Vec::from_iter(examples.iter().map(E::prompt));
    prompts.retain(|&prompt| seen.insert(prompt));
    let sample = take_sample(&mut prompts, fraction, seed);
    let chosen = HashSet::<_>::from_iter(sample.into_iter().map(<[u32]>::to_vec));
    examples
        .extract_if(.., |example| chosen.contains(example.prompt()))
        .collect()
}
