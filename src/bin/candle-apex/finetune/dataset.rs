//! Reads the data, holds some out, and says what has become of it.

use super::args::Args;
use super::family::Family;
use super::report;
use crate::common::data::{Data, seeded};
use crate::common::text::decode;
use anyhow::{Result, ensure};
use candle_apex::data::{self, Batch, PackedRows, Request};
use candle_apex::hub::{Examples, ModelFiles};
use candle_apex::models::Documents;
use candle_core::Device;
use rand::seq::SliceRandom;
use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

const DEFAULT_EVAL_FRACTION: f64 = 0.02;
const MAX_DEFAULT_HELD_OUT: usize = 256;

/// A run has at least so many epochs and steps, unless a flag gives its length.
const DEFAULT_EPOCHS: usize = 3;
const DEFAULT_MIN_STEPS: usize = 40;

/// The sample continues so many tokens of a document.
const DOCUMENT_PROMPT_TOKENS: usize = 8;

/// The examples of the files, before they are split and packed.
pub struct Material {
    pub training: Examples,
    evaluation: Option<Examples>,
    /// The length of a row.
    context: usize,
}

pub struct Dataset {
    training: PackedRows,
    pub held_out: Option<PackedRows>,
    batch_size: usize,
    context: usize,
    /// What a resumed run must share.
    pub description: String,
    /// A line that tells how much is trained on and held out.
    pub summary: String,
    /// The prompt of a held-out example, or else of the first.
    pub prompt: Vec<u32>,
    pub has_chats: bool,
}

impl Material {
    pub fn read(args: &Args, files: &ModelFiles, family: &Family, device: &Device) -> Result<Self> {
        let limit = args.max_tokens(family.max_context())?;
        let default_shortest = if device.is_cpu() { 64 } else { 256 };
        let shortest = args.text.context.unwrap_or(default_shortest).min(limit);
        let reader = args.data.reader(files, limit).prose_context(shortest);

        let paths = [
            &args.data.data,
            args.data.chat.as_slice(),
            args.text.text.as_slice(),
        ]
        .concat();
        let training = if paths.is_empty() {
            reader.read_text(&decode(&args.text.read()?)?)?
        } else {
            reader.read(&paths)?
        };
        ensure!(
            args.data.chat.is_none() || training.prose == 0,
            "--chat is a plain text, and no JSON lines; give it as --text to learn all of it"
        );
        let mut evaluation = None;
        let mut longest = training.documents.longest();
        if !args.data.eval_data.is_empty() {
            let examples = evaluation.insert(reader.read(&args.data.eval_data)?);
            longest = longest.max(examples.documents.longest());
        }
        Ok(Self {
            training,
            evaluation,
            context: longest.next_multiple_of(64).clamp(shortest, limit),
        })
    }

    /// A line for each way in which rows have lost something.
    pub fn losses(&self) -> Vec<String> {
        let all = std::iter::once(&self.training).chain(&self.evaluation);
        all.flat_map(report::losses).collect()
    }

    /// Holds out a seeded sample, unless there is data of its own to evaluate on.
    pub fn into_dataset(
        self,
        args: &Args,
        files: &ModelFiles,
        family: &Family,
        device: &Device,
    ) -> Result<Dataset> {
        let context = self.context;
        let pack = |documents: &Arc<Documents>, examples: &[Range<usize>]| -> Result<PackedRows> {
            let rows = PackedRows::new(
                documents.clone(),
                examples.iter().cloned().flatten(),
                context,
            )?;
            Ok(if family.takes_packed_rows() {
                rows
            } else {
                rows.unpacked()
            })
        };
        let documents = Arc::new(self.training.documents);
        let mut trained = self.training.examples;
        let mut held_out_documents = documents.clone();
        let held_out = match self.evaluation {
            Some(evaluation) => {
                held_out_documents = Arc::new(evaluation.documents);
                evaluation.examples
            }
            None => take_sample(&mut trained, args.data.eval_fraction, args.run.seed),
        };

        let training = pack(&documents, &trained)?;
        let batch_size = args.batch_size(device);
        let description = format!(
            "--batch-size {batch_size} --context {context} and {} examples from data with the CRC {:08x}",
            trained.len(),
            self.training.checksum
        );
        let summary = format!(
            "{} examples in {}, and {} held out",
            trained.len(),
            data::Dataset::describe(&training),
            held_out.len()
        );
        let mut held_out_rows = None;
        let mut sample = documents.get(trained[0].start)?;
        if let Some(first) = held_out.first() {
            held_out_rows = Some(pack(&held_out_documents, &held_out)?);
            sample = held_out_documents.get(first.start)?;
        }
        Ok(Dataset {
            training,
            held_out: held_out_rows,
            batch_size,
            context,
            description,
            summary,
            prompt: prompt_of(&sample.0, &sample.1, files),
            has_chats: self.training.chats > 0,
        })
    }
}

