//! Random tensors on the CPU.

use super::{Floats, Integers, SHUFFLE_ROUNDS};
use crate::kernels::elementwise::random::{Key, Stream};
use crate::kernels::runtime::cpu::table::spread;
use candle_core::{DType, Device, Result, Shape, Tensor};

pub fn floats(key: &Key, kind: Floats, shape: Shape, dtype: DType) -> Result<Tensor> {
    let stream = key.stream.branch(key.draw);
    let mut values = stream.values(shape.elem_count(), kind == Floats::Normal, 0.0, 1.0);
    let [lowest, highest] = kind.bounds(dtype);
    for value in &mut values {
        *value = value.clamp(lowest, highest);
    }
    Tensor::from_vec(values, shape, &Device::Cpu)?.to_dtype(dtype)
}

pub fn integers(key: &Key, kind: Integers, shape: Shape, dtype: DType) -> Result<Tensor> {
    const TASK: usize = 4096;
    let stream = key.stream.branch(key.draw);
    let len = shape.elem_count();
    let mut values = vec![0i64; len];
    spread(
        values.chunks_mut(TASK).collect(),
        len,
        |task, values: &mut [i64]| {
            let indexes = (task * TASK) as u64..;
            for (value, index) in values.iter_mut().zip(indexes) {
                *value = match &kind {
                    Integers::Within(range) => {
                        let span = range.end.abs_diff(range.start);
                        range
                            .start
                            .wrapping_add_unsigned(below(span, stream.word(index)))
                    }
                    Integers::Permutation => shuffled(stream, index, len as u64) as i64,
                };
            }
        },
    );
    Tensor::from_vec(values, shape, &Device::Cpu)?.to_dtype(dtype)
}

/// Scales a random word to a number below `limit`.
fn below(limit: u64, word: u64) -> u64 {
    ((u128::from(word) * u128::from(limit)) >> 64) as u64
}

/// Where the swap-or-not shuffle takes `index`. Two partners look at the same random bit, so each
/// round is a permutation.
fn shuffled(stream: Stream, mut index: u64, len: u64) -> u64 {
    for round in 0..SHUFFLE_ROUNDS {
        let word = stream.word(round.into());
        let pivot = below(len, word);
        let partner = if pivot >= index {
            pivot - index
        } else {
            pivot + len - index
        };
        let swaps = Stream(word).word(index.max(partner)) >> 63 == 1;
        index = std::hint::select_unpredictable(swaps, partner, index);
    }
    index
}
