//! Data sets for the [`Trainer`](crate::train::Trainer).
//!
//! A batch depends only on the seed and the step. So a resumed run needs no saved position, and a
//! run is the same on any number of ranks.

mod batch;
mod examples;
mod fingerprint;
#[cfg(feature = "images")]
mod images;
pub(crate) mod loader;
mod order;
mod packed;
mod request;
mod tensors;
mod tokens;

pub use batch::Batch;
pub use examples::{Pair, Rating, Sequence, Task};
pub use fingerprint::Fingerprint;
#[cfg(feature = "images")]
pub use images::{ImageFolder, Normalizer, Preprocessing, TrainingImages, ValidationImages};
pub use packed::PackedRows;
pub use request::Request;
pub use tensors::TensorDataset;
pub use tokens::{TokenConfig, TokenDataset, TokenType};

use candle_core::Result;

/// Numbered items, from which batches are made on worker threads.
pub trait Dataset: Sync {
    /// The number of items, which is the length of an epoch.
    fn len(&self) -> usize;

    /// Whether it has no item.
    fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// A batch with a row for each of the request's [`indexes`](Request::indexes). Make its tensors
    /// on the CPU; the trainer moves them.
    fn batch(&self, request: &Request) -> Result<Batch>;

    /// A text that changes when the data does, such as a checksum. A run refuses to resume on a data
    /// set whose text differs.
    fn describe(&self) -> String {
        format!("{} items", self.len())
    }

    /// Settings and samples that a resumed run must share too, and whose refusal names the one that
    /// differs. It is taken only for a run with checkpoints.
    fn fingerprint(&self) -> Result<Fingerprint> {
        Ok(Fingerprint::default())
    }
}
