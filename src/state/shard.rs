//! The part of a tensor that one process holds.

use serde::{Deserialize, Serialize};
use std::ops::Range;

/// A slice of a tensor along one dimension, as tensor parallelism makes, and of that slice a run of elements, as
/// sharded optimizer state is. Either may be the whole.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shard {
    pub full_shape: Vec<usize>,
    pub slice: Option<Slice>,
    /// Counted within the slice, in row-major order.
    pub elements: Range<usize>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slice {
    pub dim: usize,
    pub range: Range<usize>,
}

impl Shard {
    pub fn whole(shape: &[usize]) -> Self {
        Self { full_shape: shape.into(), slice: None, elements: 0..shape.iter().product() }
    }

    #[cfg(test)]
    pub fn along(shape: &[usize], dim: usize, range: Range<usize>) -> Self {
        let len = shape.iter().product::<usize>() / shape[dim] * range.len();
        Self { full_shape: shape.into(), slice: Some(Slice { dim, range }), elements: 0..len }
    }

    /// Some of this shard's elements, counted from its first.
    pub fn narrow(&self, elements: &Range<usize>) -> Self {
        let start = self.elements.start;
        Self { elements: start + elements.start..start + elements.end, ..self.clone() }
    }

    pub fn is_whole(&self) -> bool {
        self.elements.len() == self.full_shape.iter().product::<usize>()
    }

    /// Where its elements lie in the flattened full tensor, as rising runs that are not empty.
    pub fn runs(&self) -> Vec<Range<usize>> {
        let elements = &self.elements;
        if elements.is_empty() {
            return Vec::new();
        }
        let Some(Slice { dim, range }) = &self.slice else { return vec![elements.clone()] };
        let inner: usize = self.full_shape[dim + 1..].iter().product();
        let run_len = range.len() * inner;
        let run = |index: usize| {
            let start = (index * self.full_shape[*dim] + range.start) * inner;
            let skipped = elements.start.saturating_sub(index * run_len);
            let taken = (elements.end - index * run_len).min(run_len);
            start + skipped..start + taken
        };
        (elements.start / run_len..elements.end.div_ceil(run_len)).map(run).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::Shard;

    #[test]
    fn runs_are_the_elements_of_the_slice() {
        let columns = Shard::along(&[3, 4], 1, 1..3);
        assert_eq!(columns.runs(), [1..3, 5..7, 9..11]);
        assert_eq!(columns.narrow(&(1..5)).runs(), [2..3, 5..7, 9..10]);
        assert_eq!(Shard::along(&[2, 3, 2], 1, 2..3).runs(), [4..6, 10..12]);
        assert!(Shard::along(&[3, 4], 0, 0..3).is_whole() && !columns.is_whole());
    }
}
