//! The generator that orders token files and images.
//!
//! Released checkpoints go on in this order, so it must not change.

use rand::SeedableRng;
use rand::rngs::StdRng;

/// An independent random generator for each list of up to four numbers.
pub fn seeded(numbers: &[u64]) -> StdRng {
    let mut key = [0; 32];
    for (bytes, number) in key.chunks_mut(8).zip(numbers) {
        bytes.copy_from_slice(&number.to_le_bytes());
    }
    StdRng::from_seed(key)
}
