//! Says which items make up a batch.

use crate::Generator;
use std::ops::Range;

/// The rows of one batch that a [`Dataset`](super::Dataset) is asked for.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Request {
    /// The run's seed.
    pub seed: u64,
    /// The step, which counts from 1. It is `None` in an evaluation.
    pub step: Option<usize>,
    /// This replica's rows of the whole batch.
    pub rows: Range<usize>,
    /// How many rows the earlier batches have had.
    earlier_rows: usize,
    /// The number of items in the data set.
    items: usize,
}

impl Request {
    /// Some `rows` of a training step's batch, of `batch_size` rows from a data set of `items`.
    pub fn for_step(
        seed: u64,
        step: usize,
        rows: Range<usize>,
        batch_size: usize,
        items: usize,
    ) -> Self {
        Self {
            seed,
            step: Some(step),
            rows,
            earlier_rows: step.saturating_sub(1) * batch_size,
            items,
        }
    }

    /// The items with these `indexes`, in their order, from a data set of `items`.
    pub fn for_evaluation(seed: u64, indexes: Range<usize>, items: usize) -> Self {
        Self {
            seed,
            step: None,
            rows: 0..indexes.len(),
            earlier_rows: indexes.start,
            items,
        }
    }

    /// The place of each row in the run: how many rows of all replicas come before it. A data set
    /// with an order of its own chooses its items by these.
    pub fn positions(&self) -> Range<usize> {
        self.earlier_rows + self.rows.start..self.earlier_rows + self.rows.end
    }

    /// The index of each row's item.
    ///
    /// In training each epoch has every item once, in an order of its own. Epochs follow each other
    /// without a gap, so every batch is full. An evaluation takes the items in order.
    pub fn indexes(&self) -> Vec<usize> {
        let positions = self.positions();
        if self.step.is_none() {
            return positions.collect();
        }
        positions
            .map(|position| shuffled(self.seed, position, self.items))
            .collect()
    }

    /// A generator for the random changes to one item, such as a crop. `row` counts within this
    /// request's rows. An item gets other draws in each epoch.
    pub fn generator(&self, row: usize) -> Generator {
        let position = self.positions().start + row;
        Generator::new(mix(&[self.seed, Purpose::Item as u64, position as u64]))
    }
}

/// A part of each seed, which keeps the draws for one purpose apart from those for another.
pub(super) enum Purpose {
    Order,
    Item,
    Batch,
}

/// One well-mixed number from several. Each round is SplitMix64's finaliser.
pub(super) fn mix(numbers: &[u64]) -> u64 {
    let mut state = 0u64;
    for &number in numbers {
        state = (state ^ number).wrapping_add(0x9e37_79b9_7f4a_7c15);
        state = (state ^ (state >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        state = (state ^ (state >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        state ^= state >> 31;
    }
    state
}

/// The item at `position`, which counts the rows since the run's start.
///
/// It keeps no list of the order, so it suits a data set of any size. A Feistel network permutes the
/// numbers of an even count of bits, and is applied again until the result is an item's index.
fn shuffled(seed: u64, position: usize, items: usize) -> usize {
    const ROUNDS: u64 = 6;
    let items = items.max(1) as u64;
    let epoch = position as u64 / items;
    let half_bits = items.next_power_of_two().ilog2().div_ceil(2).max(2);
    let half_mask = (1 << half_bits) - 1;
    let mut index = position as u64 % items;
    loop {
        for round in 0..ROUNDS {
            let high = index >> half_bits;
            let low = index & half_mask;
            let noise = mix(&[seed, Purpose::Order as u64, epoch, round, low]) & half_mask;
            index = (low << half_bits) | (high ^ noise);
        }
        if index < items {
            return index as usize;
        }
    }
}
