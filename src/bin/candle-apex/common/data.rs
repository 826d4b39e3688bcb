//! What the subcommands need of a data set.

use candle_apex::data::{Batch, Dataset, Request};
use rand::SeedableRng;
use rand::rngs::StdRng;

/// A run's data. If it is a [`Dataset`], its batches start with the inputs and the targets. Packed
/// rows then have each token's position and document.
pub trait Data {
    /// The unit of a run's speed, such as "tokens".
    const UNIT: &str;

    /// The number of rows in a batch, for all replicas together.
    fn batch_size(&self) -> usize;

    fn units_in_a_row(&self) -> usize;

    /// The first `rows` rows of the first step's batch.
    fn first_rows(&self, seed: u64, rows: usize) -> candle_core::Result<Batch>
    where
        Self: Dataset,
    {
        self.batch(&Request::for_step(
            seed,
            1,
            0..rows,
            self.batch_size(),
            self.len(),
        ))
    }
}

/// The library's callbacks return candle's errors.
pub fn to_candle(error: anyhow::Error) -> candle_core::Error {
    candle_core::Error::Msg(format!("{error:#}"))
}

/// An independent random generator for each list of up to four numbers.
pub fn seeded(numbers: &[u64]) -> StdRng {
    let mut key = [0; 32];
    for (bytes, number) in key.chunks_mut(8).zip(numbers) {
        bytes.copy_from_slice(&number.to_le_bytes());
    }
    StdRng::from_seed(key)
}
