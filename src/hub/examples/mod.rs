//! Reads data sets as people have them, and tokenizes their rows on all cores.

mod folder;
mod forms;
#[cfg(feature = "parquet")]
mod parquet;
mod post_training;
mod post_training_forms;
mod report;
mod rows;
mod texts;

pub use report::{BadRows, RowList};

use super::chat::ChatTemplate;
use super::document::{Encoded, Limit, Omission};
use super::message_of;
use super::tokenizer::Tokenizer;
use crate::models::Documents;
use candle_core::{Context, Error, Result, bail};
use forms::Example;
use rayon::prelude::*;
use rows::Row;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::{Path, PathBuf};

/// Rows are tokenized in parallel, in batches of about this size.
const BATCH_BYTES: usize = 4 << 20;

/// By default, no more than one row in so many may be left out as too long.
const ROWS_FOR_ONE_LOST: usize = 20;

/// What becomes of a chat or a completion that has too many tokens. A document is never lost: it is
/// learned in pieces.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LongRows {
    /// It is left out. It is an error if more than one row in twenty is.
    SkipFew,
    /// It is left out, however many are.
    Skip,
    /// Its start is learned.
    Cut,
}

/// Reads [`Examples`] for one model.
///
/// ```no_run
/// use candle_apex::hub::{ExampleReader, LongRows, ModelFiles};
///
/// let files = ModelFiles::from_folder("Qwen3-0.6B")?;
/// let reader = ExampleReader::new(files.tokenizer(), files.chat_template(), 2048);
/// let examples = reader.long_rows(LongRows::Cut).read(&["alpaca.parquet", "chats.jsonl"])?;
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct ExampleReader<'a> {
    tokenizer: &'a Tokenizer,
    template: Option<&'a ChatTemplate>,
    context: usize,
    prose_context: usize,
    long_rows: LongRows,
    skip_bad_rows: bool,
}

/// The tokenized rows of a data set, and an account of all that they have lost.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Examples {
    /// The documents of all examples, in the files' order.
    pub documents: Documents,
    /// Each example's documents. An example is a row, or a piece of a file of plain text. Hold out
    /// whole examples, since the documents of one have text in common.
    pub examples: Vec<Range<usize>>,
    /// The number of examples that are chats.
    pub chats: usize,
    /// The number of examples that are pieces of plain text.
    pub prose: usize,
    /// The special tokens that end the chats' answers.
    pub turn_ends: BTreeSet<u32>,
    /// The rows that were left out as too long.
    pub too_long: RowList,
    /// The rows that were cut short.
    pub cut: RowList,
    /// The rows of whose answers the template leaves something out.
    pub omissions: BTreeMap<Omission, RowList>,
    /// The bad rows that were skipped.
    pub bad: BadRows,
    /// A checksum of the rows as they were written. Their tokens may have today's date in them.
    pub checksum: u32,
}

/// The form of a row that could be read.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Chat,
    Text,
    Prose,
}

/// Tokenizes a row, and notes anything else that its form has.
type Encode<'a, N> = &'a (dyn Fn(Row) -> Result<((Kind, Encoded), N)> + Sync);

impl<'a> ExampleReader<'a> {
    /// A reader of documents of at most `context` tokens. Without a template, a chat is an error.
    pub fn new(
        tokenizer: &'a Tokenizer,
        template: Option<&'a ChatTemplate>,
        context: usize,
    ) -> Self {
        Self {
            tokenizer,
            template,
            context,
            prose_context: context,
            long_rows: LongRows::SkipFew,
            skip_bad_rows: false,
        }
    }

    setters! {
        /// The length of the pieces into which a file of plain text is cut, if not the context.
        prose_context: usize,
        /// What becomes of a row that has too many tokens.
        long_rows: LongRows,
        /// Skips and counts the rows that cannot be learned from, instead of refusing the data.
        skip_bad_rows: bool,
    }