/// What comes before an example's first learned token, or the start of a document.
fn prompt_of(tokens: &[u32], learned: &[bool], files: &ModelFiles) -> Vec<u32> {
    let unlearned = learned
        .iter()
        .take_while(|&&is_learned| !is_learned)
        .count();
    let is_document = unlearned <= files.tokenizer().begin_tokens().len() + 1;
    let len = if is_document {
        DOCUMENT_PROMPT_TOKENS
    } else {
        unlearned
    };
    tokens[..len.min(tokens.len() - 1)].into()
}

/// Moves a seeded sample out of the `examples`, and leaves at least one.
pub fn take_sample<T>(examples: &mut Vec<T>, fraction: Option<f64>, seed: u64) -> Vec<T> {
    // The small margin keeps 0.07 of 100 from being rounded up to 8.
    let count_for = |fraction: f64| (fraction * examples.len() as f64 - 1e-9).ceil() as usize;
    let count = match fraction {
        Some(fraction) => count_for(fraction),
        None => count_for(DEFAULT_EVAL_FRACTION).min(MAX_DEFAULT_HELD_OUT),
    };
    let mut order = Vec::from_iter(0..examples.len());
    order.shuffle(&mut seeded(&[seed]));
    let chosen = BTreeSet::from_iter(order.into_iter().take(count.min(examples.len() - 1)));
    let mut is_chosen = (0..).map(|index| chosen.contains(&index));
    examples
        .extract_if(.., |_| is_chosen.next() == Some(true))
        .collect()
}

/// The steps of a whole number of epochs, of which there are at least `min_epochs`. A small data set
/// gets more, since it has few steps in each.
pub fn default_steps(rows: usize, batch_size: usize, min_epochs: usize) -> usize {
    let epochs = (DEFAULT_MIN_STEPS * batch_size)
        .div_ceil(rows)
        .max(min_epochs);
    (epochs * rows).div_ceil(batch_size)
}

impl Dataset {
    pub fn default_steps(&self) -> usize {
        default_steps(data::Dataset::len(self), self.batch_size, DEFAULT_EPOCHS)
    }

    /// A run's length in steps and in epochs.
    pub fn describe_length(&self, steps: usize) -> String {
        let rows = data::Dataset::len(self);
        let whole = steps * self.batch_size / rows;
        // The last batch is filled up from the next epoch.
        let epochs = if (whole * rows).div_ceil(self.batch_size) == steps {
            whole.to_string()
        } else {
            format!("{:.2}", (steps * self.batch_size) as f64 / rows as f64)
        };
        let noun = if epochs == "1" { "epoch" } else { "epochs" };
        format!(
            "{epochs} {noun} in {steps} steps of {} rows",
            self.batch_size
        )
    }
}

impl Data for Dataset {
    const UNIT: &str = "tokens";

    fn batch_size(&self) -> usize {
        self.batch_size
    }

    fn units_in_a_row(&self) -> usize {
        self.context
    }
}

impl data::Dataset for Dataset {
    fn len(&self) -> usize {
        self.training.len()
    }

    fn describe(&self) -> String {
        self.description.clone()
    }

    fn batch(&self, request: &Request) -> candle_core::Result<Batch> {
        self.training.batch(request)
    }
}
