//! Packs documents of any lengths into rows of one length.

use candle_core::{Device, Result, Tensor, bail};
use std::collections::BTreeSet;

/// Marks a stored token that the model is to predict. No vocabulary reaches this bit.
const LEARNED_BIT: u32 = 1 << 31;
const MAX_ROW_LENGTH: usize = 1 << 24;

/// Rows that each hold several documents. All four tensors are integers of shape `[batch, time]`.
#[derive(Clone, Debug)]
pub struct Packed {
    /// The tokens.
    pub tokens: Tensor,
    /// Each token's position in its document.
    pub positions: Tensor,
    /// Ids that are equal within a document, as
    /// [`Attention::documents`](crate::ops::Attention::documents) takes them.
    pub documents: Tensor,
    /// The next token where the model is to predict it, and [`IGNORED`](Self::IGNORED) elsewhere.
    pub targets: Tensor,
}

impl Packed {
    /// The target that a loss leaves out.
    pub const IGNORED: i64 = -100;

    /// The inputs of a pipeline whose stages are those of a [`Split`](super::Split).
    pub fn inputs(&self) -> Vec<Tensor> {
        let inputs = [&self.tokens, &self.positions, &self.documents];
        inputs.map(Tensor::clone).into()
    }
}

/// Tokenized documents, stored at four bytes a token.
///
/// ```
/// use candle_apex::models::Documents;
///
/// let mut documents = Documents::default();
/// documents.push(&[5, 6, 7], &[false, true, true])?;
/// documents.push(&[8, 9], &[false, true])?;
/// let rows = documents.pack(0..documents.len(), 6)?;
/// let (batch, target_count) = documents.batch(&rows, 6, &candle_core::Device::Cpu)?;
/// assert_eq!(batch.positions.to_vec2::<u32>()?, [[0, 1, 2, 0, 1, 0]]);
/// assert_eq!(target_count, 3);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct Documents {
    /// The tokens of all documents, each with its [`LEARNED_BIT`].
    tokens: Vec<u32>,
    /// Where each document ends in `tokens`.
    ends: Vec<usize>,
}

/// A row that is not full yet. Rows are ordered by their free space first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct OpenRow {
    free: usize,
    index: usize,
}

impl Documents {
    /// Adds a document. `learned` says of each token whether the model is to predict it. The first
    /// token is never predicted.
    pub fn push(&mut self, tokens: &[u32], learned: &[bool]) -> Result<()> {
        if tokens.len() != learned.len() {
            bail!(
                "Documents::push: there are {} tokens and {} flags; give one for each",
                tokens.len(),
                learned.len()
            );
        }
        if let Some(token) = tokens.iter().find(|&&token| token >= LEARNED_BIT) {
            bail!("Documents::push: a token is {token}; it must be below 2^31");
        }
        for (&token, &is_learned) in tokens.iter().zip(learned) {
            let flag = if is_learned { LEARNED_BIT } else { 0 };
            self.tokens.push(token | flag);
        }
        self.ends.push(self.tokens.len());
        Ok(())
    }

    /// The number of documents.
    pub fn len(&self) -> usize {
        self.ends.len()
    }

    /// Whether there is no document.
    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    /// The number of tokens in the longest document.
    pub fn longest(&self) -> usize {
        let mut longest = 0;
        let mut start = 0;
        for &end in &self.ends {
            longest = longest.max(end - start);
            start = end;
        }
        longest
    }

    /// The tokens of one document, and for each whether it is learned.
    pub fn get(&self, index: usize) -> Result<(Vec<u32>, Vec<bool>)> {
        let stored = self.stored(index)?.iter();
        Ok(stored
            .map(|token| (token & !LEARNED_BIT, token & LEARNED_BIT != 0))
            .unzip())
    }

    fn stored(&self, index: usize) -> Result<&[u32]> {
        let Some(&end) = self.ends.get(index) else {
            bail!(
                "Documents: the index is {index}; it must be below the {} documents",
                self.len()
            );
        };
        let start = if index == 0 { 0 } else { self.ends[index - 1] };
        Ok(&self.tokens[start..end])
    }

    /// Packs the documents with these `indices` into rows of `length` tokens, and returns the
    /// indices in each row. No document is cut.
    ///
    /// Each document in turn goes to the fullest row that has room for it (best fit), so shuffle
    /// the indices first to get mixed rows.
    pub fn pack(
        &self,
        indices: impl IntoIterator<Item = usize>,
        length: usize,
    ) -> Result<Vec<Vec<usize>>> {
        let mut rows: Vec<Vec<usize>> = Vec::new();
        let mut open_rows = BTreeSet::new();
        for index in indices {
            let len = self.stored(index)?.len();
            if len > length {
                bail!(
                    "Documents::pack: document {index} has {len} tokens, and a row {length}; use \
                     longer rows, or leave it out"
                );
            }
            let exact_fit = OpenRow {
                free: len,
                index: 0,
            };
            let mut row = match open_rows.range(exact_fit..).next() {
                Some(&best_fit) => best_fit,
                None => {
                    rows.push(Vec::new());
                    OpenRow {
                        free: length,
                        index: rows.len() - 1,
                    }
                }
            };
            open_rows.remove(&row);
            rows[row.index].push(index);
            row.free -= len;
            if row.free > 0 {
                open_rows.insert(row);
            }
        }
        Ok(rows)
    }

    /// Returns the tensors of some `rows`, padded to `length`, and the number of targets that are
    /// not ignored. Weigh the batch's loss by that number.
    pub fn batch(
        &self,
        rows: &[Vec<usize>],
        length: usize,
        device: &Device,
    ) -> Result<(Packed, usize)> {
        if length > MAX_ROW_LENGTH {
            bail!("Documents::batch: the length is {length}; it must be at most {MAX_ROW_LENGTH}");
        }
        let size = rows.len() * length;
        let mut tokens = vec![0u32; size];
        let mut positions = vec![0u32; size];
        let mut targets = vec![Packed::IGNORED; size];
        let mut target_count = 0;
        // A document's id is the column at which it starts. So each padding token is a document of
        // its own, which costs attention nothing.
        let mut documents: Vec<u32> = rows.iter().flat_map(|_| 0..length as u32).collect();

        for (row, indices) in rows.iter().enumerate() {
            let mut start = 0;
            for &index in indices {
                let document = self.stored(index)?;
                if start + document.len() > length {
                    bail!(
                        "Documents::batch: row {row} has more than {length} tokens; give the \
                         length that it was packed for"
                    );
                }
                for (position, stored) in document.iter().enumerate() {
                    let token = stored & !LEARNED_BIT;
                    let is_learned = stored & LEARNED_BIT != 0;
                    let at = row * length + start + position;
                    tokens[at] = token;
                    positions[at] = position as u32;
                    documents[at] = start as u32;
                    if position > 0 && is_learned {
                        targets[at - 1] = token.into();
                        target_count += 1;
                    }
                }
                start += document.len();
            }
        }

        let shape = (rows.len(), length);
        let packed = Packed {
            tokens: Tensor::from_vec(tokens, shape, device)?,
            positions: Tensor::from_vec(positions, shape, device)?,
            documents: Tensor::from_vec(documents, shape, device)?,
            targets: Tensor::from_vec(targets, shape, device)?,
        };
        Ok((packed, target_count))
    }
}

impl std::fmt::Debug for Documents {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let token_count = self.tokens.len();
        write!(f, "Documents({} with {token_count} tokens)", self.len())
    }
}
