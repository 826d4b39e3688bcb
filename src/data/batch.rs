//! The tensors of one batch.

use super::request::{Purpose, mix};
use crate::Generator;
use crate::kernels::runtime::transfer::upload;
use crate::pipeline::transfer;
use candle_core::{Device, Result, Tensor, bail};
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// Tensors whose first dimension is the batch's rows. `batch[0]` is the first tensor.
#[derive(Clone, Debug)]
pub struct Batch {
    tensors: Vec<Tensor>,
    /// The number of terms that each row gives the loss's mean.
    targets_by_row: Vec<usize>,
    step: usize,
    micro_batch: usize,
    /// The index of a micro-batch's first row in the batch that it was cut from.
    first_row: usize,
    seed: u64,
    replica: usize,
    /// A batch shares this with its micro-batches.
    uses: Arc<Mutex<HostUses>>,
}

/// What a loss has taken from a batch besides its tensors. A captured step has to know.
#[derive(Clone, Debug, Default)]
pub(crate) struct HostUses {
    /// The method that gave a number which changes from step to step, if one was called.
    pub changing_number: Option<&'static str>,
    /// The generators that were handed out, each with the index of its micro-batch.
    pub generators: Vec<(usize, Generator)>,
}

impl Batch {
    /// A batch in which every row counts alike.
    pub fn new(tensors: impl Into<Vec<Tensor>>) -> Result<Self> {
        let tensors: Vec<Tensor> = tensors.into();
        let rows_of = |tensor: &Tensor| tensor.dims().first().copied();
        let rows = tensors.first().and_then(rows_of);
        let Some(rows) =
            rows.filter(|&rows| tensors.iter().all(|tensor| rows_of(tensor) == Some(rows)))
        else {
            let shapes: Vec<_> = tensors.iter().map(Tensor::dims).collect();
            bail!(
                "a batch has tensors of the shapes {shapes:?}; it needs at least one, and all must have as many rows"
            );
        };
        Ok(Self {
            tensors,
            targets_by_row: vec![1; rows],
            step: 0,
            micro_batch: 0,
            first_row: 0,
            seed: 0,
            replica: 0,
            uses: Arc::default(),
        })
    }

    /// Says how many targets each row has, as for rows with padding. Every target then counts alike,
    /// whichever micro-batch and replica has it.
    pub fn with_targets_by_row(mut self, targets_by_row: Vec<usize>) -> Result<Self> {
        if targets_by_row.len() != self.rows() {
            bail!(
                "a batch of {} rows was given {} counts of targets; give one for each row",
                self.rows(),
                targets_by_row.len()
            );
        }
        self.targets_by_row = targets_by_row;
        Ok(self)
    }

    /// The tensors, in the order in which they were given.
    pub fn tensors(&self) -> &[Tensor] {
        &self.tensors
    }

    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.targets_by_row.len()
    }

    /// The number of targets that the batch's loss is the mean over.
    pub fn targets(&self) -> usize {
        self.uses().changing_number = Some("targets");
        self.count_targets()
    }

    /// The number of the step that the batch is for, from 1, as for a term whose weight follows a
    /// schedule. In an evaluation it is the batch's index.
    pub fn step(&self) -> usize {
        self.uses().changing_number = Some("step");
        self.step
    }

    /// A generator for dropout or noise in the loss. Its draws depend only on the seed, the step, the
    /// micro-batch and the replica, so a resumed run repeats them.
    pub fn generator(&self) -> Generator {
        let seed = self.generator_seed(self.micro_batch);
        let generator = Generator::for_replica(seed, self.replica);
        let handed_out = (self.micro_batch, generator.clone());
        self.uses().generators.push(handed_out);
        generator
    }

    /// Moves the tensors to the device, without waiting for the work that is queued there. The
    /// trainer does this for the batches that it loads.
    pub fn to_device(mut self, device: &Device) -> Result<Self> {
        for tensor in &mut self.tensors {
            *tensor = if tensor.device().is_cpu() && !tensor.track_op() {
                upload(&tensor.contiguous()?, device)?
            } else {
                transfer(tensor, device)?.contiguous()?
            };
        }
        Ok(self)
    }

    /// [`targets`](Self::targets), for the trainer's own use.
    pub(crate) fn count_targets(&self) -> usize {
        self.targets_by_row.iter().sum()
    }

    /// A micro-batch's rows within the batch that it was cut from.
    pub(crate) fn row_range(&self) -> Range<usize> {
        self.first_row..self.first_row + self.rows()
    }

    pub(crate) fn generator_seed(&self, micro_batch: usize) -> u64 {
        mix(&[
            self.seed,
            Purpose::Batch as u64,
            self.step as u64,
            micro_batch as u64,
        ])
    }

    pub(crate) fn uses(&self) -> MutexGuard<'_, HostUses> {
        self.uses.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The same batch in other tensors, of which nothing has been used yet.
    pub(crate) fn with_tensors(&self, tensors: Vec<Tensor>) -> Self {
        Self {
            tensors,
            uses: Arc::default(),
            ..self.clone()
        }
    }

    /// Moves the batch to the device, and notes where in the run it is used.
    pub(crate) fn place(
        self,
        device: &Device,
        seed: u64,
        step: usize,
        replica: usize,
    ) -> Result<Self> {
        Ok(Self {
            seed,
            step,
            replica,
            uses: Arc::default(),
            ..self.to_device(device)?
        })
    }

    /// Cuts the rows into `count` micro-batches, and returns the one at `index`.
    pub(crate) fn micro_batch(&self, index: usize, count: usize) -> Result<Self> {
        let start = index * self.rows() / count;
        let end = (index + 1) * self.rows() / count;
        let cut = |tensor: &Tensor| tensor.narrow(0, start, end - start);
        Ok(Self {
            tensors: self.tensors.iter().map(cut).collect::<Result<_>>()?,
            targets_by_row: self.targets_by_row[start..end].to_vec(),
            micro_batch: index,
            first_row: start,
            uses: self.uses.clone(),
            ..*self
        })
    }
}

impl std::ops::Index<usize> for Batch {
    type Output = Tensor;

    fn index(&self, index: usize) -> &Tensor {
        &self.tensors[index]
    }
}
