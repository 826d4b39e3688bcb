//! Reads the data of post-training: pairs, ratings and prompts.

use super::forms::{Example, is_pair};
use super::post_training_forms::{self as forms, Start};
use super::rows::Row;
use super::{ExampleReader, Examples, Kind, texts};
use crate::data::{Pair, Rating, Sequence, Task};
use crate::hub::document::{Document, Encoded};
use candle_core::{Error, Result, bail};
use minijinja::Value;
use serde_json::value::{RawValue, to_raw_value};
use std::collections::BTreeMap;
use std::path::Path;

/// Each of these reads the files that [`read`](Self::read) does. Beside its list, it returns the same
/// rows as [`Examples`], with the account of those that were lost.
impl ExampleReader<'_> {
    /// Reads rows with `chosen` and `rejected`, which have a `prompt` or both start with one.
    pub fn read_pairs(&self, paths: &[impl AsRef<Path>]) -> Result<(Vec<Pair>, Examples)> {
        let encode = |row: Row| {
            let answers = forms::pair_of(&row.columns()?)?;
            Ok((self.encode_answers(answers)?, ()))
        };
        let (_, examples) = self.read_rows(paths, &encode)?;
        let mut pairs = Vec::new();
        for documents in &examples.examples {
            pairs.push(Pair {
                chosen: sequence_at(&examples, documents.start)?,
                rejected: sequence_at(&examples, documents.start + 1)?,
            });
        }
        Ok((pairs, examples))
    }

    /// Reads rows with a `prompt`, a `completion` and a `label`. A pair gives two ratings. Its
    /// rejected answer comes at the list's end, so that neighbours have different prompts.
    pub fn read_ratings(&self, paths: &[impl AsRef<Path>]) -> Result<(Vec<Rating>, Examples)> {
        let encode = |row: Row| {
            let row = row.columns()?;
            if is_pair(&row) {
                return Ok((self.encode_answers(forms::pair_of(&row)?)?, true));
            }
            let (answer, is_good) = forms::rating_of(&row)?;
            Ok((self.encode_answers([answer])?, is_good))
        };
        let (labels, examples) = self.read_rows(paths, &encode)?;
        let mut ratings = Vec::new();
        let mut rejected = Vec::new();
        for (documents, is_good) in examples.examples.iter().zip(labels) {
            let sequence = sequence_at(&examples, documents.start)?;
            ratings.push(Rating { sequence, is_good });
            if documents.len() == 2 {
                rejected.push(Rating {
                    sequence: sequence_at(&examples, documents.start + 1)?,
                    is_good: false,
                });
            }
        }
        ratings.append(&mut rejected);
        Ok((ratings, examples))
    }

    /// Reads rows with a `prompt`, or chats, whose last answer is dropped. A task's data is its whole
    /// row as a line of JSON, which always has `prompt`. A prompt is never cut.
    pub fn read_prompts(
        &self,
        paths: &[impl AsRef<Path>],
    ) -> Result<(Vec<Task<String>>, Examples)> {
        let encode = |row: Row| {
            let (start, prompt) = forms::prompt_of(&row.columns()?)?;
            let json = json_with_prompt(&row, &prompt).map_err(Error::wrap)?;
            Ok((self.encode_start(&start)?, json))
        };
        let (rows, examples) = self.read_rows(paths, &encode)?;
        let mut tasks = Vec::new();
        for (documents, data) in examples.examples.iter().zip(rows) {
            let (prompt, _) = examples.documents.get(documents.start)?;
            tasks.push(Task { prompt, data });
        }
        Ok((tasks, examples))
    }

    /// A document for each of a row's answers, or none if one of them is too long.
    fn encode_answers(
        &self,
        answers: impl IntoIterator<Item = Example>,
    ) -> Result<(Kind, Encoded)> {
        let mut row_kind = Kind::Text;
        let mut all = Encoded::default();
        for answer in answers {
            let (kind, mut encoded) = self.encode_example(answer)?;
            match encoded.documents.len() {
                0 if encoded.is_too_long => return Ok((kind, Encoded::too_long())),
                0 => bail!("an answer has no token; fill it in, or remove the row"),
                1 => {}
                _ => bail!(
                    "it has several answers, and the template rewrites the earlier ones; make all but \
                     the last a part of the `prompt`"
                ),
            }
            row_kind = kind;
            all.documents.append(&mut encoded.documents);
            all.omissions.append(&mut encoded.omissions);
            all.is_too_long |= encoded.is_too_long;
        }
        Ok((row_kind, all))
    }

    fn encode_start(&self, start: &Start) -> Result<(Kind, Encoded)> {
        let (kind, tokens) = match start {
            Start::Chat(chat) => (Kind::Chat, self.template()?.encode_prompt(chat)?),
            Start::Text(text) => (
                Kind::Text,
                texts::encode_prompt(self.tokenizer, text, self.context)?,
            ),
        };
        if tokens.len() > self.context {
            return Ok((kind, Encoded::too_long()));
        }
        let learned = vec![false; tokens.len()];
        let encoded = Encoded {
            documents: vec![Document { tokens, learned }],
            ..Encoded::default()
        };
        Ok((kind, encoded))
    }
}

/// The row's values stay as they are written, since an answer may have more digits than a float.
fn json_with_prompt(row: &Row, prompt: &Value) -> serde_json::Result<String> {
    let mut columns: BTreeMap<String, Box<RawValue>> = match row {
        Row::Json(bytes) => serde_json::from_slice(bytes)?,
        Row::Cells(cells, _) => serde_json::from_str(&serde_json::to_string(cells)?)?,
        Row::Prose(_) | Row::Bad(_) => BTreeMap::new(),
    };
    columns.insert("prompt".into(), to_raw_value(prompt)?);
    // JSON has line breaks only between its values.
    Ok(serde_json::to_string(&columns)?.replace(['\n', '\r'], " "))
}

fn sequence_at(examples: &Examples, index: usize) -> Result<Sequence> {
    let (tokens, learned) = examples.documents.get(index)?;
    Sequence::with_learned(tokens, learned)
}