    /// The files that `paths` stand for. A folder stands for the data files in it, by their names.
    pub fn files_of(paths: &[impl AsRef<Path>]) -> Result<Vec<PathBuf>> {
        let mut files = Vec::new();
        for path in paths.iter().map(AsRef::as_ref) {
            if path.is_dir() {
                files.extend(folder::files_in(path).map_err(|cause| cannot_read(path, cause))?);
            } else {
                files.push(path.into());
            }
        }
        Ok(files)
    }

    /// Reads files, or folders of them: JSON lines, JSON arrays, CSV, TSV, Parquet and plain text.
    /// docs/datasets.md has the forms of a row. One error names all bad rows.
    pub fn read(&self, paths: &[impl AsRef<Path>]) -> Result<Examples> {
        let (_, examples) = self.read_rows(paths, &|row| Ok((self.encode(row)?, ())))?;
        Ok(examples)
    }

    /// Also returns what `encode` has noted of each row that is kept.
    fn read_rows<N: Send>(
        &self,
        paths: &[impl AsRef<Path>],
        encode: Encode<N>,
    ) -> Result<(Vec<N>, Examples)> {
        let mut examples = Examples::default();
        let mut notes = Vec::new();
        for file in Self::files_of(paths)? {
            let mut batch = Vec::new();
            let mut batch_bytes = 0;
            let mut take = |number, row: Row| {
                batch_bytes += size_of::<Row>() + row.size_in_bytes();
                batch.push((number, row));
                if batch_bytes >= BATCH_BYTES {
                    batch_bytes = 0;
                    notes.extend(self.add(
                        &mut examples,
                        &file,
                        std::mem::take(&mut batch),
                        encode,
                    )?);
                }
                Ok(())
            };
            rows::read(&file, &mut take).map_err(|cause| cannot_read(&file, cause))?;
            notes.extend(self.add(&mut examples, &file, batch, encode)?);
        }
        self.check(&examples)?;
        Ok((notes, examples))
    }

    /// Reads one plain text.
    pub fn read_text(&self, text: &str) -> Result<Examples> {
        let mut examples = Examples::default();
        self.add(
            &mut examples,
            Path::new("the text"),
            vec![(1, Row::Prose(text.into()))],
            &|row| Ok((self.encode(row)?, ())),
        )?;
        self.check(&examples)?;
        Ok(examples)
    }

    fn add<N: Send>(
        &self,
        examples: &mut Examples,
        file: &Path,
        batch: Vec<(usize, Row)>,
        encode: Encode<N>,
    ) -> Result<Vec<N>> {
        let encode_and_check = |row| -> Result<_> {
            let ((kind, encoded), note) = encode(row)?;
            for document in &encoded.documents {
                self.tokenizer.check_vocabulary(&document.tokens)?;
            }
            Ok((kind, encoded, note))
        };
        let results: Vec<_> = batch
            .into_par_iter()
            .map(|(number, row)| (number, row.checksum(), encode_and_check(row)))
            .collect();
        let mut notes = Vec::new();
        for (number, row_checksum, result) in results {
            let mut crc = crc32fast::Hasher::new_with_initial(examples.checksum);
            crc.update(&row_checksum.to_le_bytes());
            examples.checksum = crc.finalize();
            match result {
                Ok((kind, encoded, note)) => {
                    if !encoded.documents.is_empty() {
                        notes.push(note);
                    }
                    self.add_row(examples, file, number, kind, encoded)?;
                }
                Err(cause) => examples.bad.push(file, number, message_of(cause)),
            }
        }
        Ok(notes)
    }

