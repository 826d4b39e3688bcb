//! A data set of rows, each of which holds whole documents.

use super::order::seeded;
use super::{Batch, Dataset, Request};
use crate::models::{Documents, Packed};
use candle_core::{Device, Result, bail};
use rand::seq::SliceRandom;
use std::sync::Arc;

/// Some of a set of [`Documents`], in rows of one length.
///
/// A batch has the tokens, the targets, the positions and the documents' ids. Every target counts
/// alike, whichever row has it.
///
/// ```
/// use candle_apex::data::{Dataset, PackedRows};
/// use candle_apex::models::Documents;
///
/// let mut documents = Documents::default();
/// documents.push(&[5, 6, 7], &[false, true, true])?;
/// documents.push(&[8, 9], &[false, true])?;
/// assert_eq!(PackedRows::new(documents, 0..2, 6)?.len(), 1);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct PackedRows {
    documents: Arc<Documents>,
    /// Each row is a list of indices into `documents`.
    rows: Vec<Vec<usize>>,
    context: usize,
}

impl PackedRows {
    /// Packs the documents with these `indices` into rows of `context` tokens.
    pub fn new(
        documents: impl Into<Arc<Documents>>,
        indices: impl IntoIterator<Item = usize>,
        context: usize,
    ) -> Result<Self> {
        let documents = documents.into();
        // Neighbouring documents are often alike, so a fixed shuffle keeps them from sharing a row.
        let mut order = Vec::from_iter(indices);
        order.shuffle(&mut seeded(&[]));
        Ok(Self {
            rows: documents.pack(order, context)?,
            documents,
            context,
        })
    }

    /// Gives each document a row of its own, for a model that cannot keep documents apart.
    #[must_use]
    pub fn unpacked(mut self) -> Self {
        self.rows = self
            .rows
            .concat()
            .into_iter()
            .map(|index| vec![index])
            .collect();
        self
    }

    /// A batch of such a data set, as [`Decoder::packed_loss`](crate::models::Decoder::packed_loss)
    /// takes it.
    pub fn packed(batch: &Batch) -> Result<Packed> {
        let [tokens, targets, positions, documents] = batch.tensors() else {
            bail!(
                "the batch has {} tensors, and one of PackedRows has 4",
                batch.tensors().len()
            );
        };
        Ok(Packed {
            tokens: tokens.clone(),
            positions: positions.clone(),
            documents: documents.clone(),
            targets: targets.clone(),
        })
    }
}

impl Dataset for PackedRows {
    fn len(&self) -> usize {
        self.rows.len()
    }

    fn describe(&self) -> String {
        format!("{} rows of {} tokens", self.len(), self.context)
    }

    fn batch(&self, request: &Request) -> Result<Batch> {
        let mut rows = Vec::new();
        for index in request.indexes() {
            let Some(row) = self.rows.get(index) else {
                bail!("row {index} was asked for, and there are {}", self.len());
            };
            rows.push(row.clone());
        }
        let (packed, _) = self.documents.batch(&rows, self.context, &Device::Cpu)?;
        let mut targets_by_row = Vec::new();
        for row in packed.targets.to_vec2::<i64>()? {
            let learned = row.iter().filter(|&&target| target != Packed::IGNORED);
            targets_by_row.push(learned.count());
        }
        let tensors = [
            packed.tokens,
            packed.targets,
            packed.positions,
            packed.documents,
        ];
        Batch::new(tensors)?.with_targets_by_row(targets_by_row)
    }
}