    fn add_row(
        &self,
        examples: &mut Examples,
        file: &Path,
        number: usize,
        kind: Kind,
        encoded: Encoded,
    ) -> Result<()> {
        if encoded.documents.is_empty() {
            if encoded.is_too_long {
                examples.too_long.push(file, number);
            }
            return Ok(());
        }
        if encoded.is_too_long {
            examples.cut.push(file, number);
        }
        for &omission in &encoded.omissions {
            examples
                .omissions
                .entry(omission)
                .or_default()
                .push(file, number);
        }

        let first = examples.documents.len();
        for document in &encoded.documents {
            examples
                .documents
                .push(&document.tokens, &document.learned)?;
            if kind == Kind::Chat && !encoded.is_too_long {
                let ends = document.ends_of_answers();
                examples
                    .turn_ends
                    .extend(ends.filter(|&token| self.tokenizer.is_special(token)));
            }
        }
        let documents = first..examples.documents.len();
        if kind == Kind::Prose {
            examples.prose += documents.len();
            examples
                .examples
                .extend(documents.map(|index| index..index + 1));
        } else {
            examples.chats += usize::from(kind == Kind::Chat);
            examples.examples.push(documents);
        }
        Ok(())
    }

    fn encode(&self, row: Row) -> Result<(Kind, Encoded)> {
        if let Row::Prose(text) = &row {
            let pieces = texts::encode_document(self.tokenizer, text, self.prose_context)?;
            return Ok((Kind::Prose, pieces));
        }
        self.encode_example(forms::example_of(&row.columns()?)?)
    }

    fn template(&self) -> Result<&ChatTemplate> {
        self.template.context(
            "it is a chat, and the model has no chat template; use its instruction-tuned version, \
             or set a `chat_template`",
        )
    }

    fn encode_example(&self, example: Example) -> Result<(Kind, Encoded)> {
        let limit = Limit {
            max_tokens: self.context,
            cuts: self.long_rows == LongRows::Cut,
        };
        Ok(match example {
            Example::Chat(chat) => (Kind::Chat, self.template()?.encode_chat(&chat, limit)?),
            Example::Completion { prompt, completion } => {
                let encoded =
                    texts::encode_completion(self.tokenizer, &prompt, &completion, limit)?;
                (Kind::Text, encoded)
            }
            Example::Document(text) => (
                Kind::Text,
                texts::encode_document(self.tokenizer, &text, self.context)?,
            ),
        })
    }

    /// Refuses data that has bad rows, or has lost too many.
    fn check(&self, examples: &Examples) -> Result<()> {
        let kept = examples.examples.len();
        let bad = &examples.bad;
        if !bad.is_empty() && kept == 0 {
            bail!("no row can be learned from:{bad}");
        }
        if !bad.is_empty() && !self.skip_bad_rows {
            bail!(
                "the data has bad rows, {} in all. Mend them, or set `skip_bad_rows`:{bad}",
                bad.len()
            );
        }
        let lost = examples.too_long.len();
        let is_asked_for = self.long_rows != LongRows::SkipFew;
        if is_asked_for && lost > 0 && kept == 0 {
            bail!(
                "all {lost} rows are too long for a `context` of {} tokens; raise that",
                self.context
            );
        }
        if lost * ROWS_FOR_ONE_LOST > kept + lost && !is_asked_for {
            bail!(
                "{lost} of {} rows are too long for a `context` of {} tokens: {:.10}. Raise that, or \
                 set `long_rows` to cut or skip them",
                kept + lost,
                self.context,
                examples.too_long
            );
        }
        if kept == 0 {
            bail!("the data is empty; give a file that has rows or a text");
        }
        Ok(())
    }
}

impl ChatTemplate {
    /// Reads one file with an [`ExampleReader`] of the default settings.
    pub fn read(&self, path: impl AsRef<Path>, max_tokens: usize) -> Result<Examples> {
        ExampleReader::new(self.tokenizer(), Some(self), max_tokens).read(&[path])
    }
}

fn cannot_read(path: &Path, cause: Error) -> Error {
    Error::Msg(format!(
        "cannot read {}: {}",
        path.display(),
        message_of(cause)
    ))
}
